"""Between a part and its description: `{class_path: ..., setting: value, ...}`.

jsonargparse builds the parts, as it does under Lightning's command line. Its form, with the
settings under `init_args`, is read too.
"""

import inspect
import json
import re
from argparse import ArgumentError
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from jsonargparse import ArgumentParser
from torch import nn

from mirage_tl.errors import InputError, suggestion
from mirage_tl.parts.base import Part, class_settings, plain_settings
from mirage_tl.parts.values import AUTO, validated

Description = dict[str, Any]


class Layers(nn.Sequential):
    """An `nn.Sequential` that a config can describe."""

    def __init__(self, layers: list[nn.Module]) -> None:
        super().__init__(*layers)


def class_path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def import_class(path: Any, base: type = Part) -> Any:
    """The subclass of `base` that a `class_path` names."""
    try:
        found = resolve_name(":".join(str(path).rsplit(".", 1)))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"{path} cannot be imported: {error}") from None
    if not (inspect.isclass(found) and issubclass(found, base)):
        raise InputError(f"{path} is not a subclass of {class_path(base)}")
    return found


def without_init_args(value: Any) -> Any:
    """The value, with the settings of each class in it beside their `class_path`."""
    if isinstance(value, list):
        return list(map(without_init_args, value))
    if not isinstance(value, dict):
        return value
    values = {key: without_init_args(each) for key, each in value.items()}
    settings = values.pop("init_args", None) or {}
    return values | settings


def with_init_args(value: Any) -> Any:
    """The value, with the settings of each class in it under `init_args`."""
    if isinstance(value, list):
        return list(map(with_init_args, value))
    if not isinstance(value, dict):
        return value
    values = {key: with_init_args(each) for key, each in value.items()}
    if "class_path" not in values or values.keys() & {"init_args", "dict_kwargs"}:
        return values
    return {"class_path": values.pop("class_path"), "init_args": values}


@cache
def _parser(cls: type) -> tuple[ArgumentParser, list[str]]:
    """A parser of the class's settings, and their names."""
    parser = ArgumentParser(exit_on_error=False)
    return parser, parser.add_class_arguments(cls, fail_untyped=False, sub_configs=False)


def _is_word(value: Any) -> bool:
    """Such as `ogbench-ant`, which cannot name a class."""
    return isinstance(value, str) and bool(re.fullmatch(r"[a-z][a-z\d_-]*", value))


def _parse(cls: Any, description: Description, name: str) -> Any:
    parser, known = _parser(cls)
    settings = {key: each for key, each in description.items() if key != "class_path"}
    if unknown := [key for key in settings if key not in known]:
        hint = suggestion(str(unknown[0]), known) if known else f"{cls.__name__} has none"
        raise InputError(f"unknown setting {name}.{unknown[0]}: {hint}")
    if Part in cls.__mro__:  # first, since its errors are the plainer
        for key, words in class_settings(cls).items():
            if words and _is_word(word := settings.get(key)) and word not in words:
                raise InputError(f"{name}: unknown {key} {word}: {suggestion(str(word), words)}")
        record = validated(plain_settings(cls), settings, f"{name}.")
        settings |= record.model_dump(mode="json", exclude_unset=True, warnings=False)
    try:
        if any(foreign_classes(description)):  # these may be defined anew, as in a notebook
            return parser.parse_object(with_init_args(settings))
        return _parse_once(cls, json.dumps(settings, default=str)).clone()
    except ArgumentError as error:
        raise InputError(f"{name}: {error}") from None


@lru_cache(maxsize=256)
def _parse_once(cls: Any, settings: str) -> Any:
    """Parsing is slow, and a run asks for each part many times."""
    return _parser(cls)[0].parse_object(with_init_args(json.loads(settings)))


def completed(description: Description, base: type, name: str) -> Description:
    """The description with every default filled in. Errors call the part `name`."""
    cls = import_class(description.get("class_path"), base)
    text = _parser(cls)[0].dump(_parse(cls, description, name), format="json", skip_none=False)
    return {"class_path": description["class_path"], **without_init_args(json.loads(text))}


def make(description: Description, base: type, name: str) -> Any:
    """The subclass of `base` that is described, with the parts and networks in its settings."""
    cls = import_class(description.get("class_path"), base)
    settings = _parser(cls)[0].instantiate_classes(_parse(cls, description, name))
    try:
        return cls(**{key: settings[key] for key in _parser(cls)[1] if key in settings})
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def describe(value: Any) -> Any:
    """The description of an instance, from which `make` builds another like it.

    Any class but a `Part` must keep its constructor's arguments as attributes of the same names.
    """
    if isinstance(value, list | tuple):
        return list(map(describe, value))
    if isinstance(value, dict):
        return {key: describe(each) for key, each in value.items()}
    if value is None or isinstance(value, str | int | float | Path):
        return str(value) if isinstance(value, Path) else value
    cls: Any = type(value)
    if cls in (nn.Sequential, Layers) and all(name.isdigit() for name in value._modules):
        return {"class_path": class_path(Layers), "layers": describe(list(value))}
    if "<locals>" in cls.__qualname__:
        raise InputError(f"a run imports {cls.__name__} again: define it outside any function")
    settings = {name: each for name, each in vars(value).items() if name in _parser(cls)[1]}
    if "bias" in _parser(cls)[1] and "bias" in getattr(value, "_parameters", ()):
        settings.setdefault("bias", value.bias is not None)  # torch keeps the weights by that name
    if isinstance(value, Part):
        settings = value.arguments | settings | dict.fromkeys(value.resolved, AUTO)
    description = {"class_path": class_path(cls), **describe(settings)}
    is_network = isinstance(value, nn.Module) and not isinstance(value, Part)
    if is_network and repr(make(description, nn.Module, cls.__name__)) != repr(value):
        raise InputError(
            f"a run could not build this {cls.__name__} again: make it a class that keeps "
            "its constructor's arguments as attributes of the same names"
        )
    return description


def foreign_classes(value: Any) -> Iterator[str]:
    """The classes outside this package that building a description would import. It imports none.

    In a setting that takes a class, the parser would also import a bare string.
    """
    if isinstance(value, list):
        for each in value:
            yield from foreign_classes(each)
    elif isinstance(value, dict):
        value = without_init_args(value)
        path = str(value.get("class_path"))
        if not re.fullmatch(r"mirage_tl(\.[a-z]\w*)+\.[A-Z]\w*", path):
            yield path
            nested = (each for each in value.values() if isinstance(each, dict))
            yield from foreign_classes([each for each in nested if "class_path" in each])
            return
        cls = import_class(path, object)
        keys = class_settings(cls) if issubclass(cls, Part) else value.keys() - {"class_path"}
        yield from foreign_classes([value.get(key) for key in keys])
    elif value is not None and not _is_word(value):
        yield str(value)
