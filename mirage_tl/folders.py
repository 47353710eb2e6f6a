"""Choosing and holding a run's folder, and keeping what a changed config does not affect."""

import glob
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mirage_tl.artifacts import copy_file, digest
from mirage_tl.config import RunConfig
from mirage_tl.errors import BusyError, InputError
from mirage_tl.runs import METRICS, STAGES, Run, as_begun, needed_stages, versions
from mirage_tl.settings import flattened

RUNS = Path("lightning_logs")
PICTURE, GRAPH_PICTURE, REPORT = "routes.png", "graph.png", "report.html"
_EARLIER, _LOCK = "earlier", ".lock"
_COSMETIC = ("enable_progress_bar", "log_every_n_steps")


def trainer_flags(config: RunConfig) -> dict[str, Any]:
    """Those that can change a result."""
    return {name: value for name, value in config.trainer.items() if name not in _COSMETIC}


def _identity(config: RunConfig) -> dict[str, Any]:
    """The settings that make one run differ from another."""
    return flattened(config.model_dump(mode="json") | {"trainer": trainer_flags(config)})


def _named(stem: str) -> Iterator[Run]:
    """The runs in default folders whose names start with this."""
    for folder in sorted(RUNS.glob(f"{glob.escape(stem)}{'[0-9a-f]' * 8}")):
        with suppress(InputError):
            yield Run.open(folder)


def default_folder(name: str, config: RunConfig) -> Path:
    """A folder of its own for each config, so that the same command finds its own run again."""
    stem = f"{name}-seed{config.seed}-"
    # A release that adds settings changes the hash, so look for the config itself first.
    for run in _named(stem):
        if _identity(run.config) == _identity(as_begun(config, run.folder)):
            return run.folder
    return RUNS / f"{stem}{digest(_identity(config))}"


def unaffected(old: Run, new: Run) -> list[str]:
    """The stages that come out the same under both runs' configs."""
    before, after = ((c.seed, c.data, trainer_flags(c)) for c in (old.config, new.config))
    theirs, ours = needed_stages(old.config), needed_stages(new.config)
    same: list[str] = []
    for stage in ours if before == after else ():
        sources = {source for source in STAGES[stage][1] if source in theirs + ours}
        if stage in theirs and sources <= set(same) and old.settings(stage) == new.settings(stage):
            same.append(stage)
    return same


def is_self_contained(config: RunConfig) -> bool:
    """Whether its robot is one of ours. A user's file or environment may hold anything."""
    return isinstance(config.env.robot, str)


@contextmanager
def claim(run: Run) -> Iterator[None]:
    """Holds the run's folder. Another config's results there are first set aside."""
    folder = run.folder
    if folder.is_file():
        raise InputError(f"{folder} is a file, not a folder")
    if any(folder.glob("[!.]*")) and not (folder / "config.yaml").is_file():
        raise InputError(f"{folder} is not empty and holds no run: choose another --out")
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / _LOCK, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise BusyError(f"{folder} is in use by another process") from None
    try:
        if (folder / "config.yaml").is_file():
            _check_whole(old := Run.open(folder))
            if _identity(old.config) != _identity(run.config):
                _supersede(old, run)
        else:
            run.describe()
            _borrow(run)
        yield
    finally:
        lock.release()


def _check_whole(run: Run) -> None:
    """Refuses a folder whose config was edited, or that lacks what its later files came from."""
    ours, done = _identity(run.config), [stage for stage in STAGES if run.has(stage)]
    for stage in done:
        artifact = run.load(stage)
        given = stage == "trajectories" and run.config.data
        for key, value in ({} if given else flattened(artifact.settings)).items():
            if value != ours.get(key):
                raise InputError(
                    f"{run.folder / 'config.yaml'} does not describe {stage}.pt ({key} is {value} "
                    f"there and {ours.get(key)} here): put it back, and give changes as overrides"
                )
        if missing := [source for source in artifact.sources if source not in done]:
            raise InputError(
                f"{run.files[missing[0]]} is missing, but {run.files[stage].name} was built from "
                "it: put it back, or delete the later stages too"
            )
    actor = "l3p" if run.config.method == "l3p" else "policy"
    if actor not in done and (run.folder / METRICS).is_file():
        raise InputError(
            f"{run.files[actor]} is missing, but {METRICS} holds its score: put it back, or "
            f"delete {METRICS} too"
        )


def _supersede(old: Run, new: Run) -> None:
    """Copies the old run to `earlier/N`, and then removes what the new config affects.

    Removal goes from the last stage back, and the config changes last. So a kill at any moment
    leaves a folder that matches its config.
    """
    folder = old.folder
    for source in (new.config.data, new.config.explorer.start_from):
        if source and Path(source).expanduser().resolve().is_relative_to(folder.resolve()):
            raise InputError(
                f"this run reads {source}, which it would replace: choose another --out"
            )
    partial, earlier = folder / ".earlier.partial", folder / _EARLIER
    shutil.rmtree(partial, ignore_errors=True)
    shutil.copytree(folder, partial, symlinks=True, ignore=shutil.ignore_patterns(".*", _EARLIER))
    earlier.mkdir(exist_ok=True)
    copy = partial.rename(next(p for n in count(1) if not (p := earlier / str(n)).exists()))

    kept = unaffected(old, new)
    for name in (METRICS, REPORT, PICTURE, GRAPH_PICTURE):
        (folder / name).unlink(missing_ok=True)
    for stage in reversed(STAGES):
        if stage not in kept:
            old.checkpoint(stage).unlink(missing_ok=True)
            old.files[stage].unlink(missing_ok=True)
            shutil.rmtree(old.logs(stage), ignore_errors=True)
    new.describe()
    stages = ", ".join(filter(old.has, kept)) or "no stage"
    print(f"The config has changed: keeping {stages}. The earlier run is {copy}", file=sys.stderr)


def _borrow(run: Run) -> None:
    """A new default folder starts with what it has in common with a namesake of the same seed."""
    config = run.config
    reads_files = config.data or config.explorer.start_from or not is_self_contained(config)
    if run.folder.parent != RUNS or reads_files:
        return
    namesakes, offers = list(_named(run.folder.name[:-8])), []
    for other in namesakes if run.folder in (each.folder for each in namesakes) else ():
        with suppress(InputError, OSError):  # a damaged one has nothing to offer
            if (other.folder / "versions.json").read_text() == versions():
                _check_whole(other)
                offers.append((list(filter(other.has, unaffected(other, run))), other))
    stages, other = max(offers, key=lambda offer: len(offer[0]), default=([], run))
    for stage in stages:
        if other.logs(stage).is_dir():
            shutil.copytree(other.logs(stage), run.logs(stage))
        copy_file(other.files[stage], run.files[stage])
    if stages:
        print(f"Reusing {', '.join(stages)} from {other.folder}", file=sys.stderr)
