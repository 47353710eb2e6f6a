"""What every batch of goal-reaching worlds has: its keys, and the settings that training turns."""

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from mirage_tl.config import MAX_WORLDS, EnvConfig
from mirage_tl.envs.physics import Integrator
from mirage_tl.envs.robots import Robot
from mirage_tl.errors import InputError


class GoalEnv(EnvBase):
    batch_locked = True

    def __init__(
        self, config: EnvConfig, robot: Robot, worlds: int, device: torch.device | str
    ) -> None:
        if not 1 <= worlds <= MAX_WORLDS:
            raise InputError(f"num_envs must be at least 1 and at most {MAX_WORLDS}, not {worlds}")
        super().__init__(device=torch.device(device), batch_size=[worlds])
        self.config, self.robot, self.difficulty = config, robot, 1.0
        flag = Categorical(2, (worlds, 1), dtype=torch.bool)
        self.observation_spec = Composite(
            observation=Unbounded((worlds, robot.observation_size)),
            achieved_goal=Unbounded((worlds, robot.goal_size)),
            desired_goal=Unbounded((worlds, robot.goal_size)),
            diverged=flag.clone(),
            shape=self.batch_size,
        )
        self.action_spec = Bounded(-1.0, 1.0, (worlds, robot.action_size))
        self.reward_spec = Unbounded((worlds, 1))
        self.full_done_spec = Composite(
            {key: flag.clone() for key in ("done", "terminated", "truncated")},
            shape=self.batch_size,
        )

    def set_integrator(self, integrator: Integrator) -> None:
        """Does nothing where the worlds have only one kind of physics."""

    def _reset_mask(self, tensordict: TensorDictBase | None) -> Tensor:
        """[worlds, 1]: those that TorchRL asks to reset."""
        mask = None if tensordict is None else tensordict.get("_reset", None)
        if mask is None:
            return torch.ones(*self.batch_size, 1, dtype=torch.bool, device=self.device)
        return mask.view(-1, 1)
