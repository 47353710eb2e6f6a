"""Reading a run's config from a preset or a YAML file, with dotted overrides."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mirage_tl.config import RunConfig
from mirage_tl.errors import InputError, suggestion
from mirage_tl.settings import validated

CONFIGS = Path(__file__).parent / "configs"
_FOR_FIT = (
    "explorer",
    "encoder",
    "forward",
    "inverse",
    "strides",
    "policy",
    "offline-policy",
    "l3p",
)
PRESETS = {
    path.stem: path
    for path in (*sorted(CONFIGS.glob("*.yaml")), *sorted(CONFIGS.glob("rows/*.yaml")))
    if path.stem not in _FOR_FIT
}
MAX_CONFIG_BYTES = 100_000


def load_config(source: str | Path, overrides: Sequence[str] = ()) -> RunConfig:
    """The config of a preset's name or a file, changed by overrides such as `graph.nodes=200`."""
    settings = read_settings(source, PRESETS, "preset")
    for override in overrides:
        with blaming(override):
            settings.merge_with_dotlist([override])
    with blaming(source):
        return validated(RunConfig, resolved(_over_its_recipe(settings)))


def _over_its_recipe(settings: DictConfig) -> Any:
    """The settings, with whatever they leave out taken from the preset that `recipe` names."""
    if "recipe" not in settings:
        return settings
    recipe = settings.pop("recipe")
    if not isinstance(recipe, str) or recipe not in PRESETS:
        raise InputError(f"unknown recipe {recipe}: {suggestion(str(recipe), PRESETS)}")
    return OmegaConf.merge(_over_its_recipe(read_settings(recipe, PRESETS, "preset")), settings)


def read_settings(source: str | Path, named: dict[str, Path], kind: str) -> DictConfig:
    """The mapping in a YAML file, which `source` is the path or one of the names of."""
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
    return settings


def resolved(settings: DictConfig) -> Any:
    return OmegaConf.to_container(settings, resolve=True, throw_on_missing=True)


@contextmanager
def blaming(where: str | Path) -> Iterator[None]:
    """Turns a fault in reading or checking settings into an `InputError` that says where it is."""
    try:
        yield
    except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(f"{where}: {error}") from None


def to_yaml(config: RunConfig) -> str:
    """Text that `load_config` reads back as the same config."""
    return OmegaConf.to_yaml(config.model_dump(mode="json")).replace("${", r"\${")
