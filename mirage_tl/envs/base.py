"""What every batch of goal-reaching environments has: its keys, and what training adjusts."""

from typing import Literal

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from mirage_tl.envs.specs import Specs
from mirage_tl.errors import InputError
from mirage_tl.parts.values import MAX_ENVS

Integrator = Literal["exact", "euler"]


class GoalEnv(EnvBase):
    """Declares the keys that `Task.make_env` lists. A subclass steps and resets them."""

    batch_locked = True

    def __init__(
        self, specs: Specs, num_envs: int | tuple[int, ...], device: torch.device | str
    ) -> None:
        batch = (num_envs,) if isinstance(num_envs, int) else num_envs
        if not all(1 <= size <= MAX_ENVS for size in batch):
            raise InputError(f"num_envs must be at least 1 and at most {MAX_ENVS}, not {num_envs}")
        super().__init__(device=torch.device(device), batch_size=batch)
        self.difficulty = 1.0  # below 1, an environment that can draws nearer goals
        flag = Categorical(2, (*batch, 1), dtype=torch.bool)
        observation = Unbounded((*batch, *specs.observation), dtype=getattr(torch, specs.dtype))
        goal = Unbounded((*batch, *specs.goal)) if specs.has_position else observation.clone()
        self.observation_spec = Composite(
            {"achieved_goal": goal.clone()} if specs.has_position else {},
            observation=observation,
            desired_goal=goal,
            at_goal=flag.clone(),
            diverged=flag.clone(),
            shape=self.batch_size,
        )
        self.action_spec = Bounded(-1.0, 1.0, (*batch, specs.action))
        self.reward_spec = Unbounded((*batch, 1))
        self.full_done_spec = Composite(
            {key: flag.clone() for key in ("done", "terminated", "truncated")},
            shape=self.batch_size,
        )

    def set_integrator(self, integrator: Integrator) -> None:
        """Does nothing where there is only one kind of physics."""

    def _set_seed(self, seed: int | None) -> None:
        """Does nothing where nothing is random."""

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        moving = tensordict.get("_step", None)
        if moving is None:
            return self._advance(tensordict["action"].detach(), None)
        moving = moving.view(-1)
        result = self._advance(tensordict["action"].detach(), moving)
        result["reward"][~moving] = 0
        for key in set(result.keys()) & set(tensordict.keys()) - {"reward"}:
            result[key] = result[key].index_put((~moving,), tensordict[key][~moving])
        return result

    def _advance(self, action: Tensor, moving: Tensor | None) -> TensorDictBase:
        """The outcome of [envs, action] values. With an [envs] mask, the others do not move."""
        raise NotImplementedError

    def _reset_mask(self, tensordict: TensorDictBase | None) -> Tensor:
        """[envs, 1]: those that TorchRL asks to reset."""
        mask = None if tensordict is None else tensordict.get("_reset", None)
        if mask is None:
            return torch.ones(*self.batch_size, 1, dtype=torch.bool, device=self.device)
        return mask.view(-1, 1)
