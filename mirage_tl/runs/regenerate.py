"""OGBench's point and ant datasets, made again with no download."""

import shutil
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from tqdm import trange

from mirage_tl.data.datasets import read_dataset
from mirage_tl.envs.benchmark import make_benchmark_env
from mirage_tl.errors import InputError
from mirage_tl.files import digest, replacing
from mirage_tl.parts.base import Stage
from mirage_tl.parts.values import Count
from mirage_tl.runs.run import Run

_BATCH = 250  # episodes that are simulated, and saved, together
_AIM = 2.0  # metres along the direction, to where the ant is sent


class Regenerate(Stage):
    """OGBench's protocol on its own physics. The ant's expert is not OGBench's, but `expert`."""

    dataset: str = "pointmaze-giant-stitch"
    """OGBench's name for it."""
    transitions: Count | None = None
    """At most this many, in whole episodes. By default, as many as the published file has."""
    expert: str = "ogbench-giant"
    """A run folder or shipped agent, whose policy walks the ant to a subgoal."""

    @property
    def _protocol(self) -> Any:
        return import_module("mirage_tl.maze.protocols").Protocol.named(self.dataset)

    @property
    def _episodes(self) -> int:
        protocol = self._protocol
        return min(protocol.episodes, (self.transitions or 2**62) // (protocol.rows - 1))

    @property
    def env_steps(self) -> int:
        return self._episodes * self._protocol.rows

    states = env_steps

    @property
    def provenance(self) -> str:
        whose = " with our expert" * self.dataset.startswith("ant")
        share = self._episodes / self._protocol.episodes
        return f"regenerated{whose}, {share:.0%} of the published size"

    def check(self, task_id: str | None) -> None:
        if task_id != self._protocol.env:
            raise InputError(f"{self.dataset} is collected in {self._protocol.env}, not {task_id}")
        if self._episodes < 2:
            raise InputError(
                f"collect.transitions must be at least {2 * (self._protocol.rows - 1)}"
            )

    def contents(self) -> Any:
        is_ant = self.dataset.startswith("ant")
        return Run.open(self.expert).artifact("policy").fingerprint if is_ant else None

    def build(self, seed: int, folder: Path, progress: bool = False) -> TensorDict:
        arrays = self.arrays(seed, folder / "checkpoints", progress)
        return read_dataset({k: arrays[k] for k in ("observations", "actions", "terminals")}, ())

    def arrays(self, seed: int, scratch: Path, progress: bool = False) -> dict[str, np.ndarray]:
        """Those of an OGBench file. A call that is cut short resumes from `scratch`, a folder.

        Each batch of episodes has its own random stream, so resuming changes nothing.
        """
        from mirage_tl.maze.protocols import collect_episodes

        env = make_benchmark_env(self._protocol.env).unwrapped
        expert = self._ant() if self.dataset.startswith("ant") else lambda _, direction: direction
        scratch /= f".{self.dataset}-{digest([seed, self._episodes, self.contents()])}"
        scratch.mkdir(parents=True, exist_ok=True)
        batches = []
        for first in trange(0, self._episodes, _BATCH, desc="trajectories", disable=not progress):
            if not (path := scratch / f"{first}.npz").is_file():
                count, rng = (
                    min(_BATCH, self._episodes - first),
                    np.random.default_rng([seed, first]),
                )
                batch: Any = collect_episodes(self._protocol, env, expert, count, rng)
                with replacing(path) as file:
                    np.savez(file, **batch)
            batches.append(np.load(path))
        arrays = {key: np.concatenate([each[key] for each in batches]) for key in batches[0]}
        for each in batches:
            each.close()
        shutil.rmtree(scratch)
        return arrays

    def _ant(self) -> Any:
        agent = Run.open(self.expert).agent()
        robot, actor = agent.robot, agent.actor.module

        @torch.no_grad()
        def act(observation: np.ndarray, direction: np.ndarray) -> np.ndarray:
            body, offset = torch.from_numpy(observation[:, 2:]), _AIM * torch.from_numpy(direction)
            features, symmetry = robot.body_state(body, offset.float())
            return robot.from_body_frame(actor(features).clamp(-1, 1), symmetry.long()).numpy()

        return act
