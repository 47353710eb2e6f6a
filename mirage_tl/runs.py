"""A run folder: its config, and the artifacts of its stages, checked against one another."""

import copy
import json
import platform
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch_geometric.data import Data

from mirage_tl.artifacts import FORMAT_VERSION, Artifact, write_text
from mirage_tl.config import FeedbackConfig, RunConfig, StridesConfig
from mirage_tl.envs.robots import robot_of
from mirage_tl.errors import InputError, suggestion
from mirage_tl.graph.build import graph_from_tensors
from mirage_tl.models.view import View
from mirage_tl.presets import PRESETS, load_config, read_settings, to_yaml
from mirage_tl.settings import validated

SHIPPED = Path(__file__).parent / "agents"
METRICS = "metrics.json"
REFRESHED = "representation.own_"  # in a policy's tensors, starts the end-to-end copy of a stage
LANDMARK_GRAPH = "graph."  # in L3P's tensors, starts those of its graph

# The stages in order. For each: the settings that shape it, and the stages that it reads.
STAGES: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "explorer": (("env", "explorer"), ()),
    "trajectories": (("env", "collect", "damage"), ("explorer",)),
    "encoder": (("view", "encoder"), ("trajectories",)),
    "graph": (("graph",), ("trajectories", "encoder")),
    "forward": (("forward",), ("trajectories", "encoder")),
    "inverse": (("inverse",), ("trajectories", "encoder", "graph")),
    "strides": (("strides",), ("trajectories", "graph")),
    "imagination": (
        ("imagination", "bridging", "planner.source"),
        ("encoder", "graph", "forward", "inverse", "strides"),
    ),
    "l3p": (("method", "env", "l3p", "planner"), ("explorer",)),
    "policy": (
        ("env", "graph", "planner", "policy", "feedback.when", "feedback.patience"),
        ("explorer", "encoder", "forward", "inverse", "imagination", "l3p"),
    ),
    "feedback": (("feedback",), ("encoder", "strides", "imagination", "policy")),
}
_LIBRARIES = ("mirage-tl", "torch", "lightning", "torchrl", "mujoco", "mujoco-warp", "gymnasium")


def needed_stages(config: RunConfig) -> list[str]:
    """The stages whose artifacts a config's agent is built from, in order."""
    if config.method == "l3p":
        return ["l3p"]
    planner, policy = config.planner, config.policy
    encoder = planner.source not in ("none", "landmarks") or policy.sees_latents or policy.offline
    teaches = policy.imitation > 0 or policy.starts_from(config.explorer)
    given = config.explorer.start_from is not None
    needed = {
        "explorer": (encoder or teaches or config.trains_l3p)
        if config.data is None
        else (given and teaches),
        **dict.fromkeys(("trajectories", "encoder"), encoder),
        **dict.fromkeys(("graph", "imagination"), planner.uses_graph),
        **{model: config.uses(model) for model in ("forward", "inverse")},
        "strides": config.builds_bridges,
        "l3p": config.trains_l3p,
        "policy": True,
        "feedback": planner.uses_graph and config.feedback.rounds > 0,
    }
    return [stage for stage in STAGES if needed[stage]]


def as_begun(config: RunConfig, folder: Path) -> RunConfig:
    """The config for this folder. A run from before `bridging` existed keeps its own defaults."""
    stored = folder / "config.yaml"
    if not stored.is_file() or "bridging" in read_settings(stored, {}, "run"):
        return config
    earlier = {
        "strides": StridesConfig(),  # a preset may size these stages, which such a run lacks
        "feedback": FeedbackConfig(when=config.feedback.when),
    }
    config = config.model_copy(update=earlier, deep=True)
    config.bridging.derive(method="paper")
    config.fit_to(config.env, cells=0)  # its budgets did not follow the maze
    return config


def versions() -> str:
    """The text of a run's `versions.json`."""
    found = {name: version(name) for name in _LIBRARIES}
    found |= {"python": platform.python_version(), "format": str(FORMAT_VERSION)}
    return json.dumps(found, indent=2) + "\n"


def _within(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


class Run:
    def __init__(self, folder: Path, config: RunConfig) -> None:
        self.folder = folder
        self.config = config
        self.robot = robot_of(config.env)
        self.files = {stage: folder / f"{stage}.pt" for stage in STAGES}
        self._loaded: dict[str, Artifact] = {}

    @classmethod
    def open(cls, source: "str | Path | Run") -> "Run":
        """The run in a folder, or the shipped agent of that name."""
        if isinstance(source, Run):
            return source
        shipped = {config.parent.name: config.parent for config in SHIPPED.glob("*/config.yaml")}
        folder = Path(source).expanduser()
        if not (folder / "config.yaml").is_file():
            if source not in shipped:
                fault = "has no config.yaml" if folder.is_dir() else "is not a folder"
                raise InputError(
                    f"{source} {fault}, so it is no run. As a shipped agent's name, "
                    + suggestion(str(source), shipped)
                )
            folder = shipped[str(source)]
        config = load_config(folder / "config.yaml")
        return cls(folder, as_begun(config, folder))

    @classmethod
    def open_data(cls, source: str | Path) -> "Run":
        """As `open`, or a preset or a lone trajectories file, as a run that has nothing else."""
        path = Path(source).expanduser()
        if source in PRESETS and not (path.exists() or (SHIPPED / path).exists()):
            return cls(path, load_config(source))
        if path.is_dir() or not (path.is_file() or path.suffix):
            return cls.open(source)
        settings = Artifact.load(path, "trajectories").settings
        run = cls(path, validated(RunConfig, {**settings, "data": str(path)}))
        run.files["trajectories"] = path
        return run

    def describe(self) -> None:
        """Writes the resolved config, and the versions that run it."""
        write_text(self.folder / "config.yaml", to_yaml(self.config))
        write_text(self.folder / "versions.json", versions())

    def checkpoint(self, stage: str) -> Path:
        return self.folder / "checkpoints" / f"{stage}.ckpt"

    def logs(self, stage: str) -> Path:
        return self.folder / "logs" / stage

    @property
    def sizes(self) -> dict[str, int]:
        """The widths that the networks are built for: each key's, and the encoder's `goal`."""
        robot, latent = self.robot, self.config.encoder.latent_size
        return {
            "observation": robot.observation_size,
            "contact_forces": robot.contact_size,
            "action": robot.action_size,
            "goal": self.config.view.size or robot.goal_size,
            "bearing": robot.goal_size + 1,
            **dict.fromkeys(("achieved_goal", "subgoal", "desired_goal"), robot.goal_size),
            **dict.fromkeys(("body_state", "true_body_state"), robot.feature_size + 1),
            **dict.fromkeys(("latent", "subgoal_latent", "goal_latent"), latent),
        }

    def view(self, purpose: str) -> View | None:
        """What positions pass through on their way to the encoder, if anything."""
        config = self.config.view
        seed = self.seed_for(f"view of the {purpose}")
        return View(config, self.robot.goal_size, seed) if config.size else None

    def seed_for(self, purpose: str, *more: int) -> int:
        """A seed that is independent of those for other purposes."""
        entropy = [self.config.seed, *more, *purpose.encode()]
        return int(np.random.SeedSequence(entropy).generate_state(1)[0])

    def has(self, stage: str) -> bool:
        return self.files[stage].is_file()

    def load(self, stage: str) -> Artifact:
        """A stage's artifact, provided that it was built from the ones that lie beside it."""
        if stage not in self._loaded:
            if not self.has(stage):
                raise InputError(f"{self.folder} has no {stage}.pt: its {stage} stage has not run")
            artifact = Artifact.load(self.files[stage], stage)
            for source, fingerprint in artifact.sources.items():
                if self.has(source) and self.load(source).fingerprint != fingerprint:
                    raise InputError(
                        f"{self.files[stage]} was built from another {source} than "
                        f"{self.files[source]}: they do not belong together"
                    )
            self._loaded[stage] = artifact
        return self._loaded[stage]

    def metrics(self) -> dict[str, Any]:
        """The stored score, which is empty until the run has been scored."""
        path = self.folder / METRICS
        try:
            return json.loads(path.read_bytes()) if path.is_file() else {}
        except ValueError:
            raise InputError(f"{path} is damaged: delete it to score again") from None

    def with_tensors(self, stage: str, tensors: dict[str, Tensor]) -> "Run":
        """This run with other tensors for a stage, in memory only."""
        for name in filter(self.has, STAGES):  # checked against the originals, while they stand
            self.load(name)
        run = copy.copy(self)
        run._loaded = self._loaded | {stage: replace(self.load(stage), tensors=tensors)}
        return run

    def refreshed(self) -> "Run":
        """The run as its agent uses it: with the policy's own copies of any earlier stages."""
        run, trained = self, self.config.policy.end_to_end and self.has("policy")
        tensors = self.load("policy").tensors if trained else {}
        for stage in STAGES:
            own = _within(tensors, f"{REFRESHED}{stage}.")
            run = run.with_tensors(stage, own) if own else run
        return run

    def graph(self) -> Data:
        """The latent graph, as the last stage that has run left it."""
        if (planner := self.config.planner).source == "landmarks":
            return graph_from_tensors(_within(self.load("l3p").tensors, LANDMARK_GRAPH))
        if not planner.uses_graph:
            raise InputError(f"{self.folder} has no graph: its planner.source is {planner.source}")
        stage = "imagination" if self.has("imagination") or self.has("policy") else "graph"
        return graph_from_tensors(self.load("feedback" if self.has("feedback") else stage).tensors)

    def watches(self, graph: Data) -> bool:
        """Whether execution feedback applies to this graph."""
        when = self.config.feedback.when
        return when == "always" or (when == "bridged" and "bridge" in graph)

    def save(
        self, stage: str, tensors: dict[str, Tensor], seconds: float = 0.0, env_steps: int = 0
    ) -> None:
        settings, sources = self.settings(stage), self.sources(stage)
        artifact = Artifact(stage, tensors, settings, sources, seconds, env_steps)
        artifact.save(self.files[stage])
        self._loaded[stage] = artifact

    def sources(self, stage: str) -> dict[str, str]:
        """The fingerprints of the artifacts that a stage reads."""
        return {name: self.load(name).fingerprint for name in STAGES[stage][1] if self.has(name)}

    def settings(self, stage: str) -> dict[str, Any]:
        include: Any = {}
        for section, _, key in (name.partition(".") for name in STAGES[stage][0]):
            include[section] = {key, *include.get(section, ())} if key else True
        return self.config.model_dump(mode="json", include=include)


def load_graph(source: str | Path) -> Data:
    """The latent graph of a run folder or a shipped agent."""
    return Run.open(source).refreshed().graph()
