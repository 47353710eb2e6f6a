"""A policy from a dataset alone: implicit Q-learning on short-range goals."""

from typing import Any

import torch
import torch.nn.functional as F
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.objectives import IQLLoss, SoftUpdate

from mirage_tl.config import PolicyConfig
from mirage_tl.data.trajectories import WindowSampler, load_trajectories, split
from mirage_tl.errors import InputError
from mirage_tl.models.base import Sampler, StageModule
from mirage_tl.models.learner import gaussian
from mirage_tl.models.networks import mlp
from mirage_tl.models.ppo import PPO
from mirage_tl.runs import Run
from mirage_tl.transforms.body_frame import body_state
from mirage_tl.transforms.random_heading import FARTHEST, NEAREST

_TARGET_RATE = 0.02


class _Critic(nn.Module):
    def __init__(self, inputs: int, hidden: list[int]) -> None:
        super().__init__()
        self.layers = mlp(inputs, hidden, 1)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.layers(torch.cat(inputs, dim=-1))


class OfflinePolicy(PPO):
    """The default actor, trained by advantage-weighted regression. It is stored as PPO's is.

    A step's subgoal lies the way that its robot went next, and moves along with it. The reward is
    the progress that way, in units of the data's mean step.
    """

    log_every, validation_share = StageModule.log_every, StageModule.validation_share

    def __init__(self, config: PolicyConfig, sizes: dict[str, int]) -> None:
        super().__init__(config, sizes)
        self.automatic_optimization = True
        state, action, iql = sizes["body_state"], sizes["action"], self.config.iql
        actor = TensorDictSequential(
            TensorDictModule(self.mean.layers, ["normalised"], ["loc"]),
            TensorDictModule(torch.ones_like, ["loc"], ["scale"]),
        )
        q, value = _Critic(state + action, self.config.hidden), _Critic(state, self.config.hidden)
        self.iql = IQLLoss(
            gaussian(actor),
            TensorDictModule(q, ["normalised", "action"], ["state_action_value"]),
            TensorDictModule(value, ["normalised"], ["state_value"]),
            temperature=iql.temperature,
            expectile=iql.expectile,
        )
        self.iql.make_value_estimator(gamma=iql.gamma)
        self._targets = SoftUpdate(self.iql, tau=_TARGET_RATE)
        self.value.requires_grad_(False)  # PPO's critic plays no part

    def prepare(self, run: Run) -> None:
        device = self.trainer.strategy.root_device
        states = self._sampler(run, validation=False, count=2**15)()["body_state"]
        self.normaliser.to(device).update(states.to(device))

    def artifact_tensors(self) -> dict[str, Tensor]:
        return {k: v for k, v in self.state_dict().items() if not k.startswith("iql.")}

    def restore(self, run: Run, tensors: dict[str, Tensor]) -> None:
        self.load_state_dict(self.state_dict() | tensors)

    def sampler(self, run: Run, validation: bool) -> Sampler:
        return self._sampler(run, validation, self.config.iql.batch_size)

    def _sampler(self, run: Run, validation: bool, count: int) -> Sampler:
        robot, config = run.robot, self.config
        data = split(load_trajectories(run), validation).to(self.device)
        if not data["action"].any():
            raise InputError("the data has no actions, so it cannot serve offline learning")
        observation, position = data["observation"], data["achieved_goal"]
        upright = ~robot.has_fallen(observation)[:, 0]
        windows = WindowSampler(data["episode"], length=1, among=upright)
        step = position.diff(dim=0).norm(dim=-1)[data["episode"].diff() == 0].mean()

        def draw() -> TensorDict:
            rows = windows.starts(count)
            later = rows + windows.offsets(rows, config.iql.horizon)
            heading = F.normalize(position[later] - position[rows], dim=-1)
            offset = (
                heading * robot.scale * torch.empty_like(heading[:, :1]).uniform_(NEAREST, FARTHEST)
            )
            (state, symmetry), (after, _) = (
                body_state(robot, observation[each], offset, config.symmetry)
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

    def losses(self, batch: TensorDict) -> dict[str, Tensor]:
        for steps in (batch, batch["next"]):
            steps["normalised"] = self.normaliser(steps["body_state"])
        terms = dict(self.iql(batch).select("loss_actor", "loss_qvalue", "loss_value"))
        return {"loss": torch.stack(list(terms.values())).sum(), **terms}

    def training_step(self, batch: TensorDict) -> Any:
        self._targets.step()
        return StageModule.training_step(self, batch)

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.policy_parameters(), self.config.iql.learning_rate, fused=True)

    @property
    def learning_rates(self) -> tuple[float, ...]:
        return (self.config.iql.learning_rate,)

    @property
    def training_batches(self) -> int:
        return self.config.iql.steps

    @property
    def env_steps(self) -> int:
        return 0
