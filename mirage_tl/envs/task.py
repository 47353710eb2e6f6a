"""A goal-reaching task: its specs, and batches of its environments."""

from functools import cached_property
from typing import Any

import torch
from tensordict import TensorDict
from torchrl.envs import EnvBase

from mirage_tl.envs.robots import Robot
from mirage_tl.envs.specs import Specs
from mirage_tl.errors import InputError
from mirage_tl.parts.base import Part, call
from mirage_tl.parts.values import Count


class Task(Part):
    """A subclass needs only `make_env`. To use a Gymnasium environment, see `GymnasiumTask`."""

    episode_steps: Count = 1000
    """The time limit."""

    def make_env(self, *args: Any, **kwargs: Any) -> EnvBase:
        """A batch of `num_envs` TorchRL environments, on a `device` and with a `seed`.

        They give `observation`, `desired_goal` and, if a goal is not a whole observation,
        `achieved_goal`. They take an `action` in [-1, 1], and decide for themselves what succeeds:
        `reward` is 1 for each goal that is reached. They may add `at_goal`, and `diverged`.
        """
        raise NotImplementedError

    def env(
        self, num_envs: int, device: torch.device | str, seed: int | None = None, **options: Any
    ) -> EnvBase:
        """`make_env`, with those of the options that it names, such as `stagger`."""
        return call(self.make_env, {"num_envs": num_envs, "device": device, "seed": seed} | options)

    @cached_property
    def specs(self) -> Specs:
        """Measured from an environment. A stored run sets them, and so needs none."""
        env = self.env(1, "cpu", seed=0)
        return Specs.of({**env.observation_spec, "action": env.action_spec})

    def make_robot(self) -> Robot:
        """The body, as far as anything is known of it."""
        robot = Robot(cell_size=4 * self.specs.scale)
        robot.specs = self.specs
        return robot

    def adopt(self, data: TensorDict, source: str) -> tuple[TensorDict, Specs]:
        """Given trajectories as this task's learners take them, and their specs.

        Raises `InputError`, which names the `source`, if the data is from another task.
        """
        ours = self.specs
        data.setdefault("action", torch.zeros(()).expand(len(data), ours.action))
        theirs = Specs.of(data)
        if (theirs.state, theirs.action) != (ours.state, ours.action):
            shapes = (
                f"{key} {tuple(rows.shape[1:])}" for key, rows in data.items() if rows.ndim > 1
            )
            raise InputError(
                f"{source} has the shapes {', '.join(shapes)}, but this run's task has observation "
                f"{ours.observation}, goal {ours.goal}, action ({ours.action},)"
            )
        return data, ours

    def imports(self) -> list[str]:
        """What an environment would import from outside, which a stored run needs trust for."""
        return []
