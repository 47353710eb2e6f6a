"""A run: its agent, its graph, and the keys that say which of its stages are done."""

from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from torch_geometric.data import Data

from mirage_tl.agent import Agent
from mirage_tl.envs.robots import Robot
from mirage_tl.envs.specs import Specs
from mirage_tl.errors import InputError, suggestion
from mirage_tl.files import digest, refuse_outward_links
from mirage_tl.models.base import Model
from mirage_tl.models.remedies import REPLACES
from mirage_tl.parts.base import call
from mirage_tl.parts.values import AUTO, seed_for
from mirage_tl.runs import migrations
from mirage_tl.runs.artifacts import fingerprint
from mirage_tl.runs.config import STAGES, add_to_path, foreign_in, read_stored, refuse_namesakes
from mirage_tl.runs.inputs import DERIVED, SECTION_OF, Inputs
from mirage_tl.runs.stored import METRICS as METRICS
from mirage_tl.runs.training import flags_that_matter
from mirage_tl.runs.versions import PACKAGE, code_version

SHIPPED = PACKAGE / "agents"


class Run(Inputs):
    """A config and a folder, which together give each part its inputs."""

    @staticmethod
    def open(source: str | Path, trust: bool | Collection[str] = False) -> Run:
        """The run in a folder, or the shipped agent of that name."""
        shipped = {config.parent.name: config.parent for config in SHIPPED.glob("*/config.yaml")}
        folder = Path(source).expanduser()
        if (folder / "config.yaml").is_file():
            refuse_outward_links(folder)
        elif source in shipped:
            folder = shipped[str(source)]
        else:
            fault = "has no config.yaml" if folder.is_dir() else "is not a folder"
            hint = f"As a shipped agent's name, {suggestion(str(source), shipped)}"
            raise InputError(f"{source} {fault}, so it is no run. {hint}")
        config, format_1 = read_stored(folder / "config.yaml")
        if trust is True:
            add_to_path([*config["python_path"], folder])
            refuse_namesakes(config, [folder])
        run = Run(folder, config, trust=trust)
        run.stored, run.format_1 = run, format_1
        return run

    # What it ends with

    def final(self) -> Self:
        """The run as its agent uses it: with what later stages have replaced."""
        run = self.having()
        run._tensors = {}
        for name, tensor in (self.tensors("policy") if self.has("policy") else {}).items():
            name = name.removeprefix(REPLACES) if name.startswith(REPLACES) else f"policy.{name}"
            stage, _, key = name.partition(".")
            run._tensors.setdefault(stage, {})[key] = tensor
        if self.has("feedback"):
            run._tensors["imagination"] = self.tensors("feedback")
        return run

    def agent(self) -> Agent:
        self.require_trust(foreign_in(self.config))
        run = self.final()
        return Agent(run.get(self.actor), run.get("planner"), run.robot)

    def graph(self) -> Data:
        """The graph, as the last stage that has run left it."""
        run, source = self.final(), self.config["planner"].get("source", AUTO)
        if source in ("none", "motion"):
            raise InputError(f"{self.folder} has no graph: its planner.source is {source}")
        if self.has("l3p"):
            return run.get("planner").graph
        is_edited = run.ensure("imagination") or self.has("policy")
        return run._restore("imagination" if is_edited else "graph")

    # The inputs that no section makes by itself

    @cached_property
    def specs(self) -> Specs:
        """Given data is not read again if the folder holds it already."""
        stored = self.stored
        has_data = (
            self.data is not None and stored not in (None, self) and stored.has("trajectories")
        )
        if has_data and stored.stored_key("trajectories") == self.key("trajectories"):
            return stored.specs
        return super().specs

    @property
    def robot(self) -> Robot:
        return self._task.make_robot()

    @property
    def models(self) -> dict[str, Model]:
        """The encoder, and the world models that the planner rests on."""
        used = self.closure("models")
        return {name: self.get(name) for name in used if name in ("encoder", "forward", "inverse")}

    @property
    def start_policy(self) -> Any:
        """Any policy whose weights the explorer starts with."""
        explorer = self.part("explorer")
        if explorer.start_from is None:
            return self.get("explorer") if explorer.warm_start and self.has("explorer") else None
        trust = foreign_in(self.config) if self.trust is True else self.trust
        return Run.open(explorer.start_from, trust).get("policy")

    def planner_for(self, graph: Data | None) -> Any:
        """A new planner, over this graph or else the run's own."""
        return self.having({} if graph is None else {"imagination": graph}).get("planner")

    def remap(self, models: dict[str, Any]) -> dict[str, Any]:
        """The graphs and the planner that other weights would give. Every rank gets the same."""
        run, planned = self.having(models), self.closure("planner")
        run.device = device = models["encoder"].device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(seed_for(self.seed, "graph"))
            for stage in ("graph", "imagination"):
                built = stage in planned and call(run.new_part(stage).build, run.inputs(stage))
                run._values[stage] = built or None
        return {name: run.get(name) for name in ("graph", "imagination", "planner")}

    # Keys

    @property
    def targets(self) -> list[str]:
        """What a whole run makes: its agent, and the stages of a user's own."""
        own = self.stages[len(STAGES) :]
        return list(filter(self.offers, [self.actor, "planner", "feedback", *own]))

    @cached_property
    def _keys(self) -> dict[str, str]:
        return {}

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
        if self._is_given(name):
            read = map(self.key, ("task", "damage", "dataset"))
            return [*read, self.contents(name), self.seed, code_version({})]
        if name.endswith("_settings"):
            return self.key(name.removesuffix("_settings"))
        if name in ("method", "seed") or not (name in DERIVED or self._is_part(name)):
            return repr(self.get(name))  # one setting
        needs = ["task", *self.targets] if name == "evaluation" else self.needs(name)
        if "trajectories" in needs and self.offers("view"):
            needs.append("view")
        if name == "specs" and self.data is not None:
            needs.append("trajectories")
        inputs = {each: self.key(each) for each in needs}
        if name in DERIVED:
            return inputs
        part, settings = self.part(name), self.description(name)
        flags = flags_that_matter(self.config["trainer"]) if isinstance(part, Model) else None
        settings = settings if settings == AUTO else settings | part.resolved
        return [inputs, settings, self.seed, self.contents(name), flags, code_version(settings)]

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
        return [*found, _weights(part)] if SECTION_OF.get(name, name) in self.given else found

    def stored_key(self, stage: str) -> str:
        """The key that the folder's artifact was made under."""
        artifact = self.artifact(stage)
        return artifact.key or migrations.stored_key(artifact, self)


def _weights(part: Any) -> str:
    """A fingerprint of the weights that an instance brings, such as a pretrained backbone's."""
    networks = [each for each in (part, *vars(part).values()) if isinstance(each, nn.Module)]
    weights = nn.ModuleList(networks).state_dict(keep_vars=True).items()
    return fingerprint({k: v.detach().cpu() for k, v in weights if not nn.parameter.is_lazy(v)})
