"""The stages of a run, in order."""

import glob
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from lightning import seed_everything
from tensordict import TensorDict
from torch import Tensor
from torch_geometric.data import Data

from mirage_tl.agent import Agent
from mirage_tl.artifacts import Artifact, digest, fingerprint, replacing, write_text
from mirage_tl.config import EnvConfig, RunConfig
from mirage_tl.data.damage import damaged
from mirage_tl.data.exploration import explore
from mirage_tl.errors import BusyError, InputError
from mirage_tl.evaluation.graph_score import score_graph
from mirage_tl.evaluation.plots import draw_run
from mirage_tl.evaluation.score import evaluate, headline, summarise
from mirage_tl.graph.baselines import proximity_library
from mirage_tl.graph.build import graph_from_tensors
from mirage_tl.mapping import imagined_graph, observed_graph
from mirage_tl.models.base import StageModule
from mirage_tl.models.encoder import Encoder
from mirage_tl.models.forward import ForwardModel
from mirage_tl.models.inverse import InverseModel
from mirage_tl.models.ppo import PPO, Explorer, walker
from mirage_tl.models.strides import StrideModels
from mirage_tl.practice import practise
from mirage_tl.runs import STAGES, Run, as_begun, needed_stages
from mirage_tl.settings import validated
from mirage_tl.training import Stopwatch, check_trainer_flags, train_stage
from mirage_tl.transforms import Planner

RUNS = Path("lightning_logs")
METRICS, PICTURE = "metrics.json", "routes.png"
_LOCK = ".lock"
_COSMETIC = ("trainer.enable_progress_bar", "trainer.log_every_n_steps")


def default_folder(name: str, config: RunConfig) -> Path:
    """A folder of its own for each config, so that the same command finds its own run again."""
    stem = f"{name}-seed{config.seed}-"
    # A release that adds settings changes the hash, so look for the config itself first.
    for folder in sorted(RUNS.glob(f"{glob.escape(stem)}{'[0-9a-f]' * 8}")):
        with suppress(InputError):
            if _identity(Run.open(folder).config) == _identity(as_begun(config, folder)):
                return folder
    return RUNS / f"{stem}{digest(_identity(config))}"


def check_run(config: RunConfig) -> torch.device:
    """Refuses a config that this machine cannot run. Returns the device that it would run on."""
    device = check_trainer_flags(config.trainer)
    if config.env.backend == "mujoco" and device.type != "cpu":
        raise InputError("env.backend=mujoco runs on the CPU: set trainer.accelerator=cpu")
    if config.builds_bridges:
        proximity_library(config.bridging)
    return device


def run_pipeline(config: RunConfig, folder: Path, shared: Path | None = None) -> dict[str, Any]:
    """Runs the stages that the folder does not have yet, and returns the score.

    Runs that are given one `shared` folder build a stage that they have in common only once.
    """
    config = as_begun(config, folder)
    run = Run(folder, config)
    device = check_run(config)
    data = _given_data(run)
    if config.explorer.start_from is not None and not run.has("explorer"):
        walker(config.explorer.start_from, config.explorer)

    with _claim(run):
        pipeline = _Pipeline(run, device, data)
        for stage, build in pipeline.stages().items():
            if not run.has(stage):
                seed_everything(run.seed_for(stage), verbose=False)
                if shared is None or not _can_share(stage, config):
                    build()
                else:
                    _build_once(run, stage, build, shared)
        if not (folder / METRICS).is_file():
            pipeline.score()
        try:
            return json.loads((folder / METRICS).read_bytes())
        except ValueError:
            raise InputError(f"{folder / METRICS} is damaged: delete it to score again") from None


def _can_share(stage: str, config: RunConfig) -> bool:
    """A policy and its practice are a run's own. A user's path may hold anything."""
    path = {"trajectories": config.data, "explorer": config.explorer.start_from}.get(stage)
    return stage not in ("policy", "feedback") and path is None


def _build_once(run: Run, stage: str, build: Callable[[], None], shared: Path) -> None:
    """A stage is fixed by its seed, settings and sources, so another run's copy is as good."""
    flags = {key: value for key, value in _identity(run.config).items() if "trainer." in key}
    inputs = [run.config.seed, run.settings(stage), run.sources(stage), flags]
    kept = shared / f"{stage}-{digest(inputs, 16)}.pt"
    shared.mkdir(parents=True, exist_ok=True)
    with FileLock(kept.with_suffix(".lock")):
        if kept.is_file():
            Artifact.load(kept, stage)  # if it is damaged, the error names this copy
            source, target = kept, run.files[stage]
        else:
            build()
            source, target = run.files[stage], kept
        with source.open("rb") as original, replacing(target) as file:
            shutil.copyfileobj(original, file)


def _given_data(run: Run) -> dict[str, Tensor] | None:
    """The trajectories that the config points to, provided that this run can learn from them."""
    config = run.config
    if config.data is None:
        return None
    if run.has("trajectories") and not Path(config.data).expanduser().exists():
        return None  # a run that has its copy goes on without the original
    data = Run.open_data(config.data).load("trajectories")
    theirs, ours = validated(EnvConfig, data.settings["env"]), config.env
    if theirs.wall_thickness != ours.wall_thickness:
        raise InputError(
            f"{config.data} was recorded among walls {theirs.wall_thickness} m thick, but this "
            f"run's are {ours.wall_thickness} m thick"
        )
    if (theirs.layout, theirs.robot) != (ours.layout, ours.robot):
        raise InputError(
            f"{config.data} was recorded with the {theirs.robot} in the maze {theirs.maze}, but "
            f"this run has the {ours.robot} in {ours.maze}"
        )
    tensors = _damage(run, data.tensors)
    if config.graph.nodes > (states := len(tensors["episode"])):
        raise InputError(f"graph.nodes is more than the {states} states in {config.data}")
    if run.has("trajectories") and run.load("trajectories").fingerprint != fingerprint(tensors):
        raise InputError(
            f"{config.data} has changed since {run.folder} began: choose another --out"
        )
    return tensors


def _damage(run: Run, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    whole, config = TensorDict(tensors).auto_batch_size_(1), run.config
    return damaged(whole, config.damage, config.env, run.seed_for("damage")).to_dict()


@contextmanager
def _claim(run: Run) -> Iterator[None]:
    """Holds the run's folder, provided that it is empty or holds this very run."""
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
            _check_same_run(run)
        else:
            run.describe()
        yield
    finally:
        lock.release()


def _check_same_run(run: Run) -> None:
    theirs, ours = _identity(Run.open(run.folder).config), _identity(run.config)
    done = [stage for stage in STAGES if run.has(stage)]
    for stage in done:  # config.yaml may have been edited since
        settings = run.load(stage).settings
        if not (stage == "trajectories" and run.config.data):
            theirs |= {k: v for k, v in _flatten(settings).items() if v != ours.get(k)}
    changes = [
        f"{key} is {theirs.get(key)} there and {ours.get(key)} here"
        for key in sorted(theirs.keys() | ours.keys())
        if theirs.get(key) != ours.get(key)
    ]
    if changes:
        raise InputError(
            f"{run.folder} holds another run ({'; '.join(changes[:5])}): choose another --out"
        )
    for stage in done:
        if missing := [source for source in run.load(stage).sources if source not in done]:
            raise InputError(
                f"{run.files[missing[0]]} is missing, but {run.files[stage].name} was built from "
                "it: put it back, or delete the later stages too"
            )
    if "policy" not in done and (run.folder / METRICS).is_file():
        raise InputError(
            f"{run.files['policy']} is missing, but {METRICS} holds its score: put it back, or "
            f"delete {METRICS} too"
        )


def _flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= (
            _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat


def _identity(config: RunConfig) -> dict[str, Any]:
    """The settings that make one run differ from another."""
    settings = _flatten(config.model_dump(mode="json"))
    return {key: value for key, value in settings.items() if key not in _COSMETIC}


class _Pipeline:
    def __init__(self, run: Run, device: torch.device, data: dict[str, Tensor] | None) -> None:
        self.run, self.device, self.data = run, device, data
        self.progress = run.config.trainer.get("enable_progress_bar") is not False

    def stages(self) -> dict[str, Callable[[], None]]:
        def train(module: type[StageModule]) -> Callable[[], None]:
            return partial(train_stage, self.run, module)

        builders: dict[str, Callable[[], None]] = {
            "explorer": train(Explorer),
            "trajectories": self.explore if self.run.config.data is None else self.copy_data,
            "encoder": train(Encoder),
            "graph": partial(self.make_graph, "graph", observed_graph),
            "forward": train(ForwardModel),
            "inverse": train(InverseModel),
            "strides": train(StrideModels),
            "imagination": partial(self.make_graph, "imagination", imagined_graph),
            "policy": train(PPO),
            "feedback": self.practise,
        }
        return {stage: builders[stage] for stage in needed_stages(self.run.config)}

    def explore(self) -> None:
        stopwatch, config = Stopwatch(), self.run.config.collect
        tensors = _damage(self.run, explore(self.run, self.device, self.progress).to_dict())
        self.run.save("trajectories", tensors, stopwatch.seconds, config.num_envs * config.steps)

    def copy_data(self) -> None:
        assert self.data is not None
        self.run.save("trajectories", self.data)

    def make_graph(self, stage: str, make: Callable[[Run, torch.device], Data]) -> None:
        stopwatch = Stopwatch()
        self.run.save(stage, make(self.run, self.device).to_dict(), stopwatch.seconds)

    def practise(self) -> None:
        stopwatch, run, config = Stopwatch(), self.run, self.run.config.feedback
        if run.watches(run.refreshed().graph()):
            tensors = practise(run, self.device, self.progress).to_dict()
            steps = config.num_envs * config.rounds * config.steps
            run.save("feedback", tensors, stopwatch.seconds, steps)

    def score(self) -> None:
        stopwatch, run, config = Stopwatch(), self.run, self.run.config
        agent = Agent(run, self.device)
        episodes = evaluate(
            agent,
            config.evaluation.episodes,
            run.seed_for("evaluation"),
            config.env.backend,
            self.progress,
        )
        metrics = summarise(episodes)
        graph = agent.run.graph() if config.planner.uses_graph else None
        if graph is not None:
            observed = graph_from_tensors(run.load("graph").tensors)
            locate = Planner.from_run(agent.run).locate
            metrics["graph"] = score_graph(graph, observed, config.env, locate)
        draw_run(run.folder / PICTURE, config.env, graph, episodes, headline(metrics))
        artifacts = [run.load(stage) for stage in STAGES if run.has(stage)]
        seconds = {each.kind: each.seconds for each in artifacts} | {
            "evaluation": stopwatch.seconds
        }
        metrics |= {
            "env_steps": sum(each.env_steps for each in artifacts),
            "seconds": round(sum(seconds.values()), 1),
            "stage_seconds": {stage: round(value, 1) for stage, value in seconds.items()},
        }
        write_text(run.folder / METRICS, json.dumps(metrics, indent=2) + "\n")
