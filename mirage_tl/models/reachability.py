"""L3P's networks: the actor, the step counts D and V, the auto-encoder and the landmarks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mirage_tl.envs.robots import Robot
from mirage_tl.models.networks import FourierFeatures, Normaliser, mlp

_INPUT_LIMIT = 5.0  # standard deviations
_STEPS = 10.0  # step counts are about this large, and the networks' outputs about 1


def action_value(steps: Tensor, gamma: float) -> Tensor:
    """Q = −(1 − γ^D) / (1 − γ): the return of D steps that each cost 1."""
    return torch.expm1(steps * math.log(gamma)) / (1 - gamma)


class Control(nn.Module):
    """π and D, on the `features` of a state and its goal. These two have target copies.

    A `walker` is a frozen PPO actor that stands in for π. It reads the body's state alone.
    """

    def __init__(
        self, inputs: int, hidden: Sequence[int], actions: int, walker: nn.Module | None
    ) -> None:
        super().__init__()
        self.walks = walker is not None
        self.actor = walker or mlp(inputs, hidden, actions, activation=nn.ReLU)
        self.critic = mlp(inputs + actions, hidden, 1, activation=nn.ReLU)

    def action(self, features: Tensor, state: Tensor) -> Tensor:
        return self.actor(state).clamp(-1, 1) if self.walks else self.actor(features).tanh()

    def steps(self, features: Tensor, action: Tensor) -> Tensor:
        """D: [...], the steps that remain after this action."""
        return _STEPS * self.critic(torch.cat([features, action], dim=-1))[..., 0].float()


class Mixture(nn.Module):
    """Gaussians with equal weights and one diagonal covariance."""

    def __init__(self, components: int, size: int) -> None:
        super().__init__()
        self.means = nn.Parameter(torch.randn(components, size))
        self.log_deviation = nn.Parameter(torch.randn(size) / math.e)

    def forward(self, codes: Tensor) -> Tensor:
        """[n]: the log-likelihood, which is the ELBO under the exact posterior."""
        log_deviation = self.log_deviation.clamp(-20, 2)
        squares = ((codes[:, None] - self.means) / log_deviation.exp()).square().sum(-1)
        constant = math.log(len(self.means)) + len(log_deviation) * math.log(2 * math.pi) / 2
        return (-squares / 2).logsumexp(-1) - log_deviation.sum() - constant


class Reachability(nn.Module):
    """All of L3P's networks. The arguments are those of the `l3p` settings with the same names."""

    def __init__(
        self,
        robot: Robot,
        walker: nn.Module | None,
        symmetric: bool,
        frame: str,
        waves: int,
        wavelength: float,
        hidden: Sequence[int],
        latent_hidden: Sequence[int],
        latent_size: int,
        landmarks: int,
    ) -> None:
        super().__init__()
        self.robot, self.in_body_frame, self._symmetric = robot, frame == "body", symmetric
        goal, place = robot.goal_size, robot.goal_size + waves
        state = robot.body_state_size if self.in_body_frame else robot.observation_size
        self.states, self.places = Normaliser(state, _INPUT_LIMIT), Normaliser(goal, _INPUT_LIMIT)
        self.waves = FourierFeatures(goal, waves, wavelength)
        self.control = Control(state + 2 * place, hidden, robot.action_size, walker)
        self.between = mlp(2 * place + goal, hidden, 1, activation=nn.ReLU)
        self.encoder = mlp(place, latent_hidden, latent_size, activation=nn.ReLU)
        self.decoder = mlp(latent_size, latent_hidden, goal, activation=nn.ReLU)
        self.mixture = Mixture(landmarks, latent_size)

    def _place(self, goal: Tensor) -> Tensor:
        return torch.cat([self.places(goal), self.waves(goal)], dim=-1)

    def state(self, observation: Tensor, position: Tensor, goal: Tensor) -> tuple[Tensor, Tensor]:
        """The state in the actor's frame, and that frame's symmetry."""
        if self.in_body_frame:
            return self.robot.body_state(observation, goal - position, self._symmetric)
        return observation, torch.zeros_like(goal[..., :1], dtype=torch.long)

    def features(self, state: Tensor, position: Tensor, goal: Tensor) -> Tensor:
        return torch.cat([self.states(state), self._place(position), self._place(goal)], dim=-1)

    def forward(self, observation: Tensor, position: Tensor, goal: Tensor) -> Tensor:
        """π: the motor command."""
        state, symmetry = self.state(observation, position, goal)
        action = self.control.action(self.features(state, position, goal), state).float()
        return self.robot.from_body_frame(action, symmetry)

    def steps_to(self, observation: Tensor, position: Tensor, goal: Tensor) -> Tensor:
        """D(s, π(s, g), g)"""
        state = self.state(observation, position, goal)[0]
        features = self.features(state, position, goal)
        return self.control.steps(features, self.control.action(features, state))

    def steps_between(self, start: Tensor, goal: Tensor) -> Tensor:
        """V: [...], for two positions that broadcast together."""
        start, goal = torch.broadcast_tensors(start, goal)
        offset = ((goal - start) / (4 * self.robot.scale)).clamp(-_INPUT_LIMIT, _INPUT_LIMIT)
        inputs = torch.cat([self._place(start), self._place(goal), offset], dim=-1)
        return _STEPS * self.between(inputs)[..., 0].float()

    def encode(self, goal: Tensor) -> Tensor:
        return math.sqrt(_STEPS) * self.encoder(self._place(goal)).float()

    def decode(self, code: Tensor) -> Tensor:
        return self.places.undo(self.decoder(code / math.sqrt(_STEPS)).float())
