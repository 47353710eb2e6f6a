"""An offline policy that moves along a commanded direction, and needs no position."""

from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from mirage_tl.data.modules import PairData
from mirage_tl.data.trajectories import WindowSampler
from mirage_tl.envs.specs import Specs
from mirage_tl.errors import InputError
from mirage_tl.models.networks import has_bfloat16, mlp, with_head
from mirage_tl.models.policy import Policy
from mirage_tl.models.slow_features import SlowFeatures
from mirage_tl.models.temporal import require_flat, speeds
from mirage_tl.parts.values import AUTO, Auto, Count, Fraction, Weight, Whole

_PAIRS, _SPAN = 100_000, 8  # that scales are measured from, and the most steps between each
_EXPLAINS = 0.25  # of the most that any feature does, which makes one a part of the place
_COMMAND_SCALE, _ACTION_SCALE = 3.0, 2.0  # so that they weigh as much as the many state features
_TARGET_RATE, _TARGET_NOISE, _ERROR_RATE = 0.02, 0.1, 0.02
_MAX_GRAD_NORM = 1.0


class DirectionalActor(nn.Module):
    """From an observation and a subgoal, which is another observation, to an action.

    The network sees slow features, and the unit direction to the subgoal in those of them that
    make up the *place*. A direction between latents would mean something else in each region.
    """

    place: Tensor  # [features]: what turns their differences into steps, and 0 for all others

    def __init__(self, features: SlowFeatures, network: nn.Module) -> None:
        super().__init__()
        self.features, self.network = features, network
        self.register_buffer("place", torch.ones_like(features.slowness))

    def command(self, state: Tensor, subgoal: Tensor) -> Tensor:
        return F.normalize((subgoal - state) * self.place, dim=-1)

    def action(self, state: Tensor, command: Tensor) -> Tensor:
        return self.network(torch.cat([state, _COMMAND_SCALE * command], dim=-1)).float().tanh()

    def forward(self, observation: Tensor, subgoal: Tensor) -> Tensor:
        state = self.features(observation)
        return self.action(state, self.command(state, self.features(subgoal)))


class DirectionalPolicy(Policy):
    """DDPG with behaviour cloning, paid for motion along the command and for a usual posture.

    The place is the slow features whose moves explain those of the encoder's latents. Posture is
    whatever else is slow, such as an ant's heading: left alone, it drifts out of the data.

    The critic's weight against cloning grows with the square of the error that cloning leaves. So
    one setting stays near an expert, and strays from noisy data, where most actions were tried.
    """

    steps = 15_000
    learning_rate = 1e-3
    hidden = (256, 256, 256)
    network: nn.Module | None = None
    """In place of the actor's `hidden` layers: from the state and the command to features."""
    horizon: Count = 12
    """A command points to where the robot was up to this many steps later."""
    gamma: Fraction = 0.9
    """The discount."""
    relabel: Fraction = 0.25
    """The share of the critic's commands that are taken from another transition."""
    cloning_steps: Whole = 1000
    """The first steps, which only clone, and so measure the error ε that cloning leaves."""
    improvement: Weight = 25.0
    """The critic's weight against cloning is this x ε². With 0, the data is simply copied."""
    max_improvement: Weight = 3.0
    """The most that this weight can be."""
    posture_reward: Weight = 0.25
    """The reward for returning to a usual posture, against that for a step along the command."""
    mixed_precision: Auto[bool] = AUTO
    """Train in bfloat16. `auto` does so on a CPU that has the instructions."""

    posture: Tensor
    cloning_error: Tensor

    def defaults(self) -> dict[str, Any]:
        return {"mixed_precision": has_bfloat16()}

    def check(self, specs: Specs) -> None:
        require_flat(specs, "the directional policy")
        if not specs.has_actions:
            raise InputError(
                "the data has no actions, so it cannot serve offline learning: `mirage-tl graph` "
                "still gives its graph and routes"
            )

    def build(self, specs: Specs) -> None:
        size = specs.observation[0]
        if self.network is None:
            network = mlp(2 * size, self.hidden, specs.action)
        else:
            network = with_head(self.network, (2 * size,), specs.action)
        self.mean = DirectionalActor(SlowFeatures(size), network)
        self.critic = mlp(2 * size + specs.action, self.hidden, 1, activation=_NormedSiLU)
        self.target = deepcopy(self.critic).requires_grad_(False)
        self.register_buffer("posture", torch.zeros(size))
        self.register_buffer("cloning_error", torch.ones(()))

    @torch.no_grad()
    def prepare(self, trajectories: TensorDict, encoder: Any) -> None:
        """Finds the place and the posture, and scales each so that a brisk step moves it by 1."""
        features = self.mean.features
        features.fit(trajectories)
        data = features.between_jumps(trajectories)
        first, later = WindowSampler(data["episode"], length=1).pairs(_PAIRS, _SPAN)
        before, after = (features(data["observation"][rows]) for rows in (first, later))
        start, end = (encoder.encode_rows(data[rows].to(encoder.device)) for rows in (first, later))
        # The features' moves are uncorrelated, so each one's share is found by itself.
        explained = (F.normalize(after - before, dim=0).T @ (end - start).cpu()).square().sum(1)
        is_place = explained > _EXPLAINS * explained.max()

        self.mean.place = place = features.slowness.sqrt() * is_place
        place /= _brisk(speeds(before * place, after * place, later - first))
        self.posture = features.slowness * ~is_place
        oddness = self._oddness(before)[:, None], self._oddness(after)[:, None]
        self.posture /= _brisk(speeds(*oddness, later - first))

    def datamodule(self, trajectories: TensorDict) -> PairData:
        data = self.mean.features.between_jumps(trajectories)
        return PairData(data, self.batch_size, self.horizon, batches=self.steps)

    def actor(self) -> TensorDictModule:
        return TensorDictModule(self.mean, ["observation", "subgoal"], ["action"])

    def artifact_tensors(self) -> dict[str, Tensor]:
        return self.mean.state_dict(prefix="mean.")

    def restore(self, tensors: dict[str, Tensor]) -> None:
        self.load_state_dict(self.state_dict() | tensors)  # the critic is not stored

    def _oddness(self, state: Tensor) -> Tensor:
        """[n]: how far from the data's mean posture each state is."""
        return (state * self.posture).norm(dim=-1)

    def losses(self, batch: TensorDict) -> dict[str, Tensor]:
        actor, action = self.mean, batch["action"]
        state, after, later = actor.features(
            torch.stack([batch["state"], batch["next_state"], batch["later_state"]])
        )
        hindsight, relabelled = actor.command(state, later), int(self.relabel * len(action))
        command = torch.cat([hindsight[:relabelled].roll(1, 0), hindsight[relabelled:]])
        reward = ((after - state) * actor.place * command).sum(-1)
        reward += self.posture_reward * (self._oddness(state) - self._oddness(after))

        is_cloning = self.training and self.batches_done < self.cloning_steps
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.mixed_precision):
            with torch.no_grad():  # y = r + γ Q̄(s′, π(s′) + noise)
                onward = actor.action(after, command) + _TARGET_NOISE * torch.randn_like(action)
                wanted = reward + self.gamma * _q(self.target, after, command, onward.clamp(-1, 1))
            error = F.mse_loss(_q(self.critic, state, command, action), wanted)
            chosen = actor.action(state, hindsight)
            # The actor climbs the target critic, whose weights take no gradient.
            value = 0.0 if is_cloning else _q(self.target, state, hindsight, chosen).mean()
        cloning = F.mse_loss(chosen, action)
        if is_cloning:
            self.cloning_error.lerp_(cloning.detach(), _ERROR_RATE)
        left = self.cloning_error.clone()
        weight = (self.improvement * left**2).clamp(max=self.max_improvement)
        loss = error + (cloning - weight * value) / left
        return {"loss": loss, "loss_critic": error, "loss_cloning": cloning}

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        for network in (self.mean, self.critic):
            nn.utils.clip_grad_norm_(network.parameters(), _MAX_GRAD_NORM, foreach=True)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        follow = get_ema_multi_avg_fn(1 - _TARGET_RATE)
        follow(list(self.target.parameters()), list(self.critic.parameters()), None)


class _NormedSiLU(nn.Module):
    """Layer normalisation keeps a critic from growing without bound on actions it has not seen."""

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(F.layer_norm(x, x.shape[-1:]))


def _q(critic: nn.Module, state: Tensor, command: Tensor, action: Tensor) -> Tensor:
    inputs = torch.cat([state, _COMMAND_SCALE * command, _ACTION_SCALE * action], dim=-1)
    return critic(inputs)[:, 0].float()


def _brisk(found: Tensor) -> Tensor | float:
    """The upper quartile of those [n] speeds that are not 0."""
    return found[found > 0].quantile(0.75) if found.any() else 1.0
