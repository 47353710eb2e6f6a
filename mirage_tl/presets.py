"""Reading a run's config from a preset or a YAML file, with dotted overrides."""

from collections.abc import Sequence
from pathlib import Path

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mirage_tl.config import RunConfig, validated
from mirage_tl.errors import InputError, suggestion

PRESETS = {name: Path(__file__).parent / f"configs/{name}.yaml" for name in ("umaze", "smoke")}
MAX_CONFIG_BYTES = 100_000


def load_config(source: str | Path, overrides: Sequence[str] = ()) -> RunConfig:
    """The config of a preset's name or a file, changed by overrides such as `graph.nodes=200`."""
    path = PRESETS.get(str(source), Path(source))
    if not path.is_file():
        hint = "" if path.suffix else f", and no such preset: {suggestion(str(source), PRESETS)}"
        raise InputError(f"{source}: no such config file{hint}")
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise InputError(f"{source}: a config file has at most {MAX_CONFIG_BYTES} bytes")
    where = source
    try:
        with path.open(encoding="utf-8-sig") as file:
            settings = OmegaConf.load(file)
        if not settings:
            raise InputError("the file holds no settings")
        if not isinstance(settings, DictConfig):
            raise InputError("a config is a mapping of settings, not a list")
        for where in overrides:
            settings.merge_with_dotlist([where])
        where = source
        values = OmegaConf.to_container(settings, resolve=True, throw_on_missing=True)
        return validated(RunConfig, values)
    except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(f"{where}: {error}") from None


def to_yaml(config: RunConfig) -> str:
    """Text that `load_config` reads back as the same config."""
    return OmegaConf.to_yaml(config.model_dump(mode="json")).replace("${", r"\${")
