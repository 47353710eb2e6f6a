"""Any Gymnasium goal environment, with the keys of `MazeEnv`, through TorchRL's wrapper."""

from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torchrl.envs import GymWrapper, SerialEnv

from mirage_tl.config import BodyConfig, EnvConfig
from mirage_tl.envs.joints import mend_joint_access
from mirage_tl.envs.physics import Integrator
from mirage_tl.envs.robots import Robot
from mirage_tl.errors import InputError

_KEYS = ("observation", "achieved_goal", "desired_goal")


class Goals(gymnasium.Wrapper):
    """Actions span ±1, and the reward is 1 for first coming within `goal_radius` of a goal."""

    def __init__(self, config: EnvConfig) -> None:
        assert isinstance(config.robot, BodyConfig)
        name, self._radius = str(config.gymnasium_id), config.robot.goal_radius
        try:
            mend_joint_access()
            env = gymnasium.make(name, max_episode_steps=config.episode_steps)
        except (gymnasium.error.Error, ImportError) as error:
            raise InputError(f"env.robot.gymnasium={name}: {error}") from None
        seen: Any = getattr(env.observation_space, "spaces", {})
        boxes: list[Any] = [*(seen.get(key) for key in _KEYS), env.action_space]
        if not all(isinstance(box, spaces.Box) and len(box.shape) == 1 for box in boxes):
            raise InputError(f"{name} needs vectors as its action and as {', '.join(_KEYS)}")
        one = np.float32(1)
        super().__init__(gymnasium.wrappers.RescaleAction(env, -one, one))
        self.sizes = tuple(boxes[number].shape[0] for number in (0, 1, 3))
        self.action_space = spaces.Box(-1, 1, (self.sizes[2],))
        floats = {key: spaces.Box(-np.inf, np.inf, seen[key].shape) for key in _KEYS}
        flag = spaces.Box(0, 1, (1,), np.bool)  # type: ignore[arg-type]
        self.observation_space = spaces.Dict({**floats, "diverged": flag})

    def reset(self, **options: Any) -> Any:
        self._paid = None
        return self._observe(self.env.reset(**options)[0]), {}

    def step(self, action: np.ndarray) -> Any:
        seen, _, terminated, truncated, _ = self.env.step(action)
        goal = seen["desired_goal"].tolist()
        reached = (
            np.linalg.norm(seen["achieved_goal"] - goal) <= self._radius and goal != self._paid
        )
        self._paid = goal if reached else self._paid
        return self._observe(seen), float(reached), terminated, truncated, {}

    def _observe(self, seen: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {key: seen[key].astype(np.float32) for key in _KEYS} | {
            "diverged": np.zeros(1, bool)
        }


class GymnasiumEnv(SerialEnv):
    """The worlds take turns on one core, which is far slower than `MazeEnv`."""

    def __init__(
        self, config: EnvConfig, robot: Robot, num_envs: int, device: Any, seed: int | None
    ) -> None:
        super().__init__(num_envs, partial(_wrapped, config), device=device)
        self.config, self.robot, self.difficulty = config, robot, 1.0
        self.set_seed(int(torch.randint(2**31, ())) if seed is None else seed)

    def set_integrator(self, integrator: Integrator) -> None:
        """The environment's own physics is all that there is."""


def _wrapped(config: EnvConfig) -> GymWrapper:
    return GymWrapper(Goals(config))
