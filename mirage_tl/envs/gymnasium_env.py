"""Any Gymnasium goal environment, as a task."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from mirage_tl.envs.base import GoalEnv
from mirage_tl.envs.joints import mend_joint_access
from mirage_tl.envs.robots import Robot
from mirage_tl.envs.specs import Specs
from mirage_tl.envs.task import Task
from mirage_tl.errors import InputError

_KEYS = ("observation", "achieved_goal", "desired_goal")
_KNOWN_MODULES = ("", "gymnasium_robotics", "ogbench")


class GymnasiumRobot(Robot):
    """A body that comes with its own environment."""

    gymnasium: str = ""
    """The id of a goal environment."""


class GymnasiumTask(Task):
    """An environment whose observations are dictionaries with `observation` and `desired_goal`.

    Name it by its id, or override `make_gymnasium`.
    """

    robot: GymnasiumRobot | None = None
    """The environment's id, and what is known of its body."""

    def make_gymnasium(self) -> gymnasium.Env:
        """One environment."""
        name = self._robot.gymnasium
        try:
            mend_joint_access()
            return gymnasium.make(name, max_episode_steps=self.episode_steps)
        except (gymnasium.error.Error, ImportError) as error:
            raise InputError(f"env.robot.gymnasium={name}: {error}") from None

    @property
    def _robot(self) -> GymnasiumRobot:
        return self.robot or GymnasiumRobot()

    def make_env(self, num_envs: int, device: torch.device | str, seed: int | None) -> GoalEnv:
        env = GymnasiumEnv(self._make_one, self.specs, num_envs, device, seed)
        env.robot = self.make_robot()
        return env

    def _make_one(self) -> gymnasium.Env:
        env = gymnasium.wrappers.TimeLimit(self.make_gymnasium(), self.episode_steps)
        one = np.float32(1)
        return _Goals(gymnasium.wrappers.RescaleAction(env, -one, one), self._robot.goal_radius)

    @cached_property
    def specs(self) -> Specs:
        env = self.make_gymnasium()
        seen: Any = getattr(env.observation_space, "spaces", {})
        boxes = {key: seen[key] for key in _KEYS if key in seen} | {"action": env.action_space}
        complete = {"observation", "desired_goal"} <= boxes.keys()
        if not (complete and all(isinstance(box, spaces.Box) for box in boxes.values())):
            raise InputError(
                f"{self._robot.gymnasium or type(env).__name__} needs arrays as its action, "
                "observation and desired_goal"
            )
        samples = {key: _as_tensor([box.sample()]) for key, box in boxes.items()}
        return Specs.of(samples, scale=self._robot.scale, serial=True)

    def make_robot(self) -> Robot:
        robot = self._robot
        robot.specs = self.specs
        return robot

    def imports(self) -> list[str]:
        name = self._robot.gymnasium
        return [] if name.rpartition(":")[0] in _KNOWN_MODULES else [name]


def _as_tensor(arrays: list[np.ndarray]) -> Tensor:
    """One row each. Images stay as bytes."""
    rows = torch.from_numpy(np.array(arrays))
    return rows if rows.dtype == torch.uint8 else rows.float()


class _Goals(gymnasium.Wrapper):
    """The reward is 1 for first reaching a goal, and `info` is whether the robot is at it."""

    def __init__(self, env: gymnasium.Env, radius: float) -> None:
        super().__init__(env)
        self._radius = radius

    def reset(self, **options: Any) -> Any:
        self._paid = None
        return self.env.reset(**options)

    def step(self, action: np.ndarray) -> Any:
        seen, _, terminated, truncated, info = self.env.step(action)
        goal, at_goal = seen["desired_goal"].tobytes(), info.get("success", info.get("is_success"))
        if at_goal is None:
            gap = seen.get("achieved_goal", seen["observation"]) - seen["desired_goal"]
            at_goal = np.linalg.norm(gap) <= self._radius
        reached = bool(at_goal) and goal != self._paid
        self._paid = goal if reached else self._paid
        return seen, float(reached), terminated, truncated, bool(at_goal)


class GymnasiumEnv(GoalEnv):
    """The environments take turns on one core, which is far slower than batched physics.

    TorchRL's `SerialEnv` would build a TensorDict for each, and so nearly double the time.
    """

    def __init__(
        self,
        make: Callable[[], gymnasium.Env],
        specs: Specs,
        num_envs: int,
        device: torch.device | str,
        seed: int | None,
    ) -> None:
        super().__init__(specs, num_envs, device)
        self._envs = [make() for _ in range(num_envs)]
        self._seen: list[Any] = [None] * num_envs
        self._set_seed(seed)

    def _set_seed(self, seed: int | None) -> None:
        seeds = np.random.SeedSequence(int(torch.randint(2**31, ())) if seed is None else seed)
        self._seeds = dict(enumerate(seeds.generate_state(len(self._envs)).tolist()))

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        mask = self._reset_mask(tensordict)
        for number, (due,) in enumerate(mask.tolist()):
            if due or self._seen[number] is None:
                seed = self._seeds.pop(number, None)
                self._seen[number] = self._envs[number].reset(seed=seed)[0]
        return self._observe(*(torch.zeros_like(mask) for _ in range(3)))

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        actions = tensordict.get("action").numpy(force=True)
        steps = [env.step(action) for env, action in zip(self._envs, actions, strict=True)]
        self._seen = [step[0] for step in steps]
        outcomes = torch.tensor([step[1:] for step in steps], device=self.device).float()
        reward, *flags = outcomes.split(1, dim=-1)
        return self._observe(*(each.bool() for each in flags)).set("reward", reward.clone())

    def _observe(self, terminated: Tensor, truncated: Tensor, at_goal: Tensor) -> TensorDictBase:
        keys = (key for key in _KEYS if key in self._seen[0])
        values = {key: _as_tensor([seen[key] for seen in self._seen]) for key in keys}
        flags = {"terminated": terminated, "truncated": truncated, "done": terminated | truncated}
        flags |= {"at_goal": at_goal, "diverged": torch.zeros_like(truncated)}
        return TensorDict(values | flags, self.batch_size, device=self.device)
