"""Choosing and holding a run's folder, and setting aside what a changed run does not keep."""

import glob
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from mirage_tl.envs.task import Task
from mirage_tl.errors import BusyError, InputError
from mirage_tl.files import refuse_outward_links, write_text
from mirage_tl.parts.classes import foreign_classes
from mirage_tl.runs import migrations
from mirage_tl.runs.artifacts import load_tensors
from mirage_tl.runs.config import sections, to_yaml
from mirage_tl.runs.run import METRICS, Run
from mirage_tl.runs.versions import versions

RUNS = Path("lightning_logs")
PICTURE, GRAPH_PICTURE, REPORT = "routes.png", "graph.png", "report.html"
_EARLIER, _LOCK = "earlier", ".lock"


def default_folder(name: str, run: Run) -> Path:
    """A folder named by the run's key, so that the same command finds its own run again."""
    stem = f"{name}-seed{run.config['seed']}-"
    for folder in sorted(RUNS.glob(f"{glob.escape(stem)}{'[0-9a-f]' * 8}")):
        with suppress(InputError):
            if (other := Run.open(folder)).format_1 and other.key() == run.key():
                return folder  # it is named by another hash
    return RUNS / f"{stem}{run.key()[:8]}"


def holds_a_run(folder: Path) -> bool:
    """Whether it has the `versions.json` that a run writes before anything else."""
    path = folder / "versions.json"
    return path.is_file() and path.read_bytes().startswith(b'{\n  "mirage-tl": ')


def describe(run: Run, task: Task) -> None:
    """Writes the versions that run it, copies of the files that its task reads, and the config."""
    write_text(run.folder / "versions.json", versions())
    task.save_copies(run.folder)
    write_text(run.folder / "config.yaml", to_yaml(run.config))


def stored_run(folder: Path) -> Run | None:
    """The run that has begun in a folder, if one has."""
    return Run.open(folder) if holds_a_run(folder) and (folder / "config.yaml").is_file() else None


@contextmanager
def claim(run: Run, until: str | None = None) -> Iterator[None]:
    """Holds the run's folder. All that is then left in it is done under the run's own keys.

    Args:
        run: The one that is about to write there.
        until: A stage that it will make even if it has its score.
    """
    folder = run.folder
    if folder.is_file():
        raise InputError(f"{folder} is a file, not a folder")
    if any(folder.glob("[!.]*")) and not holds_a_run(folder):
        raise InputError(f"{folder} is not empty and holds no run: choose another --out")
    if holds_a_run(folder) or (folder / _LOCK).is_symlink():
        refuse_outward_links(folder)
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / _LOCK, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise BusyError(f"{folder} is in use by another process") from None
    try:
        if old := stored_run(folder):
            _set_aside_what_is_stale(old, run)
        if not run.metrics() or (until and run.is_stored(until) and not run.has(until)):
            if old and old.format_1:
                migrations.upgrade_folder(old)
            describe(run, run.part("task"))
        yield
    finally:
        lock.release()


def take_stages(source: Run, run: Run) -> None:
    """Copies into a run's folder those of another's stages that suit its config."""
    done = _done(source, run)
    for stage in filter(run.has, done):
        if run.artifact(stage).fingerprint != source.artifact(stage).fingerprint:
            raise InputError(f"{run.folder} has its own {stage}: choose another --out")
    if missing := [stage for stage in done if not run.has(stage)]:
        for stage in missing:
            migrations.upgraded_artifact(source, stage).save(run.file(stage))
        print(f"Reusing {', '.join(missing)} from {source.folder}", file=sys.stderr)


def _done(old: Run, new: Run) -> list[str]:
    """The stages whose artifacts have the new run's keys, and whose sources are done too."""
    done: list[str] = []
    trusted = set(foreign_classes(list(sections(new.config).values())))
    for stage in filter(old.has, old.stages):
        artifact = old.artifact(stage)
        # A key can be forged, and loading an artifact imports the classes that it names.
        is_safe = not artifact.key or trusted.issuperset(foreign_classes(artifact.settings))
        if is_safe and stage in new.stages and _key(new, stage) == old.stored_key(stage):
            done.append(stage)
    while orphans := [each for each in done if set(old.artifact(each).sources) - set(done)]:
        done = [each for each in done if each not in orphans]
    return done


def _key(run: Run, stage: str) -> str | None:
    """None for a stage that this recipe could not make."""
    with suppress(InputError):
        return run.key(stage) if run.offers(stage) else None
    return None


def _checkpoint_key(run: Run, stage: str) -> str:
    try:
        return load_tensors(run.checkpoint(stage)).get("key") or run.key(stage)
    except InputError as error:
        raise InputError(f"{error}: delete it to start this stage again") from None


def _set_aside_what_is_stale(old: Run, new: Run) -> None:
    """Copies the old run to `earlier/N`, and then removes what the new one must make again.

    Removal goes from the last stage back, and the config changes last. So a kill at any moment
    leaves a folder that matches its config.
    """
    folder, done, metrics = old.folder, _done(old, new), old.metrics()
    stale = [stage for stage in old.stages if old.has(stage) and stage not in done]
    begun = [each for each in old.stages if old.checkpoint(each).is_file() and not old.has(each)]
    stale += [each for each in begun if stale or _checkpoint_key(old, each) != _key(new, each)]
    is_scored = metrics and old.actor in done and (metrics.get("key") or old.key()) == new.key()
    if not stale and (is_scored or not metrics):
        return
    for source in (new.config["data"], new.config["explorer"].get("start_from")):
        if source and Path(source).expanduser().resolve().is_relative_to(folder.resolve()):
            raise InputError(
                f"this run reads {source}, which it would replace: choose another --out"
            )
    partial, earlier = folder / ".earlier.partial", folder / _EARLIER
    shutil.rmtree(partial, ignore_errors=True)
    shutil.copytree(folder, partial, symlinks=True, ignore=shutil.ignore_patterns(".*", _EARLIER))
    earlier.mkdir(exist_ok=True)
    copy = partial.rename(next(p for n in count(1) if not (p := earlier / str(n)).exists()))

    for name in (METRICS, REPORT, PICTURE, GRAPH_PICTURE):
        (folder / name).unlink(missing_ok=True)
    for stage in (stage for stage in reversed(old.stages) if stage in stale):
        old.checkpoint(stage).unlink(missing_ok=True)
        old.file(stage).unlink(missing_ok=True)
        shutil.rmtree(old.logs(stage), ignore_errors=True)
    kept = ", ".join(done) or "no stage"
    print(f"The run has changed: keeping {kept}. The earlier run is {copy}", file=sys.stderr)
