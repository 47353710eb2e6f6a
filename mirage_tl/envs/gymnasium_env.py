"""Any Gymnasium goal environment, as a batch with the keys of `MazeEnv`."""

from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from mirage_tl.config import BodyConfig, EnvConfig
from mirage_tl.envs.base import GoalEnv
from mirage_tl.envs.joints import mend_joint_access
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

    def reset(self, **options: Any) -> Any:
        self._paid = None
        return self.env.reset(**options)

    def step(self, action: np.ndarray) -> Any:
        seen, _, terminated, truncated, _ = self.env.step(action)
        goal = seen["desired_goal"].tolist()
        reached = (
            np.linalg.norm(seen["achieved_goal"] - goal) <= self._radius and goal != self._paid
        )
        self._paid = goal if reached else self._paid
        return seen, float(reached), terminated, truncated, {}


class GymnasiumEnv(GoalEnv):
    """The worlds take turns on one core, which is far slower than `MazeEnv`.

    TorchRL's `SerialEnv` would build a TensorDict for each world, and so nearly double the time.
    """

    def __init__(
        self, config: EnvConfig, robot: Robot, num_envs: int, device: Any, seed: int | None
    ) -> None:
        super().__init__(config, robot, num_envs, device)
        self._worlds = [Goals(config) for _ in range(num_envs)]
        self._seen: list[Any] = [None] * num_envs
        self._set_seed(seed)

    def _set_seed(self, seed: int | None) -> None:
        seeds = np.random.SeedSequence(int(torch.randint(2**31, ())) if seed is None else seed)
        self._seeds = dict(enumerate(seeds.generate_state(len(self._worlds)).tolist()))

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        mask = self._reset_mask(tensordict)
        for number, (due,) in enumerate(mask.tolist()):
            if due or self._seen[number] is None:
                seed = self._seeds.pop(number, None)
                self._seen[number] = self._worlds[number].reset(seed=seed)[0]
        return self._observe(torch.zeros_like(mask), torch.zeros_like(mask))

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        actions = tensordict.get("action").numpy(force=True)
        steps = [world.step(action) for world, action in zip(self._worlds, actions, strict=True)]
        self._seen = [step[0] for step in steps]
        outcomes = torch.tensor([step[1:4] for step in steps], device=self.device).float()
        reward, terminated, truncated = outcomes.split(1, dim=-1)
        return self._observe(terminated.bool(), truncated.bool()).set("reward", reward.clone())

    def _observe(self, terminated: Tensor, truncated: Tensor) -> TensorDictBase:
        values = {key: np.array([seen[key] for seen in self._seen], np.float32) for key in _KEYS}
        flags = {"terminated": terminated, "truncated": truncated, "done": terminated | truncated}
        flags["diverged"] = torch.zeros_like(truncated)
        return TensorDict(values | flags, self.batch_size, device=self.device)
