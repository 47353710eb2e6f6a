"""What every policy is to an agent, and what those that learn by acting share."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from lightning import Callback, Trainer
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torchrl.data import Unbounded
from torchrl.envs import Compose, Transform, TransformedEnv

from mirage_tl.data.rollouts import play
from mirage_tl.data.trajectories import Encodes
from mirage_tl.envs.robots import Robot
from mirage_tl.envs.task import Task
from mirage_tl.models.base import Model
from mirage_tl.parts.values import Count
from mirage_tl.transforms import Observer, Unplanned
from mirage_tl.transforms.base import ClipAction
from mirage_tl.transforms.imagined_routes import PolicyRoutes

VALIDATION_EPISODES = 32


class Policy(Model):
    """A subclass supplies `actor`, and `transforms` if its inputs need more than the planner's."""

    stage = "policy"

    def actor(self) -> TensorDictModule:
        """From the keys that it sees to its deterministic `action`."""
        raise NotImplementedError

    def transforms(self) -> list[Transform]:
        """New instances of what stands between the planner and the actor."""
        return [ClipAction()]

    def latent_encoder(self) -> Encodes | None:
        """What gives the actor its latents where there is no planner to."""
        return None

    def all_transforms(self, planner: Transform | None, robot: Robot) -> Compose:
        """For one environment: a copy of the planner, or else `Unplanned`, and then its own."""
        if planner is None:
            specs = self.specs
            dtype = torch.float32 if specs.has_position else getattr(torch, specs.dtype)
            planner = Unplanned(Unbounded(specs.goal, dtype=dtype), self.latent_encoder())
        planner = planner.clone()
        if isinstance(routes := getattr(planner, "imagined_routes", None), PolicyRoutes):
            routes.policy = partial(self._imagined_action, planner.encoder, robot)
        return Compose(planner, *self.transforms()).to(self.device)

    def _imagined_action(
        self, encoder: Any, robot: Robot, latent: Tensor, goal: Tensor, goal_latent: Tensor
    ) -> Tensor:
        """The motor command in a state that the forward model imagines, heading for the goal."""
        widths = robot.observation_size, robot.goal_size
        observation, position = encoder.decode(latent).split(widths, dim=-1)
        values = {"observation": observation, "achieved_goal": position, "latent": latent}
        values |= {"contact_forces": latent.new_zeros(len(latent), robot.contact_size)}
        values |= dict.fromkeys(("subgoal", "desired_goal"), goal)
        values |= dict.fromkeys(("subgoal_latent", "goal_latent"), goal_latent)
        frames = self.transforms()
        state = self.actor()(Compose(*frames)(TensorDict(values, [len(latent)])))
        action = state["action"]
        for frame in reversed(frames):
            action = frame.command(action, state) if isinstance(frame, Observer) else action
        return action


class OnlinePolicy(Policy):
    """Learns from rollouts of its own, one a batch, and takes its optimisers' steps itself."""

    log_every: ClassVar[int] = 5

    steps: Count = 1000
    """Environment steps, over all devices."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.automatic_optimization = False

    @property
    def rollout_size(self) -> int:
        """Environment steps in one rollout, over all devices."""
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        return data.num_envs * data.steps * self.trainer.world_size

    @property
    def env_steps(self) -> int:
        return self.batches_done * self.rollout_size

    @property
    def optimisers(self) -> list[Optimizer]:
        found: Any = self.optimizers()
        return found if isinstance(found, list) else [found]

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        for each in self.trainer.lr_scheduler_configs:  # a user's, which steps once a rollout
            scheduler: Any = each.scheduler
            if not isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step()
            elif (monitor := getattr(scheduler, "monitor", None)) in self.trainer.callback_metrics:
                scheduler.step(self.trainer.callback_metrics[monitor])

    def validation_episodes(self, task: Task, transforms: Transform, **options: Any) -> TensorDict:
        env = task.env(VALIDATION_EPISODES, self.device, **options)
        return play(with_transforms(env, transforms), self.actor(), task.episode_steps)

    def losses(self, batch: TensorDict) -> dict[str, Tensor]:
        """For validation, whose batch is whole episodes on the exact physics."""
        goals = batch["goals"].float()
        steps = self.env_steps if self.trainer.state.fn == "fit" else 0
        return {
            "loss": -goals.mean(),
            "goals": goals.mean(),
            "success": (goals > 0).float().mean(),
            "ended_at_goal": batch["ended_at_goal"].float().mean(),
            "env_steps": torch.tensor(float(steps)),
        }


class Schedule(Callback):
    """Calls `adjust` with the training environments before each rollout."""

    def __init__(self, adjust: Callable[[TransformedEnv], None]) -> None:
        self.adjust = adjust

    def on_train_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.adjust(trainer.datamodule.env)  # type: ignore[attr-defined]

    on_train_batch_end = on_train_start


def with_transforms(env: Any, transforms: Transform) -> TransformedEnv:
    """Any transforms that the environment has stay inside it, so the planner comes first."""
    return TransformedEnv(env, transforms, auto_unwrap=False)
