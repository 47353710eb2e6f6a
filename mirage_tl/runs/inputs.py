"""A run's parts, what each needs, and the inputs that they ask for by name."""

from collections.abc import Callable, Collection, Mapping
from copy import copy, deepcopy
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
from tensordict import TensorDict
from torch import Tensor
from torch_geometric.data import Data

from mirage_tl.envs.specs import Specs
from mirage_tl.errors import InputError, suggestion
from mirage_tl.graph.metric import Euclidean, LatentDistance, LearnedDistance
from mirage_tl.models.base import Model
from mirage_tl.parts.base import Stage, call, parameters
from mirage_tl.parts.classes import foreign_classes, make
from mirage_tl.parts.values import AUTO, validated
from mirage_tl.runs import migrations
from mirage_tl.runs.config import STAGES, Config, Recipe, base_class, completed_section, with_class
from mirage_tl.runs.stored import Folder
from mirage_tl.runs.trajectories import GivenData

SECTION_OF = {"task": "env", "trajectories": "collect"}
# The inputs that are attributes of a `Run`, and those that each follows from.
DERIVED = {
    "robot": ("task",),
    "models": ("encoder", "planner"),
    "remap": ("planner",),
    "planner_for": ("planner",),
    "specs": ("task",),
    **dict.fromkeys(("device", "folder", "progress", "seed", "method", "start_policy"), ()),
}


class Inputs(Folder):
    """Reads what its folder holds, and builds what is not stored. It writes nothing.

    Beside a `Folder`'s arguments, it is `given` any `data`, and by section any instances to use in
    place of those that the config describes.
    """

    def __init__(
        self,
        folder: Path,
        config: Config,
        given: Mapping[str, Any] | None = None,
        trust: bool | Collection[str] = True,
    ) -> None:
        super().__init__(folder, config, trust)
        self.given, self.seed, self.method = dict(given or {}), config["seed"], config["method"]
        self.data = self.given.get("data", config["data"])
        self.device, self.progress = torch.device("cpu"), False
        self.stored: Any = None  # the `Run` that the folder holds, which may be this one
        self.format_1: Config | None = None  # its config, if it is that old
        self._parts: dict[str, Any] = {}
        self._values: dict[str, Any] = {}
        self._tensors: dict[str, dict[str, Tensor]] = {}  # in place of some artifacts' own

    def having(self, values: Mapping[str, Any] = {}, parts: Mapping[str, Any] = {}) -> Self:
        """This run with other results or other parts, in memory only."""
        specs, run = self.specs, copy(self)
        run.specs, run._values, run._parts = specs, dict(values), self._parts | dict(parts)
        return run

    # Parts

    def description(self, name: str) -> Any:
        """A part's class and all of its settings."""
        section = SECTION_OF.get(name, name)
        self.require_trust(foreign_classes(self.config[section]))
        return completed_section(section, self.config[section])

    def _make_part(self, description: Any, section: str) -> Any:
        self.require_trust(foreign_classes(description))
        return make(with_class(section, description), base_class(section), section)

    def new_part(self, name: str) -> Any:
        """An instance that nothing has used, with its `auto` settings resolved."""
        section = SECTION_OF.get(name, name)
        if self._is_given(name):
            return GivenData(source=self.data)
        if section in self.given:
            part = deepcopy(self.given[section])
        elif name == "metric" and self.config[name] == AUTO:
            return Euclidean() if self.specs.has_position else LatentDistance()
        else:
            part = self._make_part(self.config[section], section)
        if name == "task":
            part.use_copies((self.stored or self).folder, always=self.stored is self)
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

    def _is_part(self, name: str) -> bool:
        return name in SECTION_OF or (name in self.config and name not in Recipe.model_fields)

    def _is_given(self, name: str) -> bool:
        return name == "trajectories" and self.data is not None

    def _is_stage(self, name: str) -> bool:
        return self._is_part(name) and isinstance(self.part(name), Stage)

    def is_stored(self, name: str) -> bool:
        return self._is_stage(name) and self.part(name).stored

    # What each needs

    def offers(self, name: str) -> bool:
        """Whether the recipe has this input."""
        if name in STAGES and name not in self.config["stages"] and not self._is_given(name):
            return False
        return not self._is_stage(name) or self.ask(self.part(name).applies)

    def needs(self, name: str) -> list[str]:
        """The inputs that something is made from."""
        if name == "metric" and self._metric_is_learned():
            return ["distance"]
        if not self._is_stage(name):
            return list(DERIVED.get(name, ()))
        needs, unused = [], self.ask(self.part(name).unused)
        for each, is_required in self.part(name).needs().items():
            if each not in unused and self.offers(each):
                needs.append(each)
            elif each not in unused and is_required:
                hint = ": give --data" if each == "trajectories" else ""
                raise InputError(f"{name} needs {each}, which no stage of this recipe makes{hint}")
        return needs

    def _metric_is_learned(self) -> bool:
        return self.config["metric"] == AUTO and self.offers("distance")

    def closure(self, *names: str) -> list[str]:
        """These inputs and all that they are made from, each after what it needs."""
        found: list[str] = []

        def visit(name: str, *within: str) -> None:
            if name in within:
                raise InputError(f"the stages need one another: {' needs '.join((*within, name))}")
            if name not in found:
                for each in self.needs(name):
                    visit(each, *within, name)
                found.append(name)

        for name in names:
            visit(name)
        return found

    # The task and the data

    @cached_property
    def specs(self) -> Specs:
        """As the folder's artifacts record them, or else from the task or the data."""
        if self.stored is self and (stage := next(filter(self.has, reversed(self.stages)), None)):
            recorded = self.artifact(stage).specs
            return validated(Specs, recorded) if recorded else migrations.stored_specs(self)
        return (
            self._runnable(self.new_part("task")).specs if self.data is None else self.given_data[1]
        )

    @cached_property
    def given_data(self) -> tuple[TensorDict, Specs]:
        """The trajectories that `data` names, and their specs."""
        stage, task = self.part("trajectories"), self._runnable(self.new_part("task"))
        return stage.build(task, self.part("damage"), self.seed, self.part("dataset")), stage.specs

    def _runnable(self, task: Any) -> Any:
        """A task's settings can be read with less trust than its environments need."""
        self.require_trust(task.imports())
        return task

    @cached_property
    def _task(self) -> Any:
        task = self.new_part("task")
        task.specs = self.specs
        return task

    # Inputs

    def get(self, name: str) -> Any:
        """An input, by the name that a part asks for it by. `Stage` lists them."""
        if name not in self._values:
            self._values[name] = self._find(name)
        return self._values[name]

    def _find(self, name: str) -> Any:
        if name in DERIVED:
            return getattr(self, name)
        if name == "task":
            return self._runnable(self._task)
        if name == "metric" and self._metric_is_learned():
            return LearnedDistance(self.get("distance"))
        if not self._is_part(name):
            return self._setting(name)
        if name in STAGES or self.is_stored(name):
            self.ensure(name)
            return self._restore(name)
        part = self.new_part(name)
        return call(part.build, self.inputs(name)) if isinstance(part, Stage) else part

    def _setting(self, name: str) -> Any:
        """Such as `encoder_latent_size`, or None if the encoder has no such setting.

        `encoder_settings` is the untrained part itself, or None if the recipe lacks it.
        """
        owner, _, setting = name.partition("_")
        if not self._is_part(owner):
            known = [*DERIVED, *SECTION_OF, *filter(self._is_part, self.config)]
            raise InputError(f"a part asks for the input {name}: {suggestion(name, known)}")
        if setting == "settings":
            return self.part(owner) if self.offers(owner) else None
        return getattr(self._task if owner == "task" else self.part(owner), setting, None)

    def inputs(self, name: str, only: Collection[str] | None = None) -> dict[str, Any]:
        """What a stage gets. In training, an optional input that cannot be had is left out."""
        part, inputs = self.part(name), dict[str, Any]()
        is_training = part.stored and only is None
        for each in self.needs(name):
            is_optional = is_training and not part.needs()[each] and self.is_stored(each)
            if each in part.on_demand:
                inputs[each] = partial(self.get, each)
            elif (only is None or each in only) and (not is_optional or self.ensure(each)):
                inputs[each] = self.get(each)
        if name == "encoder" and self.offers("view"):  # it sees positions only as these features
            inputs["specs"] = self.specs.changed(goal=(self.get("view_size"),))
        return inputs

    def ensure(self, stage: str) -> bool:
        """Whether a stage's result is to be had. A `Pipeline` makes it if need be."""
        return stage in self._tensors or stage in self._values or self.has(stage)

    def tensors(self, stage: str) -> dict[str, Tensor]:
        """A stage's stored result, under this release's names."""
        if stage in self._tensors:
            return self._tensors[stage]
        return migrations.upgraded_tensors(self.artifact(stage), self)

    def _restore(self, stage: str) -> Any:
        """A graph, trajectories, a frozen module of the class that was trained, or tensors."""
        tensors, artifact = self.tensors(stage), self.artifact(stage)
        if "edge_index" in tensors:
            return Data(**{name: each.to(self.device, copy=True) for name, each in tensors.items()})
        if "episode" in tensors:
            rows = TensorDict(tensors).auto_batch_size_(1)
            if self.offers("view"):
                rows["view"] = self.get("view").sensor("trajectories")(rows["achieved_goal"])
            return rows
        settings = artifact.settings if artifact.key else migrations.stored_settings(artifact, self)
        with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random stream alone
            module = self._make_part(settings, stage).resolve(artifact.resolved)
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
