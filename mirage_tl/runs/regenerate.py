"""OGBench's datasets, made again with no download."""

import shutil
from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from tensordict import TensorDict
from tqdm import tqdm

from mirage_tl.data.datasets import read_dataset
from mirage_tl.data.play import Player, PlayProtocol
from mirage_tl.envs.benchmark import make_benchmark_env
from mirage_tl.envs.processes import in_processes
from mirage_tl.errors import InputError
from mirage_tl.files import digest, replacing
from mirage_tl.parts.base import Stage
from mirage_tl.parts.values import Count
from mirage_tl.runs.run import Run

_AIM = 2.0  # metres along the direction, to where the ant is sent

type Arrays = dict[str, np.ndarray]
type Collector = Callable[[int, np.random.Generator], Arrays]


class Regeneration(Stage):
    """One of OGBench's datasets, by its protocol and on its own physics."""

    episodes_at_once: ClassVar[int]  # that are simulated, and saved, together

    dataset: str = ""
    """OGBench's name for it."""
    transitions: Count | None = None
    """At most this many, in whole episodes. By default, as many as the published file has."""

    @property
    def _protocol(self) -> Any:
        """It has the `env`, the published `episodes`, and the `rows` of each."""
        raise NotImplementedError

    def _collector(self) -> Collector:
        """A function that gives the arrays of a number of episodes."""
        raise NotImplementedError

    def _map(self, job: Callable[[int], None], items: list[int]) -> Iterable[None]:
        return map(job, items)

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
        return f"regenerated{whose}, {100 * share:.3g}% of the published size"

    def check(self, task_id: str | None) -> None:
        if task_id != self._protocol.env:
            raise InputError(f"{self.dataset} is collected in {self._protocol.env}, not {task_id}")
        if self._episodes < 2:
            raise InputError(
                f"collect.transitions must be at least {2 * (self._protocol.rows - 1)}"
            )

    def build(self, seed: int, folder: Path, progress: bool = False) -> TensorDict:
        arrays = self.arrays(seed, folder / "checkpoints", progress)
        return read_dataset({k: arrays[k] for k in ("observations", "actions", "terminals")}, ())

    def arrays(self, seed: int, scratch: Path, progress: bool = False) -> Arrays:
        """Those of an OGBench file. A call that is cut short resumes from `scratch`, a folder.

        Each batch of episodes has its own random stream, so resuming changes nothing.
        """
        collect, size = self._collector(), self.episodes_at_once
        scratch /= f".{self.dataset}-{digest([seed, self._episodes, self.contents()])}"
        scratch.mkdir(parents=True, exist_ok=True)
        paths = {first: scratch / f"{first}.npz" for first in range(0, self._episodes, size)}

        def save(first: int) -> None:
            rng = np.random.default_rng([seed, first])
            batch: Any = collect(min(size, self._episodes - first), rng)
            with replacing(paths[first]) as file:
                np.savez(file, **batch)

        missing = [first for first, path in paths.items() if not path.is_file()]
        list(tqdm(self._map(save, missing), "trajectories", len(missing), disable=not progress))
        batches = [_read(path) for path in paths.values()]
        shutil.rmtree(scratch)
        return {key: np.concatenate([each.pop(key) for each in batches]) for key in [*batches[0]]}


def _read(path: Path) -> Arrays:
    with np.load(path) as file:
        return dict(file)


class RegeneratePlay(Regeneration):
    """A manipulation dataset, from the oracles in the `ogbench` package, on all cores."""

    episodes_at_once = 5

    dataset = "puzzle-4x5-play"

    @property
    def _protocol(self) -> PlayProtocol:
        return PlayProtocol.named(self.dataset)

    def _collector(self) -> Collector:
        return Player(self._protocol).episodes

    def _map(self, job: Callable[[int], None], items: list[int]) -> Iterable[None]:
        return in_processes(job, items)


class Regenerate(Regeneration):
    """A maze's dataset. The ant's expert is not OGBench's, but `expert`."""

    episodes_at_once = 250

    dataset = "pointmaze-giant-stitch"
    expert: str = "ogbench-giant"
    """A run folder or shipped agent, whose policy walks the ant to a subgoal."""

    @property
    def _protocol(self) -> Any:
        return import_module("mirage_tl.maze.protocols").Protocol.named(self.dataset)

    def contents(self) -> Any:
        is_ant = self.dataset.startswith("ant")
        return Run.open(self.expert).artifact("policy").fingerprint if is_ant else None

    def _collector(self) -> Collector:
        from mirage_tl.maze.protocols import collect_episodes

        env = make_benchmark_env(self._protocol.env).unwrapped
        expert = self._ant() if self.dataset.startswith("ant") else lambda _, direction: direction
        return partial(collect_episodes, self._protocol, env, expert)

    def _ant(self) -> Any:
        agent = Run.open(self.expert).agent()
        robot, actor = agent.robot, agent.actor.module

        @torch.no_grad()
        def act(observation: np.ndarray, direction: np.ndarray) -> np.ndarray:
            body, offset = torch.from_numpy(observation[:, 2:]), _AIM * torch.from_numpy(direction)
            features, symmetry = robot.body_state(body, offset.float())
            return robot.from_body_frame(actor(features).clamp(-1, 1), symmetry.long()).numpy()

        return act
