"""A run: a config and a folder, which together give each part its inputs."""

import json
from collections.abc import Callable, Collection, Mapping
from copy import copy, deepcopy
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch_geometric.data import Data

from mirage_tl.agent import Agent
from mirage_tl.envs.specs import Specs
from mirage_tl.errors import InputError, suggestion
from mirage_tl.files import digest
from mirage_tl.graph.metric import Euclidean, LatentDistance
from mirage_tl.models.base import Model
from mirage_tl.models.remedies import REPLACES
from mirage_tl.parts.base import Stage, call, parameters
from mirage_tl.parts.classes import foreign_classes, make
from mirage_tl.parts.values import AUTO, seed_for, validated
from mirage_tl.runs import migrations
from mirage_tl.runs.artifacts import Artifact, fingerprint
from mirage_tl.runs.config import (
    SECTIONS,
    STAGES,
    Config,
    add_to_path,
    base_class,
    completed_section,
    read_stored,
    sections,
)
from mirage_tl.runs.training import flags_that_matter
from mirage_tl.runs.trajectories import GivenData
from mirage_tl.runs.versions import PACKAGE, code_version

SHIPPED = PACKAGE / "agents"
METRICS = "metrics.json"

_SECTION_OF = {"task": "env", "trajectories": "collect"}
# The inputs that no section makes by itself, and those that each follows from.
_DERIVED = {
    "robot": ("task",),
    "models": ("encoder", "planner"),
    "remap": ("planner",),
    "planner_for": ("planner",),
    "specs": ("task",),
    **dict.fromkeys(("device", "folder", "progress", "seed", "method", "start_policy"), ()),
}


class Run:
    """Reads what its folder holds, and builds what is not stored. It writes nothing.

    Args:
        folder: Where the artifacts are.
        config: As `load_config` gives it.
        given: By section, instances in place of those that the config describes, and any `data`.
        trust: Whether classes from outside the package may be imported, or which may.
    """

    def __init__(
        self,
        folder: Path,
        config: Config,
        given: Mapping[str, Any] | None = None,
        trust: bool | Collection[str] = True,
    ) -> None:
        self.folder, self.config, self.given, self.trust = folder, config, dict(given or {}), trust
        self.device, self.progress = torch.device("cpu"), False
        self.stored: Run | None = None  # the run that the folder holds, which may be this one
        self.format_1: Config | None = None  # its config, if it is that old
        self._artifacts: dict[str, Artifact] = {}
        self._parts: dict[str, Any] = {}
        self._keys: dict[str, str] = {}
        self._values: dict[str, Any] = {}
        self._tensors: dict[str, dict[str, Tensor]] = {}  # in place of some artifacts' own

    @staticmethod
    def open(source: str | Path, trust: bool | Collection[str] = False) -> "Run":
        """The run in a folder, or the shipped agent of that name."""
        shipped = {config.parent.name: config.parent for config in SHIPPED.glob("*/config.yaml")}
        folder = Path(source).expanduser()
        if not (folder / "config.yaml").is_file():
            if source not in shipped:
                fault = "has no config.yaml" if folder.is_dir() else "is not a folder"
                hint = suggestion(str(source), shipped)
                raise InputError(
                    f"{source} {fault}, so it is no run. As a shipped agent's name, {hint}"
                )
            folder = shipped[str(source)]
        config, format_1 = read_stored(folder / "config.yaml")
        if trust is True:
            add_to_path([*config["python_path"], folder])
        run = Run(folder, config, trust=trust)
        run.stored, run.format_1 = run, format_1
        return run

    # What the folder holds

    @property
    def stages(self) -> list[str]:
        """Those that the folder could hold: the built-in ones, and then any of a user's own."""
        return [*STAGES, *(name for name in sections(self.config) if name not in SECTIONS)]

    @property
    def actor(self) -> str:
        """The stage that acts."""
        return "l3p" if self.config["method"] == "l3p" else "policy"

    def file(self, stage: str) -> Path:
        return self.folder / f"{stage}.pt"

    def checkpoint(self, stage: str) -> Path:
        return self.folder / "checkpoints" / f"{stage}.ckpt"

    def logs(self, stage: str) -> Path:
        return self.folder / "logs" / stage

    def has(self, stage: str) -> bool:
        return self.file(stage).is_file()

    def artifact(self, stage: str) -> Artifact:
        """A stage's file, provided that it was built from the ones that lie beside it."""
        if stage not in self._artifacts:
            if not self.has(stage):
                raise InputError(f"{self.folder} has no {stage}.pt: its {stage} stage has not run")
            artifact = self._artifacts[stage] = Artifact.load(self.file(stage), stage)
            for source in filter(self.has, set(artifact.sources) & set(self.stages)):
                if self.artifact(source).fingerprint != artifact.sources[source]:
                    del self._artifacts[stage]
                    raise InputError(
                        f"{self.file(stage)} was built from another {source} than "
                        f"{self.file(source)}: they do not belong together"
                    )
        return self._artifacts[stage]

    def tensors(self, stage: str) -> dict[str, Tensor]:
        if stage in self._tensors:
            return self._tensors[stage]
        artifact = self.artifact(stage)
        return (
            migrations.upgraded_tensors(artifact, self)
            if artifact.format == 1
            else artifact.tensors
        )

    def metrics(self) -> dict[str, Any]:
        """The stored score, which is empty until the run has been scored."""
        path = self.folder / METRICS
        try:
            return json.loads(path.read_bytes()) if path.is_file() else {}
        except ValueError:
            raise InputError(f"{path} is damaged: delete it to score again") from None

    # Parts

    def require_trust(self, descriptions: Any = None, others: Collection[str] = ()) -> None:
        """Refuses if these would import anything untrusted, and names all that the run would."""
        if self.trust is True:
            return
        everything = list(sections(self.config).values())
        needed = {*foreign_classes(descriptions or everything), *others} - set(self.trust or ())
        if needed:
            names = ", ".join(sorted({*needed, *foreign_classes(everything)}))
            raise InputError(
                f"{self.folder} names {names}, from outside mirage_tl. Importing them runs their "
                "code: if you trust the run, add --trust, or trust=True in Python"
            )

    def description(self, name: str) -> Any:
        """A part's class and all of its settings."""
        section = _SECTION_OF.get(name, name)
        self.require_trust([self.config[section]])
        return completed_section(section, self.config[section])

    def new_part(self, name: str) -> Any:
        """An instance that nothing has used, with its `auto` settings resolved."""
        section = _SECTION_OF.get(name, name)
        if name == "trajectories" and self.data is not None:
            return GivenData(source=self.data)
        if section in self.given:
            part = deepcopy(self.given[section])
        elif self.config[section] == AUTO:
            return Euclidean() if self.specs.has_position else LatentDistance()
        else:
            part = make(self.description(name), base_class(section), section)
        return part.resolve(self.ask(part.defaults))

    def part(self, name: str) -> Any:
        """As `new_part`, but one instance, for reading its settings."""
        if name not in self._parts:
            with torch.random.fork_rng(devices=[]):
                self._parts[name] = self.new_part(name)
        return self._parts[name]

    def ask(self, method: Callable[..., Any]) -> Any:
        """Calls a part's method with the specs and settings that it names."""
        return method(**{name: self.get(name) for name in parameters(method)})

    def offers(self, name: str) -> bool:
        """Whether the recipe has this input."""
        if not self._is_part(name) or not isinstance(self.part(name), Stage):
            return True
        is_listed = name in self.config["stages"] or name not in STAGES
        is_listed |= name == "trajectories" and self.data is not None
        return is_listed and self.ask(self.part(name).applies)

    def needs(self, name: str) -> list[str]:
        """The inputs that something is made from."""
        if not self._is_part(name) or not isinstance(part := self.part(name), Stage):
            return list(_DERIVED.get(name, ()))
        needs, unused = part.needs(), self.ask(part.unused)
        for each in (each for each in needs if needs[each] and each not in unused):
            if not self.offers(each):
                hint = ": give --data" if each == "trajectories" else ""
                raise InputError(f"{name} needs {each}, which no stage of this recipe makes{hint}")
        return [each for each in needs if each not in unused and self.offers(each)]

    def closure(self, *names: str, within: tuple[str, ...] = ()) -> list[str]:
        """These inputs and all that they are made from, each after what it needs."""
        found: dict[str, None] = {}
        for name in names:
            if name in within:
                raise InputError(f"the stages need one another: {' needs '.join((*within, name))}")
            found |= dict.fromkeys([*self.closure(*self.needs(name), within=(*within, name)), name])
        return list(found)

    def _is_part(self, name: str) -> bool:
        return name in _SECTION_OF or name in SECTIONS or name in sections(self.config)

    def is_stored(self, name: str) -> bool:
        return self._is_part(name) and getattr(self.part(name), "stored", False)

    # Inputs

    @property
    def data(self) -> Any:
        return self.given.get("data", self.config["data"])

    @cached_property
    def specs(self) -> Specs:
        """As the folder's artifacts record them, or else from the task or the data."""
        stored = self.stored
        if stored and stored is not self and self.data is not None and stored.has("trajectories"):
            is_done = stored.stored_key("trajectories") == self.key("trajectories")
            return stored.specs if is_done else self.given_data[1]
        if stored is self and (stage := next(filter(self.has, reversed(self.stages)), None)):
            recorded = self.artifact(stage).specs
            return validated(Specs, recorded) if recorded else migrations.stored_specs(self)
        return self.new_part("task").specs if self.data is None else self.given_data[1]

    @cached_property
    def given_data(self) -> tuple[TensorDict, Specs]:
        stage = self.part("trajectories")
        return stage.build(
            self.new_part("task"), self.part("damage"), self.config["seed"]
        ), stage.specs

    @cached_property
    def _task(self) -> Any:
        task = self.new_part("task")
        task.specs = self.specs
        return task

    def get(self, name: str) -> Any:
        """An input, by the name that a part asks for it by. `Stage` lists them."""
        if name not in self._values:
            self._values[name] = self._find(name)
        return self._values[name]

    def _find(self, name: str) -> Any:
        if name in _DERIVED:
            return self._derive(name)
        if name == "task":
            self.require_trust([self.config["env"]], self._task.imports())
            return self._task
        if not self._is_part(name):
            owner, _, setting = name.partition("_")
            if not self._is_part(owner):
                known = [*_DERIVED, *_SECTION_OF, *sections(self.config)]
                raise InputError(f"a part asks for the input {name}: {suggestion(name, known)}")
            if setting == "settings":
                return self.part(owner) if self.offers(owner) else None
            return getattr(self._task if owner == "task" else self.part(owner), setting, None)
        if name in STAGES or self.is_stored(name):
            self.ensure(name)
            return self._restore(name)
        part = self.new_part(name)
        return call(part.build, self.inputs(name)) if isinstance(part, Stage) else part

    def _derive(self, name: str) -> Any:
        makers: dict[str, Callable[[], Any]] = {
            "robot": lambda: self._task.make_robot(),
            "remap": lambda: self._remap,
            "planner_for": lambda: self._planner_for,
            "start_policy": self._start_policy,
            "models": lambda: {
                stage: self.get(stage)
                for stage in self.closure("models")
                if stage in ("encoder", "forward", "inverse")
            },
        }
        return (
            makers[name]() if name in makers else self.config.get(name, getattr(self, name, None))
        )

    def inputs(self, name: str, only: Collection[str] | None = None) -> dict[str, Any]:
        """What a stage gets. An optional input that cannot be had is left out."""
        part, inputs = self.part(name), dict[str, Any]()
        is_acting = only or not part.stored  # it needs all that it was trained with
        for each in self.needs(name):
            if each in part.on_demand:
                inputs[each] = partial(self.get, each)
            elif only and each not in only:
                continue
            elif is_acting or part.needs()[each] or not self.is_stored(each) or self.ensure(each):
                inputs[each] = self.get(each)
        if name == "encoder" and self.offers("view"):  # it sees positions only as these features
            inputs["specs"] = self.specs.changed(goal=(self.get("view_size"),))
        return inputs

    def ensure(self, stage: str) -> bool:
        """Whether a stage's result is to be had. A `Pipeline` makes it if need be."""
        return stage in self._tensors or stage in self._values or self.has(stage)

    def _restore(self, stage: str) -> Any:
        tensors, artifact = self.tensors(stage), self.artifact(stage)
        if "edge_index" in tensors:
            return Data(**{name: each.to(self.device, copy=True) for name, each in tensors.items()})
        if "episode" in tensors:
            rows = TensorDict(tensors).auto_batch_size_(1)
            if self.offers("view"):
                rows["view"] = self.get("view").sensor("trajectories")(rows["achieved_goal"])
            return rows
        settings = artifact.settings if artifact.key else migrations.stored_settings(artifact, self)
        self.require_trust([settings])
        with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random stream alone
            module = make(settings, base_class(stage), stage).resolve(artifact.resolved)
            if not isinstance(module, Model):
                return tensors
            own = self.having(parts={stage: module.resolve(self.ask(module.defaults))})
            module.construct(own.inputs(stage, {"specs", *parameters(module.build)}))
        try:
            module.restore(tensors)
        except RuntimeError:
            raise InputError(
                f"{self.file(stage)} does not fit {settings['class_path']} and its settings"
            ) from None
        return module.requires_grad_(False).eval().to(self.device)

    def _start_policy(self) -> Any:
        explorer = self.part("explorer")
        if explorer.start_from is None:
            return self.get("explorer") if explorer.warm_start and self.has("explorer") else None
        known = set(foreign_classes(list(sections(self.config).values())))
        return Run.open(explorer.start_from, trust=known).get("policy")

    def _planner_for(self, graph: Data | None) -> Any:
        return self.having({} if graph is None else {"imagination": graph}).get("planner")

    def _remap(self, models: dict[str, Any]) -> dict[str, Any]:
        """The graphs and the planner that other weights would give. Every rank gets the same."""
        run, planned = self.having(models), self.closure("planner")
        run.device = device = models["encoder"].device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(seed_for(self.config["seed"], "graph"))
            for stage in ("graph", "imagination"):
                built = stage in planned and call(run.new_part(stage).build, run.inputs(stage))
                run._values[stage] = built or None
        return {name: run.get(name) for name in ("graph", "imagination", "planner")}

    def having(self, values: Mapping[str, Any] = {}, parts: Mapping[str, Any] = {}) -> Self:
        """This run with other results or other parts, in memory only."""
        specs, run = self.specs, copy(self)
        run.specs, run._values, run._parts = specs, dict(values), self._parts | dict(parts)
        return run

    def final(self) -> Self:
        """The run as its agent uses it: with what later stages have replaced."""
        run, trained = self.having(), self.tensors("policy") if self.has("policy") else {}
        run._tensors = {}
        for name in (name for name in trained if name.startswith(REPLACES)):
            stage, _, key = name.removeprefix(REPLACES).partition(".")
            run._tensors.setdefault(stage, {})[key] = trained[name]
        run._tensors["policy"] = {k: v for k, v in trained.items() if not k.startswith(REPLACES)}
        if self.has("feedback"):
            run._tensors["imagination"] = self.tensors("feedback")
        run._tensors = {stage: tensors for stage, tensors in run._tensors.items() if tensors}
        return run

    def agent(self) -> Agent:
        self.require_trust()
        run = self.final()
        return Agent(run.get(self.actor), run.get("planner"), run.get("robot"))

    def graph(self) -> Data:
        """The graph, as the last stage that has run left it."""
        run, source = self.final(), self.config["planner"].get("source", AUTO)
        if source in ("none", "motion"):
            raise InputError(f"{self.folder} has no graph: its planner.source is {source}")
        if self.has("l3p"):
            return run.get("planner").graph
        return run._restore(
            "imagination" if run.ensure("imagination") or self.has("policy") else "graph"
        )

    # Keys

    @property
    def targets(self) -> list[str]:
        """What a whole run makes: its agent, and the stages of a user's own."""
        own = self.stages[len(STAGES) :]
        return list(filter(self.offers, [self.actor, "planner", "feedback", *own]))

    def key(self, name: str = "evaluation") -> str:
        """What says whether a stage is done, for resuming, for reuse and for sweeps alike.

        It is a hash of the stage's class, settings and seed, the contents of the files that it
        reads, the code's version, and the keys of its inputs. That of `evaluation` is the run's.
        """
        if name not in self._keys:
            self._keys[name] = digest(self._identity(name))
        return self._keys[name]

    def _identity(self, name: str) -> Any:
        if name == "start_policy":
            return self.contents("explorer")
        if name in ("method", "seed"):
            return self.config[name]
        if name not in _DERIVED and not self._is_part(name):  # a setting of another part
            return (
                self.key(name[: -len("_settings")])
                if name.endswith("_settings")
                else repr(self.get(name))
            )
        if name == "trajectories" and self.data is not None:
            read = [self.key("task"), self.key("damage"), self.contents(name)]
            return [*read, self.config["seed"], code_version({})]
        needs = ["task", *self.targets] if name == "evaluation" else self.needs(name)
        if "trajectories" in needs and self.offers("view"):
            needs.append("view")
        if name == "specs" and self.data is not None:
            needs.append("trajectories")
        identity = [{each: self.key(each) for each in needs}]
        if name in _DERIVED:
            return identity
        part, settings = self.part(name), self.description(name)
        flags = flags_that_matter(self.config["trainer"]) if isinstance(part, Model) else None
        settings = settings if settings == AUTO else settings | part.resolved
        return [
            *identity,
            settings,
            self.config["seed"],
            self.contents(name),
            flags,
            code_version(settings),
        ]

    def contents(self, name: str) -> Any:
        """Hashes of what a part reads. If that is gone, a stage that is done goes on without it."""
        part = self.part(name)
        try:
            found = [part.contents()]
            if name == "explorer" and part.start_from is not None:
                found.append(Run.open(part.start_from).artifact("policy").fingerprint)
        except InputError:
            if self.stored and self.stored.has(name):
                return self.stored.artifact(name).contents
            raise
        if _SECTION_OF.get(name, name) in self.given:  # it may bring weights
            networks = [
                each for each in (part, *vars(part).values()) if isinstance(each, nn.Module)
            ]
            weights = nn.ModuleList(networks).state_dict(keep_vars=True).items()
            found.append(
                fingerprint(
                    {k: v.detach().cpu() for k, v in weights if not nn.parameter.is_lazy(v)}
                )
            )
        return found

    def stored_key(self, stage: str) -> str:
        """The key that the folder's artifact was made under."""
        artifact = self.artifact(stage)
        return artifact.key or migrations.stored_key(artifact, self)
