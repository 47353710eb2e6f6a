"""The two stages that can give a run its trajectories: collecting them, and reading them."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from tqdm import tqdm

from mirage_tl.data.datasets import evened, read_dataset
from mirage_tl.data.formats import locate
from mirage_tl.data.rollouts import take, transitions
from mirage_tl.data.trajectories import STATE, from_rollout
from mirage_tl.envs.specs import SERIAL_ENVS, Specs
from mirage_tl.envs.task import Task
from mirage_tl.errors import InputError
from mirage_tl.files import file_digest
from mirage_tl.maze.damage import Damage
from mirage_tl.models.ppo import Explorer
from mirage_tl.parts.base import Stage
from mirage_tl.parts.values import AUTO, MAX_STATES, Auto, Count, NumEnvs, Weight
from mirage_tl.runs.artifacts import Artifact, fingerprint

Source = str | Path | Mapping[str, Any]


class Collect(Stage):
    """The explorer wanders along random headings on the exact physics, until it falls.

    Where the run has no explorer, as when states have no position, the actions are uniform.
    """

    num_envs: Auto[NumEnvs] = AUTO
    """Environments that explore at once. `auto` is 20 for each cell of area and at least 256, or 16
    if they take turns."""
    steps: Auto[Count] = AUTO
    """Steps of each environment. `auto` is 400, or 6,400 if they take turns."""
    noise: Weight = 0.15
    """The standard deviation of the noise on the explorer's actions."""

    def defaults(self, specs: Specs) -> dict[str, Any]:
        if specs.serial:
            return {"num_envs": SERIAL_ENVS, "steps": 6400}
        return {"num_envs": max(256, round(20 * specs.cells)), "steps": 400}

    @property
    def states(self) -> int:
        return self.num_envs * self.steps

    env_steps = states

    def check(self) -> None:
        if self.states > MAX_STATES:
            raise InputError(f"collect.num_envs x collect.steps must be at most {MAX_STATES}")

    def build(
        self,
        task: Task,
        damage: Damage,
        seed: int,
        explorer: Explorer | None = None,
        device: Any = "cpu",
        progress: bool = False,
    ) -> TensorDict:
        if explorer:  # along headings, whatever its own task was: they lead to new places
            env = explorer.training_env(task, explorer.guided("headings"), self.num_envs)
            actor = explorer.actor()

            def wander(state: TensorDict) -> TensorDict:
                action = actor(state)["action"]
                return state.set("action", action + self.noise * torch.randn_like(action))

            # The inverse transform turns the actor's body-frame actions into the motors' commands.
            stream: Iterator[TensorDict] = map(env.transform.inv, transitions(env, wander))
        else:
            env = task.env(self.num_envs, device)
            stream = transitions(env, env.rand_action)
        keys = [*STATE, "action", *(("next", key) for key in (*STATE, "done", "diverged"))]
        with tqdm(stream, "trajectories", self.steps, unit="step", disable=not progress) as bar:
            rollout = take(iter(bar), self.steps, keys)
        return damage(from_rollout(rollout), getattr(task, "layout", None), seed)


class GivenData(Stage):
    """The dataset that `data` names, checked against the task. It takes no step in a simulator."""

    source: Any = None
    """What `load_dataset` takes."""

    def contents(self) -> str:
        if isinstance(self.source, Mapping) or own_file(self.source):
            return fingerprint(load_dataset(self.source).to_dict())
        path = locate(self.source)
        return file_digest(path.parent if path.name == "metadata.json" else path)

    def build(self, task: Task, damage: Damage, seed: int) -> TensorDict:
        """The trajectories. What they say about the task is left in `specs`."""
        name = "the data" if isinstance(self.source, Mapping) else str(self.source)
        data, specs = task.adopt(load_dataset(self.source), name)
        is_foreign = isinstance(self.source, Mapping) or not own_file(self.source)
        if is_foreign and specs.has_position:
            data = evened(data, task.make_robot().cell_size)
        data = damage(data, getattr(task, "layout", None), seed)
        facts = {"states": len(data), "has_actions": bool(data["action"].any())}
        self.specs = specs.changed(**facts, recorded_elsewhere=is_foreign)
        return data


def own_file(source: str | Path) -> Path | None:
    """The `trajectories.pt` that a path names or holds, if it is ours."""
    path = Path(source).expanduser()
    if (path / "config.yaml").is_file():
        return path / "trajectories.pt"
    return path if path.suffix == ".pt" else None


def load_dataset(source: Source) -> TensorDict:
    """Trajectories, with one row a state.

    Args:
        source: A Minari id or folder, an OGBench name or `.npz`, a D4RL `.hdf5`, a run folder or
            its `trajectories.pt`. Or arrays: `observations`, and any of `actions`, `terminals`
            (true at an episode's last row), `timeouts` and `positions`.

    Returns:
        `observation` and `episode`, with `action` if the data has any, and `achieved_goal` if it
        says which values are a position.
    """
    if isinstance(source, TensorDict) and "episode" in source:
        return source.copy()
    if isinstance(source, Mapping) or not (path := own_file(source)):
        return read_dataset(source)
    return TensorDict(Artifact.load(path, "trajectories").tensors).auto_batch_size_(1)
