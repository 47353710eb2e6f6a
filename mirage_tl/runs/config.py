"""Reading a run's config from a preset or a YAML file, with dotted overrides.

A config is a plain dictionary. Beside the values of `Recipe`, each key is a part's description.
"""

import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mirage_tl.envs.gymnasium_env import GymnasiumRobot, GymnasiumTask
from mirage_tl.envs.task import Task
from mirage_tl.errors import InputError, suggestion
from mirage_tl.evaluation.score import Evaluation
from mirage_tl.files import file_digest
from mirage_tl.graph.metric import Metric
from mirage_tl.maze.bridges import Bridger
from mirage_tl.maze.clearance import ClearanceGraphBuilder
from mirage_tl.maze.damage import Damage
from mirage_tl.maze.layouts import LAYOUTS
from mirage_tl.maze.multistep import MultiStepModel
from mirage_tl.maze.robots import MJCFRobot
from mirage_tl.maze.task import MazeTask
from mirage_tl.models.base import Model
from mirage_tl.models.distance import GoalDistance
from mirage_tl.models.encoder import BaseEncoder, Encoder
from mirage_tl.models.forward import ForwardModel
from mirage_tl.models.inverse import InverseModel
from mirage_tl.models.l3p import L3P
from mirage_tl.models.policy import Policy
from mirage_tl.models.ppo import PPO, Explorer
from mirage_tl.parts.base import Stage
from mirage_tl.parts.classes import (
    class_path,
    completed,
    foreign_classes,
    import_class,
    without_init_args,
)
from mirage_tl.parts.values import AUTO, Record, Seed, validated
from mirage_tl.runs import migrations
from mirage_tl.runs.planning import Feedback, Imagination, Planning
from mirage_tl.runs.trajectories import Collect, Dataset
from mirage_tl.transforms.view import View

Config = dict[str, Any]

# For each section: what its class must derive from, and the class that it has by default.
SECTIONS: dict[str, tuple[Any, Any]] = {
    "env": (Task, MazeTask),
    "view": (View, View),
    "explorer": (Explorer, Explorer),
    "collect": (Stage, Collect),
    "dataset": (Dataset, Dataset),
    "damage": (Damage, Damage),
    "encoder": (BaseEncoder, Encoder),
    "distance": (BaseEncoder, GoalDistance),
    "metric": (Metric, None),  # `auto`: the `distance`, or Euclidean, or else between latents
    "graph": (Stage, ClearanceGraphBuilder),
    "forward": (Model, ForwardModel),
    "inverse": (Model, InverseModel),
    "strides": (Model, MultiStepModel),
    "imagination": (Stage, Imagination),
    "bridging": (Bridger, Bridger),
    "planner": (Stage, Planning),
    "policy": (Policy, PPO),
    "l3p": (L3P, L3P),
    "feedback": (Stage, Feedback),
    "evaluation": (Evaluation, Evaluation),
}
STAGES = ["explorer", "trajectories", "encoder", "distance", "graph", "forward", "inverse"]
STAGES += ["strides", "imagination", "l3p", "policy", "feedback"]
CONFIGS = Path(__file__).parent.parent / "configs"
PRESETS = {
    path.stem: path
    for path in (*sorted(CONFIGS.glob("*.yaml")), *sorted(CONFIGS.glob("rows/*.yaml")))
    if path.stem not in (*SECTIONS, "offline-policy")  # those are for `fit`
}
MAX_CONFIG_BYTES = 100_000
_TAKE_CLASSES = {*SECTIONS, "robot", "mode", "backbone", "network", "extensions", "edits"}
_TAKE_CLASSES |= {"logger", "callbacks"}


class Recipe(Record):
    """The settings of a run that belong to no part."""

    seed: Seed = 0
    """Seeds every stage."""
    method: Literal["mirage", "l3p"] = "mirage"
    """Who acts: the `policy`, or L3P's own actor."""
    data: str | None = None
    """A dataset or a run folder to learn from, in place of the `trajectories` stage."""
    stages: list[str] = STAGES
    """Those that the run may use, beside any of a user's own. It makes only those that it needs."""
    python_path: list[str] = []  # noqa: RUF012
    """Folders that a user's classes are imported from. A run records where it found them."""
    trainer: dict[str, Any] = {}  # noqa: RUF012
    """Flags for Lightning's `Trainer`, in every stage."""


def base_class(section: str) -> Any:
    """What a section's class must derive from. A section of a user's own is a stage."""
    return SECTIONS.get(section, (Stage,))[0]


def sections(config: Config) -> Config:
    """The parts' descriptions."""
    return {k: v for k, v in config.items() if k not in Recipe.model_fields and v != AUTO}


def foreign_in(config: Config) -> set[str]:
    """The classes from outside the package that it names."""
    return set(foreign_classes(list(sections(config).values())))


def load_config(
    source: str | Path,
    overrides: Sequence[str] = (),
    changes: Mapping[str, Any] | None = None,
    replace: Collection[str] = (),
) -> Config:
    """Every setting of a preset or a file. It imports the classes that they name.

    Args:
        source: A preset's name, or a YAML file.
        overrides: Such as `graph.nodes=200`.
        changes: Further settings, nested as in the file.
        replace: The sections that take nothing from the file, and are as `changes` has them.
    """
    settings, changed = read_settings(source, PRESETS, "preset"), OmegaConf.create()
    for override in overrides:
        with blaming(override):
            _override(changed, *override.split("=", 1))
    folders = [] if str(source) in PRESETS else [Path(source).resolve().parent]
    with blaming(source):
        changes = escaped(changes or {})
        layers: list[Any] = [OmegaConf.to_container(changed), changes]
        if migrations.is_format_1(settings):
            settings = migrations.upgraded_config(settings)
            if any({"env", "data"} & layer.keys() for layer in layers):
                settings = migrations.with_auto(_config(settings, completed_section))
        add_to_path([*settings.get("python_path", []), *folders])
        values = _merged([settings, *layers]) | {name: changes[name] for name in replace}
        values = resolved(values)
        refuse_namesakes(_config(values, with_class), folders)
        return with_section(_config(values, completed_section))


def _config(values: Config, describe: Callable[[str, Any], Any]) -> Config:
    """The recipe's checked values, and what `describe` makes of each section."""
    own = {key: value for key, value in values.items() if key in Recipe.model_fields}
    config = validated(Recipe, own).model_dump()
    for name in (*SECTIONS, *(key for key in values if key not in (*config, *SECTIONS))):
        config[name] = describe(name, values.get(name, {}))
    if unknown := set(config["stages"]) - {*STAGES, *sections(config)}:
        raise InputError(f"stages lists {unknown.pop()}, which has no section with a class_path")
    return config


def with_section(config: Config, name: str | None = None, section: Any = None) -> Config:
    """The config with any new section, and with the folders that its own classes came from."""
    config = config | ({name: completed_section(name, section)} if name else {})
    folders = config["python_path"]
    for path in sorted(foreign_in(config)):
        file = getattr(sys.modules.get(path.partition(".")[0]), "__file__", None)
        if file and "site-packages" not in file:
            folder = Path(file.removesuffix("__init__.py")).resolve().parent
            folders = list(dict.fromkeys([*folders, str(folder)]))
    return config | {"python_path": folders}


def read_stored(path: Path) -> tuple[Config, Config | None]:
    """A run's config, and any that it was migrated from. Nothing is imported or resolved."""
    values = escaped(read_settings(path, {}, "run"), r"\${", "${")
    old = values if migrations.is_format_1(values) else None
    with blaming(path):
        values = without_init_args(migrations.upgraded_config(old) if old else values)
        config = _config(values, with_class)
        if isinstance(maze := config["env"].get("maze"), str) and maze not in LAYOUTS:
            raise InputError(f"a run holds a maze's name or rows, not {maze!r}")  # such as a path
    return config, old


def _override(settings: DictConfig, key: str, value: str = "") -> None:
    """As in Lightning, a class may be given by its name alone, and `key+=` adds to a list."""
    takes_a_class = key.rstrip("+").rpartition(".")[2] in _TAKE_CLASSES
    if takes_a_class and re.fullmatch(r"(\w+\.)*[A-Z]\w+", value):
        value = f"{{class_path: {value}}}"
    if key.endswith("+"):
        (added,) = OmegaConf.from_dotlist([f"added={value}"]).values()
        OmegaConf.update(
            settings, key[:-1], [*OmegaConf.select(settings, key[:-1], default=[]), added]
        )
    else:
        settings.merge_with_dotlist([f"{key}={value}"])


def add_to_path(folders: Sequence[str | Path]) -> None:
    """Lets classes be imported from these folders and from the working one, after all others."""
    sys.path += [each for each in map(str, (*folders, Path.cwd())) if each not in sys.path]


def refuse_namesakes(config: Config, folders: Sequence[str | Path]) -> None:
    """Python has one module of each name, so another folder's `parts.py` would pass for a run's."""
    homes = [*config["python_path"], *map(str, folders)]
    for name in {path.partition(".")[0] for path in foreign_in(config)}:
        if (own := PathFinder.find_spec(name, homes)) and own.origin:
            used = getattr(find_spec(name), "origin", None) or own.origin
            if used != own.origin and file_digest(Path(used)) != file_digest(Path(own.origin)):
                raise InputError(f"{used} would be imported in place of {own.origin}: rename one")


def _merged(layers: list[Any]) -> Any:
    """Later layers over earlier ones, and all over the preset that the last `recipe` names.

    A class that does not derive from the one that it replaces starts from its own defaults.
    """
    layers = [without_init_args(dict(layer)) for layer in layers]
    recipes = [layer.pop("recipe") for layer in layers if "recipe" in layer]
    if recipes and (not isinstance(recipes[-1], str) or recipes[-1] not in PRESETS):
        raise InputError(f"unknown recipe {recipes[-1]}: {suggestion(str(recipes[-1]), PRESETS)}")
    merged = _merged([read_settings(recipes[-1], PRESETS, "preset")]) if recipes else {}
    for layer in layers:
        for name, section in layer.items():
            if name in Recipe.model_fields:
                continue
            layer[name] = section = _as_mapping(section)
            if isinstance(section, dict) and "class_path" in section and name in merged:
                old = with_class(name, merged[name])
                new = import_class(section["class_path"])
                if old == AUTO or not issubclass(new, import_class(old["class_path"])):
                    del merged[name]
        merged = OmegaConf.to_container(OmegaConf.merge(merged, layer))
    return merged


def _as_mapping(section: Any) -> Any:
    """A class may be given by its path alone."""
    return {"class_path": section} if isinstance(section, str) and "." in section else section


def with_class(name: str, section: Any) -> Any:
    """A part's description, with the classes that it leaves unnamed. It imports nothing."""
    if name == "metric" and section in (AUTO, {}):
        return AUTO
    section = _as_mapping(section)
    if name not in SECTIONS and not (isinstance(section, dict) and "class_path" in section):
        hint = suggestion(str(name), [*SECTIONS, *Recipe.model_fields])
        raise InputError(f"unknown setting {name}: {hint}")
    if not isinstance(section, dict):
        raise InputError(f"{name} is a group of settings, not a value such as {section!r}")
    default = SECTIONS.get(name, (None, None))[1]
    if name == "env" and isinstance(section.get("robot"), dict):
        section = _with_robot_class(section)
    return {"class_path": class_path(default)} | section if default else section


def _with_robot_class(env: Config) -> Config:
    """A robot may be given by an `mjcf` file, or by a `gymnasium` id, which names its task too."""
    robot = env["robot"]
    if not {"class_path", "gymnasium", "mjcf"} & robot.keys():
        raise InputError("env.robot needs an mjcf file, a gymnasium id or a class_path")
    if "gymnasium" not in robot:
        return env | {"robot": {"class_path": class_path(MJCFRobot)} | robot}
    env = {"class_path": class_path(GymnasiumTask)} | env
    if env.pop("maze", None):
        raise InputError(
            "env.maze is for our own robots, and a Gymnasium environment brings its own: pass its "
            "arguments in env.robot.kwargs"
        )
    return env | {"robot": {"class_path": class_path(GymnasiumRobot)} | robot}


def completed_section(name: str, section: Any) -> Any:
    """A part's description with its class and all of its defaults."""
    section = with_class(name, section)
    return AUTO if section == AUTO else completed(section, base_class(name), name)


def read_settings(source: str | Path, named: dict[str, Path], kind: str) -> Config:
    """The mapping in a YAML file, which `source` is the path or one of the names of.

    Its `${...}` references are left as they are.
    """
    path = named.get(str(source), Path(source))
    if not path.is_file():
        hint = "" if path.suffix else f", and no such {kind}: {suggestion(str(source), named)}"
        raise InputError(f"{source}: no such config file{hint}")
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise InputError(f"{source}: a config file has at most {MAX_CONFIG_BYTES} bytes")
    with blaming(source), path.open(encoding="utf-8-sig") as file:
        settings = OmegaConf.load(file)
        if not settings:
            raise InputError("the file holds no settings")
        if not isinstance(settings, DictConfig):
            raise InputError("a config is a mapping of settings, not a list")
    return OmegaConf.to_container(settings)  # type: ignore[return-value]


def resolved(settings: Config) -> Any:
    """With its references followed."""
    return OmegaConf.to_container(OmegaConf.create(settings), resolve=True, throw_on_missing=True)


def escaped(value: Any, old: str = "${", new: str = r"\${") -> Any:
    """Plain values whose text OmegaConf takes as it is. Swap `old` and `new` to undo it."""
    if isinstance(value, Mapping):
        return {key: escaped(each, old, new) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [escaped(each, old, new) for each in value]
    return value.replace(old, new) if isinstance(value, str) else value


@contextmanager
def blaming(where: str | Path) -> Iterator[None]:
    """Turns a fault in reading or checking settings into an `InputError` that says where it is."""
    try:
        yield
    except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(f"{where}: {error}") from None


def to_yaml(config: Config) -> str:
    """Text that `load_config` reads back as the same config."""
    return OmegaConf.to_yaml(escaped(config))
