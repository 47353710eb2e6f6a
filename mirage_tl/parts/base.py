"""A part is made from its settings alone. Its methods then ask for their inputs by name."""

import inspect
from annotationlib import Format, get_annotations
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, Self, cast, dataclass_transform, get_args, get_type_hints

from pydantic import BaseModel, create_model
from torch import nn

from mirage_tl.errors import InputError
from mirage_tl.files import file_digest
from mirage_tl.parts.values import AUTO, Record, validated


@dataclass_transform(kw_only_default=True, eq_default=False)
class Part:
    """Something that a config can name by `class_path`.

    Its settings are its constructor's arguments. A subclass declares them as a dataclass does, by
    class attributes with a type and a default, and they are checked against those types. An
    ordinary `__init__` that passes `**settings` on works too.
    """

    arguments: dict[str, Any]
    """What the constructor was given."""
    resolved: dict[str, Any]
    """What each `auto` setting became."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        own, inherited = vars(cls), getattr(cls, "__dataclass_fields__", {})
        # `steps = 5` changes an inherited default. A type with no value, as of a buffer, is none.
        types = {name: field.type for name, field in inherited.items()}
        types |= get_annotations(cls, format=Format.FORWARDREF)
        cls.__annotations__ = {name: hint for name, hint in types.items() if name in own}
        cls._has_own_init = "__init__" in own or getattr(cls, "_has_own_init", False)  # type: ignore[attr-defined]
        dataclass(cls, kw_only=True, eq=False, repr=False, init=not cls._has_own_init)  # type: ignore[attr-defined, call-overload]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        super(Part, self).__init__()  # that of `nn.Module`, which must precede any attribute
        names = list(_signature(cls.__init__).parameters)[1:]
        vars(self).update(arguments=dict(zip(names, args, strict=False)) | kwargs, resolved={})
        return self

    def __post_init__(self) -> None:
        record = plain_settings(cast(type, type(self)))
        values = validated(record, {name: getattr(self, name) for name in record.model_fields})
        vars(self).update(values)
        if isinstance(self, nn.Module):  # a network in a setting is trained where `build` puts it
            vars(self).update({name: self._modules.pop(name) for name in list(self._modules)})

    def defaults(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """What the `auto` settings become. It may ask for `specs` and other parts' settings."""
        return {}

    def check(self, *args: Any, **kwargs: Any) -> None:
        """Raises `InputError` if the rest of a run does not suit it. It asks as `defaults` does."""

    def resolve(self, values: Mapping[str, Any]) -> Self:
        """Gives these values to those of the settings that are `auto`."""
        chosen = {name: value for name, value in values.items() if getattr(self, name) == AUTO}
        vars(self).update(chosen)
        self.resolved.update(chosen)
        return self

    def contents(self) -> Any:
        """Hashes of the files that it reads. By default, those that its settings name."""
        listed = (v if isinstance(v, list | tuple) else [v] for v in self.arguments.values())
        values = list(chain.from_iterable(listed))
        paths = [Path(each).expanduser() for each in values if isinstance(each, str | Path)]
        parts = [each.contents() for each in values if isinstance(each, Part)]
        return sorted(map(str, filter(None, parts))) + sorted(
            file_digest(path) for path in paths if path.suffix and path.is_file()
        )


class Stage(Part):
    """A step of a recipe. The parameters of `build` name what it needs.

    An input is an earlier stage's result, such as `trajectories`, `encoder` or `graph`; or the
    `task`, `robot`, `specs`, `metric`, `seed`, `device` or `folder`; or one setting of another
    part, such as `encoder_latent_size`. An input with a default may be missing from the recipe.
    """

    stored: ClassVar[bool] = True
    """Whether its result is saved in the run folder. Otherwise it is built when it is asked for."""
    every_rank: ClassVar[bool] = False
    """Whether `build` runs in every process of a run, and not only in the first."""
    on_demand: ClassVar[tuple[str, ...]] = ()
    """Inputs that are given as functions, and are trained only if those are called."""

    def build(self, *args: Any, **kwargs: Any) -> Any:
        """The result: a graph, trajectories, or a dictionary of tensors."""
        raise NotImplementedError

    def needs(self) -> dict[str, bool]:
        """The names of its inputs, and whether each is required."""
        return parameters(self.build)

    def unused(self, *args: Any, **kwargs: Any) -> Collection[str]:
        """The inputs that these settings leave unread, so that a run does not make them."""
        return ()

    def applies(self, *args: Any, **kwargs: Any) -> bool:
        """Whether the stage has any part in this run."""
        return True


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    """Its annotations may name types that are imported only for a type checker."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def parameters(function: Callable[..., Any]) -> dict[str, bool]:
    """A function's named parameters, and whether each is required."""
    return {
        name: each.default is each.empty
        for name, each in _signature(function).parameters.items()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }


def call(method: Callable[..., Any], inputs: Mapping[str, Any]) -> Any:
    """Calls a part's method with those of the inputs that it names."""
    return method(**arguments(method, inputs))


def arguments(method: Callable[..., Any], inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs that it names. `encoder_latent_size` may be the `latent_size` of the `encoder`."""
    given = {}
    for name, required in parameters(method).items():
        owner, _, setting = name.partition("_")
        if name in inputs:
            given[name] = inputs[name]
        elif hasattr(inputs.get(owner), setting):
            given[name] = getattr(inputs[owner], setting)
        elif required:
            raise InputError(f"{method.__qualname__} needs the input `{name}`")
    return given


def _within(hint: Any) -> Iterator[Any]:
    """A type, and all the types and literal values within it."""
    yield hint
    for each in get_args(hint):
        yield from _within(each)


@cache
def class_settings(cls: Any) -> dict[str, list[str]]:
    """The declared settings that can hold a part or a network, and any words that they take."""
    hints, found = get_type_hints(cls), {}
    for field in fields(cls):
        kinds = list(_within(hints[field.name]))
        if Any in kinds or any(
            isinstance(k, type) and issubclass(k, Part | nn.Module) for k in kinds
        ):
            found[field.name] = [each for each in kinds if isinstance(each, str)]
    return found


@cache
def plain_settings(cls: Any) -> type[BaseModel]:
    """A record of a part's other declared settings."""
    hints = get_type_hints(cls, include_extras=True)
    plain: Any = {
        f.name: (hints[f.name], None) for f in fields(cls) if f.name not in class_settings(cls)
    }
    config = Record.model_config | {"arbitrary_types_allowed": True, "extra": "ignore"}
    return create_model(cls.__name__, __config__=config, **plain)
