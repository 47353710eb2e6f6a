"""A study: several configs over several seeds, run resumably into one table."""

import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

from filelock import FileLock
from pydantic import Field, field_validator

from mirage_tl.errors import BusyError, InputError
from mirage_tl.evaluation.tables import Kind, Outcome, Results, Row, learning_curve, write_tables
from mirage_tl.files import refuse_to_overwrite, write_text
from mirage_tl.parts.values import Record, Seed, Weight, validated
from mirage_tl.runs.config import (
    CONFIGS,
    PRESETS,
    Config,
    blaming,
    load_config,
    read_settings,
    resolved,
)
from mirage_tl.runs.folders import RUNS
from mirage_tl.runs.pipeline import Pipeline, run_pipeline
from mirage_tl.runs.run import Run
from mirage_tl.runs.training import check_trainer_flags

STUDIES = {path.stem: path for path in sorted(CONFIGS.glob("studies/*.yaml"))}


class Entry(Record):
    config: str
    """A preset, or a config file beside the study's."""
    overrides: list[str] = Field(default_factory=list)
    """As on the command line."""
    published: Weight | None = None
    """The goals an episode that a paper reports for it."""


class Study(Record):
    title: str
    seeds: Annotated[list[Seed], Field(min_length=1)] = Field(default_factory=lambda: [0, 1, 2])
    overrides: list[str] = Field(default_factory=list)
    """For every run, before its own."""
    runs: Annotated[dict[str, Entry], Field(min_length=1)]
    """By their labels."""
    conditions: dict[str, list[str]] = Field(default_factory=dict)
    """Every run is repeated under each of these sets of overrides, which come before its own."""
    table: Kind = "goals"
    """With `graph`, the table also scores each graph against the true maze. `success` is for
    episodes with one goal."""

    def entries(self) -> dict[str, Entry]:
        """Each row of the table, with all of its overrides."""
        conditions = {f"{name}: ": values for name, values in self.conditions.items()} or {"": []}
        return {
            prefix + label: entry.model_copy(
                update={"overrides": [*self.overrides, *values, *entry.overrides]}
            )
            for prefix, values in conditions.items()
            for label, entry in self.runs.items()
        }

    @field_validator("seeds")
    @classmethod
    def _distinct(cls, seeds: list[int]) -> list[int]:
        return list(dict.fromkeys(seeds))


def load_study(sources: Sequence[str]) -> tuple[str, Study]:
    """A study and its name, from a study's name or file, or from several configs."""
    first = sources[0]
    if len(sources) == 1 and first not in PRESETS:
        settings = read_settings(first, STUDIES | PRESETS, "study or preset")
        if "runs" in settings:
            with blaming(first):
                study = validated(Study, resolved(settings))
            for entry in study.runs.values():
                if entry.config not in PRESETS:
                    entry.config = str(Path(first).parent / entry.config)
            return Path(first).stem, study
    runs = {source: Entry(config=source) for source in sources}
    return "sweep", Study(title="Sweep", runs=runs)


def run_study(study: Study, results: Path, overrides: Sequence[str] = ()) -> Iterator[str]:
    """Runs what the `results` file lacks, and yields a line about each run.

    A run that another process holds is passed over, so several can work through one study.
    """
    entries = study.entries()
    configs = {
        label: load_config(entry.config, [*entry.overrides, *overrides])
        for label, entry in entries.items()
    }
    for label, config in configs.items():  # all of them, before any has taken hours
        with blaming(label):
            check_trainer_flags(config["trainer"])
            (run := Pipeline(RUNS, config)).check()
            if not run.get("task").has_env:
                raise InputError("a sweep's table needs scores, and this run has no environment")
    if not _read(results, study).rows:  # or else these were written with it
        for suffix in (".md", ".png"):
            refuse_to_overwrite(results.with_suffix(suffix), "--results")
    results.parent.mkdir(parents=True, exist_ok=True)
    for label, config in configs.items():
        entry = entries[label]
        for seed in study.seeds:
            identity = Run(RUNS, config | {"seed": 0}).key()  # anew, since a file may have changed
            row = _read(results, study).rows.get(label)
            if row and row.config == identity and seed in row.seeds:
                continue
            try:
                outcome = _run(entry, config | {"seed": seed})
            except BusyError:
                yield f"{label}, seed {seed}: another process is running it"
                continue
            row = Row(config=identity, published=entry.published, seeds={seed: outcome})
            _record(results, study, {label: row})
            yield f"{label}, seed {seed}: {outcome.metrics['goals_mean']:.2f} goals an episode"
    _record(results, study, {})


def _run(entry: Entry, config: Config) -> Outcome:
    run = run_pipeline(config, name=Path(entry.config).stem)
    if getattr(wandb := sys.modules.get("wandb"), "run", None):
        wandb.finish()  # type: ignore[union-attr]  # or the next run would be logged as this one
    return Outcome(metrics=run.metrics(), curve=learning_curve(run.logs(run.actor)).points)


def _read(path: Path, study: Study) -> Results:
    if not path.exists():
        return Results(title=study.title, rows={})
    try:
        return validated(Results, json.loads(path.read_bytes()))
    except ValueError:
        raise InputError(f"{path} holds no sweep's results: choose another --results") from None


def _record(path: Path, study: Study, new: dict[str, Row]) -> None:
    """Adds rows to the file, and draws it again. A label's seeds are all of one config."""
    RUNS.mkdir(exist_ok=True)
    with FileLock(RUNS / ".results.lock"):
        rows = _read(path, study).rows
        for label, row in new.items():
            if label in rows and rows[label].config == row.config:
                row.seeds = dict(sorted((rows[label].seeds | row.seeds).items()))
            rows[label] = row
        ordered = {label: rows[label] for label in (*study.entries(), *rows) if label in rows}
        if ordered:
            results = Results(title=study.title, rows=ordered)
            write_text(path, results.to_json())
            write_tables(results, path, study.table)
