"""A policy from a dataset alone: implicit Q-learning on short-range goals."""

from dataclasses import dataclass
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.envs import Transform
from torchrl.objectives import IQLLoss, SoftUpdate

from mirage_tl.data.modules import Sampled, Sampler
from mirage_tl.data.trajectories import WindowSampler, split
from mirage_tl.envs.robots import Robot
from mirage_tl.envs.specs import Specs
from mirage_tl.errors import InputError
from mirage_tl.models.networks import Normaliser, PolicyNetwork, gaussian, mlp
from mirage_tl.models.policy import Policy
from mirage_tl.parts.values import Count, Fraction, Weight
from mirage_tl.transforms import BodyFrame
from mirage_tl.transforms.exploration import FARTHEST, NEAREST

_INPUT_LIMIT = 6.0  # standard deviations
_TARGET_RATE = 0.02


class _Critic(nn.Module):
    def __init__(self, inputs: int, hidden: tuple[int, ...]) -> None:
        super().__init__()
        self.layers = mlp(inputs, hidden, 1)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.layers(torch.cat(inputs, dim=-1))


@dataclass(eq=False)
class HeadingData(Sampled):
    """Transitions whose subgoal lies the way that the robot went in the next `horizon` steps.

    The reward is the progress that way, in units of the data's mean step.
    """

    trajectories: TensorDict
    robot: Robot
    batch_size: int = 512
    horizon: int = 12
    symmetry: bool = True

    def sampler(self, validation: bool, device: torch.device) -> Sampler:
        robot, count = self.robot, self.batch_size
        data = split(self.trajectories, validation).to(device)
        observation, position = data["observation"], data["achieved_goal"]
        upright = ~robot.has_fallen(observation)[:, 0]
        windows = WindowSampler(data["episode"], length=1, among=upright)
        step = position.diff(dim=0).norm(dim=-1)[data["episode"].diff() == 0].mean()

        def draw() -> TensorDict:
            rows = windows.starts(count)
            later = rows + windows.offsets(rows, self.horizon)
            heading = F.normalize(position[later] - position[rows], dim=-1)
            offset = (
                heading * robot.scale * torch.empty_like(heading[:, :1]).uniform_(NEAREST, FARTHEST)
            )
            (state, symmetry), (after, _) = (
                robot.body_state(observation[each], offset, self.symmetry)
                for each in (rows, rows + 1)
            )
            progress = ((position[rows + 1] - position[rows]) * heading).sum(-1, keepdim=True)
            fell = ~upright[rows + 1, None]
            batch = {
                "body_state": state,
                "action": robot.action_in_body_frame(data["action"][rows], symmetry),
                "next": {
                    "body_state": after,
                    "reward": progress / step,
                    "done": fell,
                    "terminated": fell,
                },
            }
            return TensorDict(batch, [count])

        return draw


class OfflinePolicy(Policy):
    """An actor in the body's frame, trained by advantage-weighted regression."""

    training_only = ("iql.",)

    steps = 10_000
    batch_size = 512
    network: nn.Module | None = None
    """In place of the actor's `hidden` layers: from the normalised inputs to features."""
    symmetry: bool = True
    """The body's frame turns by quarters, so that one gait serves four directions."""
    horizon: Count = 12
    """A subgoal lies towards where the robot was up to this many steps later."""
    gamma: Fraction = 0.9
    """The discount."""
    expectile: Annotated[Fraction, Field(gt=0, lt=1)] = 0.7
    """The expectile of Q that V learns."""
    temperature: Weight = 1.0
    """An action's weight is exp(this x its advantage). With 0, the data is simply copied."""

    def check(self, specs: Specs) -> None:
        if not (specs.has_actions and specs.has_position):
            lack = "positions" if specs.has_actions else "actions"
            raise InputError(f"the data has no {lack}, so it cannot serve offline learning")

    def build(self, robot: Robot) -> None:
        self.robot, state, action = robot, robot.body_state_size, robot.action_size
        self.normaliser = Normaliser(state, _INPUT_LIMIT)
        self.mean = PolicyNetwork(self.normaliser, self.network or self.hidden, action, gain=0.01)
        actor = TensorDictSequential(
            TensorDictModule(self.mean.layers, ["normalised"], ["loc"]),
            TensorDictModule(torch.ones_like, ["loc"], ["scale"]),
        )
        q, value = _Critic(state + action, self.hidden), _Critic(state, self.hidden)
        self.iql = IQLLoss(
            gaussian(actor),
            TensorDictModule(q, ["normalised", "action"], ["state_action_value"]),
            TensorDictModule(value, ["normalised"], ["state_value"]),
            temperature=self.temperature,
            expectile=self.expectile,
        )
        self.iql.make_value_estimator(gamma=self.gamma)
        self._targets = SoftUpdate(self.iql, tau=_TARGET_RATE)

    def prepare(self, trajectories: TensorDict) -> None:
        data = HeadingData(trajectories, self.robot, 2**15, self.horizon, self.symmetry)
        self.normaliser.update(data.sampler(False, self.device)()["body_state"], pooled=False)

    def datamodule(self, trajectories: TensorDict, robot: Robot) -> HeadingData:
        settings = self.batch_size, self.horizon, self.symmetry
        return HeadingData(trajectories, robot, *settings, batches=self.steps)

    def actor(self) -> TensorDictModule:
        return TensorDictModule(self.mean, ["body_state"], ["action"])

    def transforms(self) -> list[Transform]:
        return [BodyFrame(self.robot, self.symmetry)]

    def shares_layers_with(self, explorer: Any) -> bool:
        layers = not (self.network or explorer.network) and self.hidden == explorer.hidden
        return layers and self.symmetry == explorer.symmetry

    def losses(self, batch: TensorDict) -> dict[str, Tensor]:
        for steps in (batch, batch["next"]):
            steps["normalised"] = self.normaliser(steps["body_state"])
        terms = dict(self.iql(batch).select("loss_actor", "loss_qvalue", "loss_value"))
        return {"loss": torch.stack(list(terms.values())).sum(), **terms}

    def training_step(self, batch: TensorDict) -> Any:
        self._targets.step()
        return super().training_step(batch)
