"""Making what a run lacks: each stage when something first asks for it, and then the score."""

import gc
import json
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from lightning import seed_everything

from mirage_tl.envs.benchmark import BenchmarkTask
from mirage_tl.errors import InputError
from mirage_tl.evaluation.diagnosis import forward_errors
from mirage_tl.evaluation.events import held_out_accuracy
from mirage_tl.evaluation.report import Subject, write_report
from mirage_tl.evaluation.score import headline, summarise
from mirage_tl.evaluation.tables import learning_curve
from mirage_tl.events.discovery import EventDiscovery
from mirage_tl.events.forward import EventForwardModel
from mirage_tl.events.inverse import EventInverseModel
from mirage_tl.files import copy_file, digest, file_digest, write_text
from mirage_tl.graph.unconfirmed import count_routes
from mirage_tl.maze.graph_score import score_graph
from mirage_tl.maze.plots import draw_run
from mirage_tl.maze.reference import true_maze
from mirage_tl.models.base import Model
from mirage_tl.models.forward import ForwardModel
from mirage_tl.parts.base import call
from mirage_tl.parts.classes import foreign_classes
from mirage_tl.parts.values import seed_for
from mirage_tl.runs import ranks
from mirage_tl.runs.artifacts import Artifact
from mirage_tl.runs.config import Config, sections
from mirage_tl.runs.folders import (
    PICTURE,
    REPORT,
    RUNS,
    claim,
    default_folder,
    stored_run,
    take_stages,
)
from mirage_tl.runs.run import METRICS, Run
from mirage_tl.runs.training import Stopwatch, check_trainer_flags, train, with_defaults


class Pipeline(Run):
    """A run that makes and saves a stage's result when that is asked for and is not there."""

    shares = False  # whether it gives stages to other runs in default folders, and takes theirs

    def check(self, until: str | None = None) -> None:
        """Refuses, before anything is written, all that can be seen not to work."""
        if until and not (until in (*self.stages, "planner") and self.offers(until)):
            raise InputError(f"this recipe has no stage {until}")
        for name in self.closure(*([until] if until else [*self.targets, "task", "evaluation"])):
            if self._is_part(name) and not (name == "explorer" and self.stored and self.has(name)):
                self.ask(self.part(name).check)
            is_online = self._is_stage(name) and "task" in self.needs(name)
            if is_online and not self._is_given(name) and not self.get("task").has_env:
                raise InputError(f"env.maze is null, so the {name} has nowhere to act: give --maze")

    def ensure(self, stage: str) -> bool:
        if stage in self._values or stage in self._tensors or stage in self._artifacts:
            return True
        if not ranks.on_first(partial(self.has, stage)):
            run = self.final() if self._follows_actor(stage) else self
            inputs = {} if self._is_given(stage) else run.inputs(stage)
            with self._shared(stage):
                if not ranks.on_first(partial(self.has, stage)):
                    seed_everything(seed_for(self.config["seed"], stage), verbose=False)
                    self._make(stage, inputs)
                    gc.collect()  # a trainer's cycles would hold its copies of the data
        return ranks.on_first(partial(self.has, stage))

    def _follows_actor(self, stage: str) -> bool:
        return self.actor in self.closure(*self.needs(stage)) and self.ensure(self.actor)

    def _make(self, stage: str, inputs: dict[str, Any]) -> None:
        part, stopwatch = self.new_part(stage), Stopwatch()
        if isinstance(part, Model):
            data = call(part.initialise(**inputs).datamodule, inputs)
            flags = self.config["trainer"] | self.given.get("trainer", {})
            key, checkpoint = ranks.on_first(partial(self.key, stage)), self.checkpoint(stage)
            train(part, data, stage, flags, self.logs(stage), checkpoint, key, stopwatch)
            result = part.artifact_tensors()
        elif self._is_given(stage):
            result = ranks.on_first(lambda: self.given_data[0])
        else:
            build = partial(call, part.build, inputs)
            result = build() if part.every_rank else ranks.on_first(build, share=False)
        ranks.on_first(partial(save, self, stage, part, result, stopwatch.seconds))

    @contextmanager
    def _shared(self, stage: str) -> Iterator[None]:
        """Takes the stage from a run that made it from the same sources, or else offers it."""
        if not self.shares or ranks.count() > 1:
            yield
            return
        pointer = RUNS / "shared" / f"{stage}-{digest([self.key(stage), sources(self, stage)])}"
        pointer.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(pointer.with_suffix(".lock")):
            with suppress(InputError, OSError):  # one that is gone or damaged has nothing to offer
                other = Run.open(RUNS / pointer.read_text())
                theirs = other.artifact(stage)
                if (theirs.key, theirs.sources) == (self.key(stage), sources(self, stage)):
                    if other.logs(stage).is_dir():
                        logs = other.logs(stage), self.logs(stage)
                        shutil.copytree(*logs, symlinks=True, dirs_exist_ok=True)
                    copy_file(other.file(stage), self.file(stage))
                    print(f"Reusing {stage} from {other.folder}", file=sys.stderr)
            yield
            write_text(pointer, self.folder.name)


def sources(run: Run, stage: str) -> dict[str, str]:
    """The fingerprints of the artifacts that a stage is made from."""
    earlier = (name for name in run.closure(*run.needs(stage)) if run.is_stored(name))
    return {name: run.artifact(name).fingerprint for name in filter(run.has, earlier)}


def save(run: Run, stage: str, part: Any, result: Any, seconds: float) -> None:
    """Writes a stage's result, if it has one, with the class and the key that it was made under."""
    if result is not None:
        tensors = result.to_dict() if hasattr(result, "to_dict") else result
        if not isinstance(tensors, Mapping) or not all(map(torch.is_tensor, tensors.values())):
            raise InputError(f"{stage} must give a graph, trajectories or a dictionary of tensors")
        artifact = Artifact(stage, dict(tensors), run.description(stage), sources(run, stage))
        artifact.seconds, artifact.env_steps = seconds, getattr(part, "env_steps", 0)
        artifact.key, artifact.contents = run.key(stage), run.contents(stage)
        artifact.resolved, artifact.specs = part.resolved, run.specs.model_dump()
        artifact.save(run.file(stage))
    run.checkpoint(stage).unlink(missing_ok=True)


def run_pipeline(
    config: Config,
    out: Path | None = None,
    name: str = "run",
    until: str | None = None,
    given: Mapping[str, Any] | None = None,
    several: bool = False,
    source: Run | None = None,
) -> Run:
    """Makes what the folder does not have yet, and scores the agent.

    Args:
        config: As `load_config` gives it.
        out: The run folder. By default it is under lightning_logs/, and starts with `name`.
        until: Stop when this stage is done, with no score.
        given: See `Run`.
        several: Whether the trainer's flags may ask for several processes.
        source: Another run, whose stages are copied where the config leaves them as they are.
    """
    strategy = check_trainer_flags(config["trainer"], several)
    run = Pipeline(out or RUNS, config, given)
    is_alone = strategy.launcher is None
    run.device = (
        strategy.root_device if is_alone else ranks.launch(with_defaults(config["trainer"]))
    )
    run.progress = config["trainer"].get("enable_progress_bar") is not False and not ranks.number()
    if config["env"].get("backend") == "mujoco" and run.device.type != "cpu":
        raise InputError("env.backend=mujoco runs on the CPU: set trainer.accelerator=cpu")
    with ExitStack() as held:
        gc.freeze()  # or each collection between stages takes half a second over the libraries
        held.callback(gc.unfreeze)
        held.enter_context(ranks.requeuing())

        def begin() -> tuple[Path, Any]:
            run.stored = (out and stored_run(out)) or source
            run.check(until)
            run.folder, run.shares = out or default_folder(name, run), out is None
            held.enter_context(claim(run, until))
            print(f"Run folder: {run.folder}", file=sys.stderr, flush=True)
            if source and source.folder.resolve() != run.folder.resolve():
                take_stages(source, run)
            return run.folder, run.specs

        run.folder, run.specs = ranks.on_first(begin)
        if not ranks.on_first(run.metrics) or (until and run.is_stored(until)):
            for target in [until] if until else run.targets:
                run.ensure(target) if run.is_stored(target) else run.get(target)
                vars(run).pop("given_data", None)  # it is saved by now
            if not until:
                run.final().get("planner")  # after feedback, it may need a world model
                scored = Run(run.folder, config, given)
                scored.device, scored.progress, scored.specs = run.device, run.progress, run.specs
                ranks.on_first(partial(_score, scored, ranks.on_first(run.key)))
    own = [*foreign_classes(list(sections(config).values())), *run.part("task").imports()]
    return Run.open(run.folder, trust=own)  # a finished folder keeps the config that it came with


def current_metrics(run: Run) -> dict[str, Any]:
    """The stored score, unless the folder's config has been edited since."""
    metrics, config = run.metrics(), file_digest(run.folder / "config.yaml")
    return metrics if metrics.get("config_hash", config) == config else {}


def subject(run: Run, name: str, metrics: dict[str, Any], episodes: Any) -> Subject:
    """What a report shows of a run."""
    final, errors = run.final(), None
    if (
        run.has("forward")
        and run.has("trajectories")
        and isinstance(final.get("forward"), ForwardModel)
    ):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed_for(run.config["seed"], "report"))
            found = forward_errors(*map(final.get, ("forward", "encoder", "trajectories")))
        errors = found[0].cpu(), found[1].cpu()
    has_graph = run.has("l3p") or final.ensure("imagination")
    graph = run.graph().cpu() if has_graph and run.get("planner_source") != "none" else None
    maze, columns = true_maze(run.get("task"))
    curve, scale = learning_curve(run.logs(run.actor)), run.specs.scale
    shown = Subject(name, run.config, metrics, episodes, graph, maze, scale, curve, errors, columns)
    return shown._replace(events=run.get("events")) if _has_events(run) else shown


def _has_events(run: Run) -> bool:
    return "events" in run.stages and isinstance(run.part("events"), EventDiscovery)


def _score(run: Run, key: str) -> None:
    stopwatch, task = Stopwatch(), run.get("task")
    if isinstance(task, BenchmarkTask):  # it is scored on all cores, which cannot share a GPU
        run.device = torch.device("cpu")
    agent = run.agent()
    seed, backend = seed_for(run.config["seed"], "evaluation"), run.get("task_backend")
    evaluation = run.part("evaluation")
    episodes = evaluation.play(agent, task, seed, backend, run.progress) if task.has_env else None
    shown = subject(run, run.folder.resolve().name, metrics := summarise(episodes), episodes)
    if shown.graph and run.has("graph") and hasattr(agent.planner, "locate"):
        metrics |= count_routes(shown.graph)
        if maze := run.get("task_layout"):
            locate = agent.make_transforms()[0].locate
            metrics["graph"] = score_graph(shown.graph, run.get("graph").cpu(), maze, locate)
    if run.has("trajectories") and (whose := run.get("trajectories_provenance")):
        metrics["data"] = whose
    if shown.events and run.has("trajectories"):
        forward, inverse = map(run.get, ("forward", "inverse"))
        if isinstance(forward, EventForwardModel) and isinstance(inverse, EventInverseModel):
            data = run.get("trajectories")
            metrics["held_out"] = held_out_accuracy(data, shown.events, forward, inverse)
    title = headline(metrics)
    draw_run(run.folder / PICTURE, shown.maze, shown.graph, episodes, title, shown.columns)
    artifacts = [run.artifact(stage) for stage in run.stages if run.has(stage)]
    seconds = {each.kind: each.seconds for each in artifacts} | {"evaluation": stopwatch.seconds}
    metrics |= {
        "env_steps": sum(each.env_steps for each in artifacts),
        "seconds": round(sum(seconds.values()), 1),
        "stage_seconds": {stage: round(value, 1) for stage, value in seconds.items()},
        "key": key,
        "config_hash": file_digest(run.folder / "config.yaml"),
    }
    write_report(run.folder / REPORT, [shown])
    write_text(run.folder / METRICS, json.dumps(metrics, indent=2) + "\n")
