"""What `mirage-tl inspect`, `collect` and `graph` do, and how `fit` takes a dataset."""

from pathlib import Path
from typing import Any

from filelock import FileLock

from mirage_tl.config import RunConfig
from mirage_tl.data.datasets import is_our_own, load_dataset, summarise_dataset
from mirage_tl.data.formats import MINARI_ID
from mirage_tl.data.trajectories import load_trajectories
from mirage_tl.errors import InputError
from mirage_tl.evaluation.plots import draw_coverage, draw_graph
from mirage_tl.folders import GRAPH_PICTURE, RUNS, default_folder
from mirage_tl.pipeline import run_stages
from mirage_tl.presets import PRESETS
from mirage_tl.runs import SHIPPED, Run
from mirage_tl.settings import validated


def inspect(source: str, picture: Path | None) -> dict[str, Any]:
    data = load_dataset(source)
    picture = picture or RUNS / "coverage" / f"{Path(source).resolve().stem}.png"
    picture.parent.mkdir(parents=True, exist_ok=True)
    draw_coverage(picture, data["achieved_goal"], source)
    return summarise_dataset(data) | {"picture": str(picture)}


def collect(config: RunConfig, name: str, folder: Path | None, dataset_id: str | None) -> Path:
    """Explores in the config's own run folder, and returns the folder of the Minari dataset."""
    from minari.storage.datasets_root_dir import get_dataset_path

    from mirage_tl.data.export import write_minari

    dataset_id = dataset_id or f"explored-seed{config.seed}-v0"
    if not MINARI_ID.fullmatch(dataset_id):
        raise InputError(f"--id {dataset_id}: a Minari id is like mine/umaze-v0")
    folder = folder or get_dataset_path(dataset_id)
    if folder.is_file() or any(folder.glob("[!.]*")):
        raise InputError(f"{folder} already exists: choose another --out or --id")
    if config.data is not None or not config.planner.uses_graph:
        raise InputError("collect explores: it needs a config with a learned graph and no `data`")
    run = run_stages(config, default_folder(name, config), last="trajectories")
    write_minari(load_trajectories(run), run.robot, folder, dataset_id)
    return folder


def as_run(source: str) -> str:
    """What `fit` reads: a dataset is first copied into a run folder of its own."""
    if is_our_own(source) or (SHIPPED / source / "config.yaml").is_file() or source in PRESETS:
        return source
    config = validated(RunConfig, {"data": source, "env": {"maze": None}})
    RUNS.mkdir(exist_ok=True)
    with FileLock(RUNS / ".data.lock"):  # every rank comes this way
        return str(run_stages(config, default_folder("data", config), last="trajectories").folder)


def make_graph(config: RunConfig, folder: Path) -> Run:
    if not config.planner.uses_graph:
        raise InputError(f"with planner.source={config.planner.source} there is no graph to make")
    run = run_stages(config, folder, last="imagination")
    draw_graph(folder / GRAPH_PICTURE, run.config.env, run.graph())
    return run
