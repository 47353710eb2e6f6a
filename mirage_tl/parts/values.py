"""The kinds of value that settings take, and errors that name the faulty key."""

from itertools import pairwise
from typing import Annotated, Any, TypeVar, get_args, get_origin

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
)

from mirage_tl.errors import InputError, suggestion

T = TypeVar("T")

MAX_ENVS = 2**17
MAX_STATES = 20_000_000  # they are held in memory, with their latents
MAX_NODES = 4096  # the planner holds nodes x nodes tables

AUTO: Any = "auto"
"""The default of a setting that follows from the task or the data. See `Part.defaults`."""


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):  # YAML reads yes, no, on and off as booleans, and those as 1 or 0
        raise ValueError(f"expected a number, not {value}")
    return value


def _bounded(widths: tuple[int, ...]) -> tuple[int, ...]:
    if max(widths) > 2**14 or sum(a * b for a, b in pairwise(widths)) > 10**8:
        raise ValueError("a layer has at most 16384 units, and a network at most 100M weights")
    return widths


_Number = BeforeValidator(_not_boolean)
Auto = Annotated[T, WrapValidator(lambda value, check: value if value == AUTO else check(value))]
Count = Annotated[int, Field(gt=0), _Number]
Whole = Annotated[int, Field(ge=0), _Number]
Seed = Annotated[int, Field(ge=0, lt=2**32), _Number]
Positive = Annotated[float, Field(gt=0), _Number]
Weight = Annotated[float, Field(ge=0), _Number]
Fraction = Annotated[float, Field(ge=0, le=1), _Number]
BatchSize = Annotated[Count, Field(le=2**22)]
NumEnvs = Annotated[int, Field(gt=0, le=MAX_ENVS), _Number]
Widths = Annotated[tuple[Count, ...], Field(min_length=1, max_length=64), AfterValidator(_bounded)]


class Record(BaseModel):
    """Plain values that are checked as they are read."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


def validated[R: BaseModel](record: type[R], values: Any, prefix: str = "") -> R:
    """The record with these values, or an `InputError` that names each faulty key."""
    try:
        return record.model_validate(values)
    except ValidationError as error:
        faults = [_describe(record, fault, prefix) for fault in error.errors()]
        raise InputError("; ".join(faults)) from None


def _describe(record: Any, fault: Any, prefix: str) -> str:
    key = prefix + ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        for name in fault["loc"][:-1]:
            listing = get_origin(record) is dict  # then `name` is an entry's, not a field's
            record = get_args(record)[1] if listing else record.model_fields[name].annotation
        return f"unknown setting {key}: {suggestion(fault['loc'][-1], record.model_fields)}"
    if fault["type"] == "value_error":
        return ": ".join(filter(None, [key, str(fault["ctx"]["error"])]))
    return f"{key}={fault['input']!r}: {fault['msg'][0].lower()}{fault['msg'][1:]}"


def flattened(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings, by their dotted names."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        nested = isinstance(value, dict)
        flat |= flattened(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return flat


def seed_for(seed: int, purpose: str, *more: int) -> int:
    """A seed that follows from a run's, and is independent of those for other purposes."""
    return int(np.random.SeedSequence([seed, *more, *purpose.encode()]).generate_state(1)[0])
