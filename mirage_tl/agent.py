"""A trained run as one object."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from tensordict import TensorDict
from torchrl.envs import Compose

from mirage_tl.errors import InputError
from mirage_tl.models.l3p import L3P
from mirage_tl.models.ppo import PPO
from mirage_tl.runs import Run


class Agent:
    """Acts in any environment that gives Gymnasium's goal dictionaries.

    `actor` is the deterministic policy, and `make_transforms` gives what it needs before it.
    """

    def __init__(self, run: Run, device: torch.device | str = "cpu") -> None:
        self.run = run = run.refreshed()
        self.device = torch.device(device)
        learner = L3P if run.config.method == "l3p" else PPO
        self._policy: L3P | PPO = learner.from_run(run).to(self.device)
        self.actor = self._policy.deterministic_actor()
        self._transforms = self.make_transforms()
        self._previous: TensorDict | None = None

    def make_transforms(self) -> Compose:
        """A new planner and frame, for one TorchRL environment."""
        return self._policy.make_transforms(self.run)

    def reset(self) -> None:
        """Forgets the plans. Call it at each new episode."""
        self._previous = None

    @torch.no_grad()
    def act(self, observation: Mapping[str, ArrayLike]) -> np.ndarray:
        """The action, or a batch of them. A changed goal is noticed, and planned for."""
        state = self._read(observation)
        if self._previous is None or self._previous.batch_size != state.batch_size:
            state = self._transforms._reset(state.empty(), state)
        else:
            state = self._transforms._step(self._previous, state)
        self._previous = state
        return self._transforms._inv_call(self.actor(state)).get("action").cpu().numpy()

    def _read(self, observation: Mapping[str, ArrayLike]) -> TensorDict:
        robot = self.run.robot
        widths = {
            "observation": robot.stock_observation_sizes,
            "achieved_goal": (robot.goal_size,),
            "desired_goal": (robot.goal_size,),
        }
        if not isinstance(observation, Mapping) or not all(key in observation for key in widths):
            raise InputError(f"act takes a dictionary with the keys {', '.join(widths)}")
        arrays = {key: np.array(observation[key], dtype=np.float32) for key in widths}
        batch = arrays["observation"].shape[:-1]
        for key, array in arrays.items():
            if array.shape not in (shapes := [(*batch, width) for width in widths[key]]):
                expected = " or ".join(map(str, shapes))
                raise InputError(f"{key} has the shape {array.shape}, not {expected}")
            if not np.isfinite(array).all():
                raise InputError(f"{key} holds NaN or infinity")
        size = robot.observation_size
        arrays["observation"], forces = np.split(arrays["observation"], [size], axis=-1)
        if "contact_forces" in self.actor.in_keys:
            if not forces.shape[-1]:
                raise InputError(
                    f"this agent sees contact forces, so observation must be "
                    f"{size + robot.contact_size} wide, not {size}"
                )
            arrays["contact_forces"] = forces
        tensors = {key: torch.from_numpy(array).to(self.device) for key, array in arrays.items()}
        return TensorDict(tensors, batch)


def load(source: str | Path, device: torch.device | str = "cpu") -> Agent:
    """The agent of a run folder, or the shipped agent of that name."""
    return Agent(Run.open(source), device)
