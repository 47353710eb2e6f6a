"""What `mirage-tl inspect`, `collect` and `graph` do."""

from pathlib import Path
from typing import Any

from mirage_tl.data.datasets import summarise_dataset
from mirage_tl.data.downloads import MINARI_ID
from mirage_tl.errors import InputError
from mirage_tl.files import refuse_to_overwrite
from mirage_tl.maze.plots import draw_coverage, draw_graph, principal_components
from mirage_tl.runs.config import Config
from mirage_tl.runs.folders import GRAPH_PICTURE, RUNS
from mirage_tl.runs.pipeline import run_pipeline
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
