"""The two stages that can give a run its trajectories: collecting them, and reading them."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from tqdm import tqdm

from mirage_tl.data.datasets import evened, read_dataset
from mirage_tl.data.downloads import locate
from mirage_tl.data.formats import action_range
from mirage_tl.data.rollouts import take, transitions
from mirage_tl.data.trajectories import STATE, from_rollout, steps_left
from mirage_tl.envs.specs import SERIAL_ENVS, Specs
from mirage_tl.envs.task import Task
from mirage_tl.errors import InputError
from mirage_tl.files import file_digest, refuse_outward_links
from mirage_tl.maze.damage import Damage
from mirage_tl.models.ppo import Explorer
from mirage_tl.parts.base import Part, Stage
from mirage_tl.parts.values import AUTO, MAX_STATES, Auto, Count, NumEnvs, Weight, validated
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

    @property
    def provenance(self) -> str:
        """Whose data it is, for the score to say."""
        return "explored"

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


class Dataset(Part):
    """How the dataset that `data` names is read."""

    position: Sequence[int] | None = None
    """The columns of an observation that are a position, or [] for none. By default there is one
    only if the data keeps it apart, or has a known robot's widths."""
    thin: bool = True
    """Drop most stretches that go nowhere in crowded places, if another program recorded them."""


class GivenData(Stage):
    """The dataset that `data` names, checked against the task. It takes no step in a simulator."""

    source: Any = None
    """What `load_dataset` takes."""

    @property
    def provenance(self) -> str:
        return "given: " + ("arrays" if isinstance(self.source, Mapping) else str(self.source))

    def contents(self) -> str:
        if isinstance(self.source, Mapping) or own_file(self.source):
            return fingerprint(load_dataset(self.source).to_dict())
        return file_digest(locate(self.source))

    def build(
        self, task: Task, damage: Damage, seed: int, dataset: Dataset | None = None
    ) -> TensorDict:
        """The trajectories. What they say about the task is left in `specs`."""
        dataset = dataset or Dataset()
        data = load_dataset(self.source, dataset.position)
        if task.has_env:  # whose states are single precision
            data = data.apply(lambda rows: rows.float() if rows.is_floating_point() else rows)
            self._convert_actions(data, task.specs)
        name = "the data" if isinstance(self.source, Mapping) else str(self.source)
        data, specs = task.adopt(data, name)
        is_foreign = isinstance(self.source, Mapping) or not own_file(self.source)
        if dataset.thin and is_foreign and specs.has_position:
            data = evened(data, task.make_robot().cell_size)
        data = damage(data, getattr(task, "layout", None), seed)
        facts = {"states": len(data), "has_actions": bool(data["action"].any())}
        self.specs = specs.changed(**facts, recorded_elsewhere=is_foreign)
        return data

    def _convert_actions(self, data: TensorDict, specs: Specs) -> None:
        """From the range that a Minari dataset declares to the environment's, in `data` itself."""
        declared = None if isinstance(self.source, Mapping) else action_range(locate(self.source))
        if declared is not None and declared[0].size == data["action"].shape[1] == specs.action:
            low, high = declared
            scaled = (data["action"].numpy() - (high + low) / 2) / ((high - low) / 2)
            action = torch.from_numpy(specs.to_native(scaled))
            data["action"] = action.masked_fill(steps_left(data["episode"])[:, None] == 0, 0)


def own_file(source: str | Path) -> Path | None:
    """The `trajectories.pt` that a path names or holds, if it is ours."""
    path = Path(source).expanduser()
    if (path / "config.yaml").is_file():
        refuse_outward_links(path)
        return path / "trajectories.pt"
    return path if path.suffix == ".pt" else None


def load_dataset(source: Source, position: Sequence[int] | None = None) -> TensorDict:
    """Trajectories, with one row a state. They may share memory with given arrays.

    Args:
        source: A Minari id or folder, an OGBench name or `.npz`, a D4RL `.hdf5`, a run folder or
            its `trajectories.pt`. Or arrays, tensors or lists: `observations`, which may be a goal
            dictionary, and any of `actions`, `positions`, `terminals` and `timeouts`. The last two
            flag an episode's last row. Each episode may have one more observation than steps.
        position: The columns of an observation that are a position, or `()` for none. By default
            there is one only if the data keeps it apart, or has the widths of an ant or a point
            mass. One that is kept apart counts as a flat observation's last columns.

    Returns:
        `observation` and `episode`, with `action` if the data has any, and `achieved_goal` if it
        has a position. Values are float32, but images stay bytes, and states stay float64 if they
        lie too far from their origin for float32.
    """
    if not isinstance(source, str | Path | Mapping):
        raise InputError(f"data is a path, a name or a dictionary, not a {type(source).__name__}")
    if not (position is None or isinstance(position, Sequence)):
        raise InputError(f"position is a list of columns, such as [0, 1], not {position!r}")
    if not isinstance(source, Mapping) and (path := own_file(source)):
        artifact = Artifact.load(path, "trajectories")
        source = dict(artifact.tensors)
        if artifact.specs:  # like any other data's, its actions are in the environment's units
            source["action"] = validated(Specs, artifact.specs).to_native(source["action"].numpy())
    if not (isinstance(source, Mapping) and "episode" in source and "observation" in source):
        return read_dataset(source, position)
    others = dict(source)
    episode = torch.as_tensor(others.pop("episode"))
    arrays = {
        "observations": others.pop("observation"),
        "positions": others.pop("achieved_goal", None),
        "actions": others.pop("action", None),
        "terminals": episode.diff(append=episode[-1:] + 1) != 0,
    }
    has_none = position is None and arrays["positions"] is None
    return read_dataset(arrays, () if has_none else position).update(others)
