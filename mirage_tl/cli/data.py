"""What `mirage-tl inspect`, `collect` and `graph` do."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from mirage_tl.data.datasets import summarise_dataset
from mirage_tl.data.downloads import MINARI_ID
from mirage_tl.errors import InputError
from mirage_tl.files import refuse_to_overwrite, replacing
from mirage_tl.maze.plots import draw_coverage, draw_graph, principal_components
from mirage_tl.runs.config import Config
from mirage_tl.runs.folders import GRAPH_PICTURE, RUNS
from mirage_tl.runs.pipeline import run_pipeline
from mirage_tl.runs.regenerate import Regeneration
from mirage_tl.runs.run import Run
from mirage_tl.runs.trajectories import load_dataset

_PROJECTED = 2**22  # values of the observations that a picture is made from, if it has no position


def inspect(source: str, picture: Path | None, position: list[int] | None = None) -> dict[str, Any]:
    """Summarises a dataset, and draws its positions or else its first two principal components."""
    if picture:
        refuse_to_overwrite(picture, "--picture")
        if picture.suffix.lower() != ".png":
            raise InputError(f"--picture must name a .png file, not {picture}")
    data, title = load_dataset(source, position), source
    if (points := data.get("achieved_goal", None)) is None:
        values = data["observation"].flatten(1)
        values = values[:: 1 + values.numel() // _PROJECTED].double()
        values = ((values - values.mean(0)) / values.std(0, correction=0)).nan_to_num(0, 0, 0)
        points, title = principal_components(values), f"{source}: principal components"
    picture = picture or RUNS / "coverage" / f"{Path(source).resolve().stem}.png"
    picture.parent.mkdir(parents=True, exist_ok=True)
    draw_coverage(picture, points[:, :2], title)
    return summarise_dataset(data) | {"picture": str(picture)}


def collect(config: Config, name: str, out: Path | None, dataset_id: str | None) -> Path:
    """Writes the trajectories that a config collects, and returns their file or folder."""
    if config["data"] is not None:
        raise InputError("collect explores: it needs a config with no `data`")
    run = Run(RUNS, config)
    if isinstance(run.part("trajectories"), Regeneration):
        return _collect_npz(run, out or Path(f"{name}.npz"))
    if out and out.suffix == ".npz":
        raise InputError("only OGBench's datasets, such as antmaze-giant-stitch, go to an .npz")
    return _collect_minari(config, name, out, dataset_id)


def _collect_npz(run: Run, path: Path) -> Path:
    """One of OGBench's datasets, in its own format."""
    if path.suffix != ".npz":
        raise InputError(f"--out must name an .npz file, not {path}")
    if os.path.lexists(path):
        raise InputError(f"{path} already exists: choose another --out")
    run.ask((stage := run.part("trajectories")).check)
    arrays = stage.arrays(run.seed, path.parent, progress=True)
    with replacing(path) as file:
        np.savez(file, **arrays)
    return path


def _collect_minari(config: Config, name: str, folder: Path | None, dataset_id: str | None) -> Path:
    """Explores in the config's own run folder."""
    from minari.storage.datasets_root_dir import get_dataset_path

    from mirage_tl.data.export import write_minari

    dataset_id = dataset_id or f"explored-seed{config['seed']}-v0"
    if not MINARI_ID.fullmatch(dataset_id):
        raise InputError(f"--id {dataset_id}: a Minari id is like mine/umaze-v0")
    folder = folder or get_dataset_path(dataset_id)
    if folder.is_file() or any(folder.glob("[!.]*")):
        raise InputError(f"{folder} already exists: choose another --out or --id")
    run = run_pipeline(config, name=name, until="trajectories")
    write_minari(run.get("trajectories"), run.get("robot"), folder, dataset_id)
    return folder


def make_graph(config: Config, folder: Path) -> Run:
    if (source := config["planner"].get("source")) in ("none", "motion", "landmarks"):
        raise InputError(f"with planner.source={source} there is no graph to make")
    run = run_pipeline(config, folder, until="planner")
    draw_graph(folder / GRAPH_PICTURE, run.get("task_layout"), run.graph())
    return run
