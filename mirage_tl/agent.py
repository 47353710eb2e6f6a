"""A trained run as one object."""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torchrl.envs import Compose

from mirage_tl.errors import InputError
from mirage_tl.models.l3p import L3P
from mirage_tl.models.ppo import PPO
from mirage_tl.runs import Run
from mirage_tl.transforms.base import Observer, Values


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
        self._observers = [each for each in self.make_transforms() if isinstance(each, Observer)]
        self._traceable = self.device.type == "cpu" and all(o.is_pure for o in self._observers)
        self._traced: Callable[[Values], Tensor] | None = None
        self.reset()

    def make_transforms(self) -> Compose:
        """A new planner and frame, for one TorchRL environment."""
        return self._policy.make_transforms(self.run)

    def reset(self) -> None:
        """Forgets the plans. Call it at each new episode."""
        self._memories: list[Values] = [{} for _ in self._observers]
        self._batch: tuple[int, ...] = ()

    @torch.inference_mode()
    def act(self, observation: Mapping[str, ArrayLike]) -> np.ndarray:
        """The action, or a batch of them. A changed goal is noticed, and planned for."""
        seen = self._read(observation)
        if (batch := seen["observation"].shape[:-1]) != self._batch:
            self.reset()
            self._batch = batch
        if batch or not self._traceable:
            return self._choose(seen).numpy(force=True)
        # For one robot, Python's share of each small operation is most of the time.
        if self._traced is None:
            with warnings.catch_warnings(action="ignore"):  # that shapes become constants
                self._traced = torch.jit.trace(self._choose, (seen,), check_trace=False)
            self.reset()
        with torch.jit.optimized_execution(False):  # fusing would stall the next calls
            return self._traced(seen).numpy()

    def _choose(self, seen: Values) -> Tensor:
        """The transforms and the actor on a plain dictionary, which is quicker than TorchRL's."""
        for number, observer in enumerate(self._observers):
            self._memories[number] = observer.observe(seen, self._memories[number])
            seen = seen | self._memories[number]
        action = self.actor.module(*(seen[key] for key in self.actor.in_keys)).clamp(-1, 1)
        for observer in reversed(self._observers):
            action = observer.command(action, seen)
        return action

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_traced": None}  # a trace cannot be pickled

    def _read(self, observation: Mapping[str, ArrayLike]) -> Values:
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
        whole = arrays["observation"]
        arrays["observation"], forces = whole[..., :size], whole[..., size:]
        if "contact_forces" in self.actor.in_keys:
            if not forces.shape[-1]:
                raise InputError(
                    f"this agent sees contact forces, so observation must be "
                    f"{size + robot.contact_size} wide, not {size}"
                )
            arrays["contact_forces"] = forces
        return {key: torch.as_tensor(array, device=self.device) for key, array in arrays.items()}


def load(source: str | Path, device: torch.device | str = "cpu") -> Agent:
    """The agent of a run folder, or the shipped agent of that name."""
    return Agent(Run.open(source), device)
