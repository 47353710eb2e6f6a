"""What `mirage-tl inspect`, `collect` and `graph` do."""

from pathlib import Path
from typing import Any

from mirage_tl.data.datasets import summarise_dataset
from mirage_tl.data.formats import MINARI_ID
from mirage_tl.errors import InputError
from mirage_tl.maze.plots import draw_coverage, draw_graph
from mirage_tl.runs.config import Config
from mirage_tl.runs.folders import GRAPH_PICTURE, RUNS
from mirage_tl.runs.pipeline import run_pipeline
from mirage_tl.runs.run import Run
from mirage_tl.runs.trajectories import load_dataset


def inspect(source: str, picture: Path | None) -> dict[str, Any]:
    data = load_dataset(source)
    if "achieved_goal" not in data:
        return summarise_dataset(data)
    picture = picture or RUNS / "coverage" / f"{Path(source).resolve().stem}.png"
    picture.parent.mkdir(parents=True, exist_ok=True)
    draw_coverage(picture, data["achieved_goal"], source)
    return summarise_dataset(data) | {"picture": str(picture)}


def collect(config: Config, name: str, folder: Path | None, dataset_id: str | None) -> Path:
    """Explores in the config's own run folder, and returns the folder of the Minari dataset."""
    from minari.storage.datasets_root_dir import get_dataset_path

    from mirage_tl.data.export import write_minari

    dataset_id = dataset_id or f"explored-seed{config['seed']}-v0"
    if not MINARI_ID.fullmatch(dataset_id):
        raise InputError(f"--id {dataset_id}: a Minari id is like mine/umaze-v0")
    folder = folder or get_dataset_path(dataset_id)
    if folder.is_file() or any(folder.glob("[!.]*")):
        raise InputError(f"{folder} already exists: choose another --out or --id")
    if config["data"] is not None:
        raise InputError("collect explores: it needs a config with no `data`")
    run = run_pipeline(config, name=name, until="trajectories")
    write_minari(run.get("trajectories"), run.get("robot"), folder, dataset_id)
    return folder


def make_graph(config: Config, folder: Path) -> Run:
    if (source := config["planner"].get("source")) in ("none", "motion", "landmarks"):
        raise InputError(f"with planner.source={source} there is no graph to make")
    run = run_pipeline(config, folder, until="planner")
    draw_graph(folder / GRAPH_PICTURE, run.get("task_layout"), run.graph())
    return run
