"""The functions that `mirage_tl` offers at its top level."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.seed import isolate_rng
from tensordict import TensorDict
from torch import Tensor
from torch_geometric.data import Data
from torchrl.envs import EnvBase

from mirage_tl.agent import Agent
from mirage_tl.blocks import in_blocks
from mirage_tl.envs.task import Task
from mirage_tl.errors import InputError
from mirage_tl.graph.metric import Euclidean, LatentDistance, Metric
from mirage_tl.maze.clearance import ClearanceGraphBuilder
from mirage_tl.maze.damage import Damage
from mirage_tl.maze.task import MazeTask
from mirage_tl.models.encoder import BaseEncoder, Encoder
from mirage_tl.parts.base import Part
from mirage_tl.parts.classes import class_path, describe, make
from mirage_tl.runs.config import completed_section, load_config
from mirage_tl.runs.pipeline import run_pipeline
from mirage_tl.runs.run import Run
from mirage_tl.runs.training import TRAINER_DEFAULTS
from mirage_tl.runs.trajectories import Dataset, GivenData, Source, load_dataset

__all__ = ["Agent", "load_dataset"]

_ENCODED_AT_ONCE = 2**19  # values of observations


def load(source: str | Path, device: torch.device | str = "cpu", trust: bool = False) -> Agent:
    """The agent of a run folder, or the shipped agent of that name.

    Only with `trust` may the run import classes from outside this package, which runs their code.
    """
    run = Run.open(source, trust)
    run.device = torch.device(device)
    return run.agent()


def load_graph(source: str | Path, trust: bool = False) -> Data:
    """The latent graph of a run folder or a shipped agent."""
    return Run.open(source, trust).graph()


def load_planner(path: str | Path, graph: Data | None, trust: bool = False, **changes: Any) -> Any:
    """See `Planner.from_run`."""
    run = Run.open(path, trust)
    run.config["planner"] |= describe(changes)
    planner = run.final().get("planner_for")(graph)
    if planner is None:
        raise InputError(f"{run.folder} has no planner: its planner.source is none")
    return planner


def make_env(
    maze: str | Path | Sequence[Any] | np.ndarray | Tensor | None = "umaze",
    num_envs: int = 1,
    *,
    device: torch.device | str | None = None,
    seed: int | None = None,
    contact_forces: bool = False,
    **settings: Any,
) -> EnvBase:
    """A batch of environments with exact physics, from a maze's name, file or rows.

    `settings` are the other `env` settings, such as `robot`, or `backend="warp"` or `"mujoco"`.
    Without a `device`, a GPU is used if there is one and the back end can run on it.
    """
    maze = maze.tolist() if isinstance(maze, np.ndarray | Tensor) else maze
    settings |= {} if isinstance(maze, str) and maze == "umaze" else {"maze": maze}
    if isinstance(settings.get("robot"), Part):
        task: Task = MazeTask(**settings)
    else:
        task = make(completed_section("env", describe(settings)), Task, "env")
    device = device or default_device(settings.get("backend"))
    return task.env(num_envs, device, seed, contact_forces=contact_forces)


def default_device(backend: str | None) -> str:
    return "cuda" if backend in (None, "warp") and torch.cuda.is_available() else "cpu"


class _Wrapped:
    """A function from observations to latents, as far as a graph needs an encoder."""

    def __init__(self, function: Callable[[Tensor], Any], observations: Tensor) -> None:
        self.function, self.observations = function, observations

    @torch.no_grad()
    def encode_rows(self, trajectories: TensorDict, as_goals: bool = False) -> Tensor:
        rows = 1 + _ENCODED_AT_ONCE // self.observations[0].numel()
        return in_blocks(self._encode, self.observations, rows)

    def _encode(self, observations: Tensor) -> Tensor:
        latents = torch.as_tensor(self.function(observations.clone())).float().cpu()
        if latents.ndim != 2 or len(latents) != len(observations) or not latents.isfinite().all():
            raise InputError(
                f"the encoder must give finite [rows, latent] values: for {len(observations)} rows "
                f"it gave the shape {list(latents.shape)}"
            )
        return latents


def build_graph(
    data: Source,
    encoder: BaseEncoder | Callable[[Tensor], Any] | None = None,
    metric: Metric | None = None,
    *,
    position: Sequence[int] | None = None,
    thin: bool = True,
    seed: int = 0,
    **settings: Any,
) -> Data:
    """The observed graph of a dataset, with no run folder and no simulator.

    Args:
        data: What `load_dataset` takes or gives.
        encoder: One that has no sizes yet is trained in place, as the default one is. One that has
            is used as it is. So is any function to [rows, latent] values from the data's own
            observations, each followed by its position if the data keeps that apart.
        metric: By default Euclidean if the data has positions, and else between latents.
        position: As for `load_dataset`.
        thin: Drop most stretches that go nowhere in crowded places. A function gets every row.
        seed: For training and clustering. The caller's random state is left as it was.
        settings: Those of a run's `graph` section, such as `nodes`.
    """
    if isinstance(encoder, type) or not (encoder is None or callable(encoder)):
        raise InputError(f"encoder is an encoder's instance or a function, not {encoder!r}")
    model: Any = Encoder() if encoder is None else encoder
    is_function = not isinstance(model, BaseEncoder)
    settings = ({"latents": "full"} if is_function else {}) | settings
    builder = make({"class_path": class_path(ClearanceGraphBuilder), **settings}, Part, "graph")
    reader = GivenData(source=data)
    dataset = Dataset(position=position, thin=thin and not is_function)
    trajectories, specs = reader.build(MazeTask(maze=None), Damage(), seed, dataset), reader.specs
    builder.resolve(builder.defaults(specs))
    metric = metric or (Euclidean() if specs.has_position else LatentDistance())
    with isolate_rng():
        torch.manual_seed(seed)
        if is_function:
            model = _Wrapped(model, load_dataset(data, position=())["observation"])
        elif not model.is_built:
            model.initialise(specs=specs, trajectories=trajectories)
            quiet: Any = {"logger": False, "enable_checkpointing": False, "limit_val_batches": 0}
            # Not a cluster's environment, which would load any checkpoint that a requeue left.
            quiet |= {"enable_progress_bar": False, "plugins": [LightningEnvironment()]}
            Trainer(**TRAINER_DEFAULTS | quiet).fit(model, model.datamodule(trajectories))
            model.check_finite()
        elif model.specs.state != specs.state:
            raise InputError(
                f"the encoder takes states of the shape {model.specs.state}, "
                f"and the data has {specs.state}"
            )
        torch.manual_seed(seed)  # the same graph, whether or not the encoder was trained just now
        if is_function:
            return builder.build(trajectories, model, metric)
        return builder.build(trajectories, model.eval(), metric, model.device)


def run(
    config: str | Path = "umaze",
    *overrides: str,
    out: str | Path | None = None,
    until: str | None = None,
    **sections: Any,
) -> Path:
    """Does what `mirage-tl run` does, and returns the run folder.

    Args:
        config: A preset, or a YAML file.
        overrides: Such as `"graph.nodes=200"`.
        out: The run folder. By default it is under lightning_logs/.
        until: Stop when this stage is done.
        sections: Further settings, such as `seed=1` or `graph={"nodes": 200}`. An instance, such
            as `encoder=MyEncoder()`, takes its section's place, and a copy of it is trained. `data`
            may be arrays, and `trainer` may hold loggers and callbacks.
    """
    given = {name: each for name, each in sections.items() if isinstance(each, Part)}
    if not isinstance(sections.get("data", ""), str | Path | None):
        given["data"], sections["data"] = sections["data"], "(arrays)"
    flags = dict(sections.get("trainer", {}))
    live = {
        k: flags.pop(k) for k in ("logger", "callbacks") if k in flags and not _is_plain(flags[k])
    }
    changes = describe(sections | {"trainer": flags})
    settings = load_config(config, overrides, changes, replace=given.keys() - {"data"})
    folder = None if out is None else Path(out).expanduser()
    return run_pipeline(
        settings, folder, Path(config).stem, until, given | {"trainer": live}
    ).folder


def _is_plain(value: Any) -> bool:
    return all(
        isinstance(v, str | bool | dict) for v in (value if isinstance(value, list) else [value])
    )
