"""Any Gymnasium goal environment, as a task."""

import re
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any, cast

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.utils import EzPickle
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from mirage_tl.envs.base import GoalEnv
from mirage_tl.envs.joints import mend_joint_access
from mirage_tl.envs.robots import Robot
from mirage_tl.envs.specs import Specs
from mirage_tl.envs.task import EPISODE_STEPS, Task
from mirage_tl.errors import InputError
from mirage_tl.parts.values import AUTO, Auto, Count

_KEYS = ("observation", "achieved_goal", "desired_goal")
_KNOWN_MODULES = ("", "gymnasium_robotics", "ogbench")
_SUCCESS = ("success", "is_success")
_PROBE_STEPS = 200


class GymnasiumRobot(Robot):
    """A body that comes with its own environment."""

    gymnasium: str = ""
    """The id of a goal environment."""
    kwargs: dict[str, Any] | None = None
    """Its own keyword arguments, such as `maze_map`."""


class GymnasiumTask(Task):
    """An environment whose observations are dictionaries with `observation` and `desired_goal`.

    Name it by its id, or override `make_gymnasium`. It says when it succeeds by `success` or
    `is_success` in its `info`, or else by a sparse reward.
    """

    robot: GymnasiumRobot | None = None
    """The environment's id, and what is known of its body."""
    episode_steps: Auto[Count] = AUTO
    """The time limit. `auto` is the environment's own, or 1,000 if it has none."""

    def make_gymnasium(self) -> gymnasium.Env:
        """One environment."""
        name, options = self._robot.gymnasium, self._robot.kwargs or {}
        if self.episode_steps != AUTO:
            options = options | {"max_episode_steps": self.episode_steps}
        try:
            mend_joint_access()
            return gymnasium.make(name, **options)
        except (gymnasium.error.Error, ImportError, TypeError) as error:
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
        return _Goals(env, self.specs, self._usual_reward)

    @property
    def specs(self) -> Specs:
        """Measured from an environment. A stored run sets them, and so imports none."""
        if "_specs" not in vars(self):
            self.specs = self._measure()
        return self._specs

    @specs.setter
    def specs(self, specs: Specs) -> None:
        self._specs = specs
        if self.episode_steps == AUTO:
            self.episode_steps = specs.episode_steps or EPISODE_STEPS

    def _measure(self) -> Specs:
        with self.make_gymnasium() as env:
            seen: Any = getattr(env.observation_space, "spaces", {})
            boxes: Any = {key: seen[key] for key in _KEYS if key in seen}
            boxes["action"] = env.action_space
            has_limit = env.has_wrapper_attr("_max_episode_steps")
            limit = env.get_wrapper_attr("_max_episode_steps") if has_limit else None
        complete = {"observation", "desired_goal"} <= boxes.keys()
        if not (complete and all(isinstance(box, spaces.Box) for box in boxes.values())):
            raise InputError(
                f"{self._name(env)} needs arrays as its action, observation and desired_goal"
            )
        if len(boxes["action"].shape) != 1:
            raise InputError(f"{self._name(env)} needs a vector as its action")
        samples = {key: _as_tensor([box.sample()]) for key, box in boxes.items()}
        specs = Specs.of(samples, scale=self._robot.scale, serial=True, episode_steps=limit)
        return specs.with_action_range(boxes["action"].low, boxes["action"].high)

    def _name(self, env: gymnasium.Env) -> str:
        return self._robot.gymnasium or type(env.unwrapped).__name__

    @cached_property
    def _usual_reward(self) -> float:
        """That of a step away from the goal, found by acting at random. Success earns more.

        It is infinite if `info` tells of success, as it may do only when an episode ends.
        """
        rewards, ended = Counter[float](), False
        with gymnasium.wrappers.TimeLimit(self.make_gymnasium(), self.episode_steps) as env:
            env.reset(seed=0)
            env.action_space.seed(0)
            while not ended or rewards.total() < _PROBE_STEPS:
                _, reward, terminated, truncated, info = env.step(env.action_space.sample())
                if any(key in info for key in _SUCCESS):
                    return np.inf
                rewards[float(reward)] += 1
                if terminated or truncated:
                    ended = True
                    env.reset()
        if len(rewards) > 3:  # at most a penalty, the usual one and that of success
            raise InputError(
                f"{self._name(env)} does not say when it succeeds: its reward is not sparse, and "
                'its info has no "is_success"'
            )
        return rewards.most_common(1)[0][0]

    def make_robot(self) -> Robot:
        robot = self._robot
        robot.specs = self.specs
        return robot

    def imports(self) -> list[str]:
        name, options = self._robot.gymnasium, self._robot.kwargs or {}
        modules = [] if name.rpartition(":")[0] in _KNOWN_MODULES else [name]
        files = re.findall(r"[^'\"\s]*(?:[/\\]|\.[A-Za-z])[^'\"\s]*", str(options))
        return modules + files


def _as_tensor(arrays: list[np.ndarray]) -> Tensor:
    """One row each. Images stay as bytes."""
    rows = torch.from_numpy(np.array(arrays))
    return rows if rows.dtype == torch.uint8 else rows.float()


class _Goals(gymnasium.Wrapper):
    """The reward is 1 for first reaching a goal, and `info` is whether the robot is at it."""

    def __init__(self, env: gymnasium.Env, specs: Specs, usual_reward: float) -> None:
        super().__init__(env)
        self._usual_reward, box = usual_reward, cast(spaces.Box, env.action_space)
        self._specs = specs.with_action_range(box.low, box.high)

    def reset(self, **options: Any) -> Any:
        self._paid: bytes | None = None
        return self.env.reset(**options)

    def step(self, action: np.ndarray) -> Any:
        seen, reward, terminated, truncated, info = self.env.step(self._specs.to_native(action))
        said = (info[key] for key in _SUCCESS if key in info)
        goal = np.asarray(seen["desired_goal"]).tobytes()
        at_goal = next(said, float(reward) > self._usual_reward)
        reached = bool(at_goal) and goal != self._paid
        self._paid = goal if reached else self._paid
        return seen, float(reached), terminated, truncated, bool(at_goal)


class GymnasiumEnv(GoalEnv):
    """The environments take turns on one core, which is far slower than batched physics.

    TorchRL's `SerialEnv` would build a TensorDict for each, and so nearly double the time.
    Gymnasium copies its MuJoCo environments without their state, so reset a copy of those.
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
        self._make = make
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

    def _advance(self, action: Tensor, moving: Tensor | None) -> TensorDictBase:
        actions, steps = action.numpy(force=True), list[Any]()
        for number, env in enumerate(self._envs):
            waits = moving is not None and not moving[number]
            steps.append((self._seen[number], 0, 0, 0, 0) if waits else env.step(actions[number]))
        self._seen = [step[0] for step in steps]
        outcomes = torch.tensor([[*map(float, step[1:])] for step in steps], device=self.device)
        reward, *flags = outcomes.split(1, dim=-1)
        return self._observe(*(each.bool() for each in flags)).set("reward", reward.clone())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if isinstance(self._envs[0].unwrapped, EzPickle):  # its wrappers must forget too
            self._envs, self._seen = [self._make() for _ in self._envs], [None] * len(self._envs)

    def _observe(self, terminated: Tensor, truncated: Tensor, at_goal: Tensor) -> TensorDictBase:
        keys = (key for key in _KEYS if key in self._seen[0])
        values = {key: _as_tensor([seen[key] for seen in self._seen]) for key in keys}
        flags = {"terminated": terminated, "truncated": truncated, "done": terminated | truncated}
        flags |= {"at_goal": at_goal, "diverged": torch.zeros_like(truncated)}
        return TensorDict(values | flags, self.batch_size, device=self.device)
