"""The kinds of value that settings take, and errors that name the faulty key."""

from typing import Annotated, Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from mirage_tl.errors import InputError, suggestion


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):  # YAML reads yes, no, on and off as booleans, and those as 1 or 0
        raise ValueError(f"expected a number, not {value}")
    return value


_Number = BeforeValidator(_not_boolean)
Count = Annotated[int, Field(gt=0), _Number]
Whole = Annotated[int, Field(ge=0), _Number]
Seed = Annotated[int, Field(ge=0, lt=2**32), _Number]
Positive = Annotated[float, Field(gt=0), _Number]
Weight = Annotated[float, Field(ge=0), _Number]
Fraction = Annotated[float, Field(ge=0, le=1), _Number]
Widths = Annotated[list[Count], Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    def derive(self, **values: Any) -> None:
        """Changes the defaults of these settings. One that the user gave is left as it is."""
        vars(self).update({k: v for k, v in values.items() if k not in self.model_fields_set})


SectionT = TypeVar("SectionT", bound=Section)


def validated(section: type[SectionT], values: Any) -> SectionT:
    """The section with these values, or an `InputError` that names each faulty key."""
    try:
        return section.model_validate(values)
    except ValidationError as error:
        faults = [_describe(section, fault) for fault in error.errors()]
        raise InputError("; ".join(faults)) from None


def flattened(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings, by their dotted names."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= (
            flattened(value, f"{prefix}{key}.")
            if isinstance(value, dict)
            else {prefix + key: value}
        )
    return flat


def _describe(section: Any, fault: Any) -> str:
    key = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        for name in fault["loc"][:-1]:
            listing = get_origin(section) is dict  # then `name` is an entry's, not a field's
            section = get_args(section)[1] if listing else section.model_fields[name].annotation
        return f"unknown setting {key}: {suggestion(fault['loc'][-1], section.model_fields)}"
    if fault["type"] == "value_error":
        return ": ".join(filter(None, [key, str(fault["ctx"]["error"])]))
    if fault["type"] == "model_type":
        return f"{key} is a group of settings, not a value such as {fault['input']!r}"
    return f"{key}={fault['input']!r}: {fault['msg'][0].lower()}{fault['msg'][1:]}"
