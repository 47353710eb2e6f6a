"""The stages of a run, in order."""

import gc
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from lightning import seed_everything
from lightning.pytorch.strategies import Strategy
from torch import Tensor
from torch_geometric.data import Data

from mirage_tl import ranks
from mirage_tl.agent import Agent
from mirage_tl.artifacts import Artifact, copy_file, digest, fingerprint, write_text
from mirage_tl.config import RunConfig
from mirage_tl.data.damage import damaged
from mirage_tl.data.exploration import explore
from mirage_tl.data.given import given_data
from mirage_tl.envs.maze_env import measured
from mirage_tl.errors import InputError
from mirage_tl.evaluation.graph_score import score_graph
from mirage_tl.evaluation.plots import draw_run
from mirage_tl.evaluation.report import Subject, write_report
from mirage_tl.evaluation.score import evaluate, headline, summarise
from mirage_tl.folders import PICTURE, REPORT, claim, is_self_contained, trainer_flags
from mirage_tl.graph.baselines import proximity_library
from mirage_tl.graph.build import graph_from_tensors
from mirage_tl.mapping import imagined_graph, observed_graph
from mirage_tl.models.base import StageModule
from mirage_tl.models.encoder import Encoder
from mirage_tl.models.forward import ForwardModel
from mirage_tl.models.inverse import InverseModel
from mirage_tl.models.l3p import L3P
from mirage_tl.models.offline import OfflinePolicy
from mirage_tl.models.ppo import PPO, Explorer, walker
from mirage_tl.models.strides import StrideModels
from mirage_tl.practice import practise
from mirage_tl.runs import METRICS, STAGES, Run, as_begun, needed_stages
from mirage_tl.settings import flattened
from mirage_tl.training import TRAINER_DEFAULTS, Stopwatch, check_trainer_flags, train_stage


def check_run(config: RunConfig, several: bool = False) -> Strategy:
    """Refuses a config that this machine cannot run, or that needs `several` devices unasked."""
    strategy = check_trainer_flags(config.trainer)
    if strategy.launcher is not None and not several:
        raise InputError("only `run` and `fit` take several devices: set trainer.devices=1")
    if config.env.backend == "mujoco" and strategy.root_device.type != "cpu":
        raise InputError("env.backend=mujoco runs on the CPU: set trainer.accelerator=cpu")
    if config.builds_bridges:
        proximity_library(config.bridging)
    return strategy


def run_pipeline(config: RunConfig, folder: Path, shared: Path | None = None) -> dict[str, Any]:
    """Runs the stages that the folder does not have yet, and returns the score.

    Runs that are given one `shared` folder build a stage that they have in common only once.
    """
    if config.env.maze is None and not config.env.gymnasium_id:
        raise InputError("env.maze is null, so no agent can be trained or scored: give --maze")
    with _prepared(config, folder, several=shared is None) as pipeline:
        pipeline.build(shared)
        return ranks.on_first(pipeline.metrics)


def run_stages(config: RunConfig, folder: Path, last: str) -> Run:
    """As `run_pipeline`, but only up to a stage."""
    with _prepared(config, folder) as pipeline:
        pipeline.build(last=last)
        return pipeline.run


@contextmanager
def _prepared(config: RunConfig, folder: Path, several: bool = False) -> Iterator["_Pipeline"]:
    strategy = check_run(config, several)
    alone = strategy.launcher is None
    device = strategy.root_device if alone else ranks.launch(TRAINER_DEFAULTS | config.trainer)
    with ExitStack() as held:
        gc.freeze()  # or each collection between stages takes half a second over the libraries
        held.callback(gc.unfreeze)
        config = ranks.on_first(partial(_begin, config, folder, held))
        yield _Pipeline(Run(folder, config), device)


def _begin(config: RunConfig, folder: Path, held: ExitStack) -> RunConfig:
    """Checks all that can be checked before anything is written, and then holds the folder.

    Returns the config with what follows from the robot, the data and the folder.
    """
    data = None
    if (env := measured(config.env)) is not config.env:
        config = config.model_copy(update={"env": env}, deep=True)
        config.fit_to(env, config.floor_cells)
    if config.data is not None:
        config, data = given_data(Run(folder, config))
    run = Run(folder, as_begun(config, folder))
    if config.explorer.start_from is not None and not run.has("explorer"):
        walker(config.explorer.start_from, config.explorer, run.sizes)
    held.enter_context(claim(run))
    if data is not None:
        _keep_copy(run, data.to_dict())
    return run.config


def _keep_copy(run: Run, tensors: dict[str, Tensor]) -> None:
    if not run.has("trajectories"):
        run.save("trajectories", tensors)
    elif run.load("trajectories").fingerprint != fingerprint(tensors):
        raise InputError(
            f"{run.config.data} has changed since {run.folder} began: choose another --out"
        )


def _can_share(stage: str, config: RunConfig) -> bool:
    """A policy and its practice are a run's own. A user's path may hold anything."""
    given = stage == "explorer" and config.explorer.start_from is not None
    return stage not in ("l3p", "policy", "feedback") and not given and is_self_contained(config)


def _build_once(run: Run, stage: str, build: Callable[[], None], shared: Path) -> None:
    """A stage is fixed by its seed, settings and sources, so another run's copy is as good."""
    flags = flattened(trainer_flags(run.config), "trainer.")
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
        copy_file(source, target)


class _Pipeline:
    def __init__(self, run: Run, device: torch.device) -> None:
        self.run, self.device = run, device
        self.progress = run.config.trainer.get("enable_progress_bar") is not False
        self.progress &= ranks.number() == 0

    def stages(self) -> dict[str, Callable[[], None]]:
        def train(module: type[StageModule]) -> Callable[[], None]:
            return partial(train_stage, self.run, module)

        def once(job: Callable[..., None], *arguments: Any) -> Callable[[], None]:
            return partial(ranks.on_first, partial(job, *arguments))

        builders: dict[str, Callable[[], None]] = {
            "explorer": train(Explorer),
            "trajectories": once(self.explore),
            "encoder": train(Encoder),
            "graph": once(self.make_graph, "graph", observed_graph),
            "forward": train(ForwardModel),
            "inverse": train(InverseModel),
            "strides": train(StrideModels),
            "imagination": once(self.make_graph, "imagination", imagined_graph),
            "l3p": train(L3P),
            "policy": train(OfflinePolicy if self.run.config.policy.offline else PPO),
            "feedback": self.practise,
        }
        return {stage: builders[stage] for stage in needed_stages(self.run.config)}

    def build(self, shared: Path | None = None, last: str | None = None) -> None:
        run = self.run
        for stage, build in self.stages().items():
            if not ranks.on_first(partial(run.has, stage)):
                seed_everything(run.seed_for(stage), verbose=False)
                if shared is None or not _can_share(stage, run.config):
                    build()
                else:
                    _build_once(run, stage, build, shared)
                gc.collect()  # a trainer's cycles would hold its copies of the data
            if stage == last:
                return

    def explore(self) -> None:
        stopwatch, run, config = Stopwatch(), self.run, self.run.config
        whole = explore(run, self.device, self.progress)
        tensors = damaged(whole, config.damage, config.env, run.seed_for("damage")).to_dict()
        steps = config.collect.num_envs * config.collect.steps
        run.save("trajectories", tensors, stopwatch.seconds, steps)

    def make_graph(self, stage: str, make: Callable[[Run, torch.device], Data]) -> None:
        stopwatch = Stopwatch()
        self.run.save(stage, make(self.run, self.device).to_dict(), stopwatch.seconds)

    def practise(self) -> None:
        stopwatch, run, config = Stopwatch(), self.run, self.run.config.feedback
        if run.watches(run.refreshed().graph()):
            tensors = practise(run, self.device, self.progress).to_dict()
            steps = config.num_envs * config.rounds * config.steps * ranks.count()
            ranks.on_first(partial(run.save, "feedback", tensors, stopwatch.seconds, steps))

    def metrics(self) -> dict[str, Any]:
        if not self.run.metrics():
            self.score()
        return self.run.metrics()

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
        graph = agent.run.graph() if config.has_graph else None
        if config.planner.uses_graph and config.env.maze is not None:
            observed = graph_from_tensors(run.load("graph").tensors)
            locate = agent.make_transforms()[0].locate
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
        subject = Subject(run.folder.resolve().name, agent.run, metrics, episodes)
        write_report(run.folder / REPORT, [subject])
        write_text(run.folder / METRICS, json.dumps(metrics, indent=2) + "\n")
