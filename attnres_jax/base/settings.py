"""The base of every settings class, the marks on its fields, and validation with messages that say what to mend."""

import dataclasses
import enum
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, get_args

import pydantic
from pydantic.fields import FieldInfo

from attnres_jax.base.errors import UserError, suggest

# The place of a setting, such as ("optimizer", "queries", "lr_scale").
type KeyPath = tuple[str, ...]

# The most characters of a wrong value that a message repeats.
_LONGEST_QUOTE = 200


def _whole(value: Any) -> Any:
    """Lets `1e6` stand for an integer."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Count = Annotated[int, pydantic.BeforeValidator(_whole), pydantic.Field(gt=0)]
CountOrZero = Annotated[int, pydantic.BeforeValidator(_whole), pydantic.Field(ge=0)]
Seed = Annotated[int, pydantic.Field(ge=0, lt=2**31)]
Positive = Annotated[float, pydantic.Field(gt=0)]
NonNegative = Annotated[float, pydantic.Field(ge=0)]
Share = Annotated[float, pydantic.Field(ge=0, le=1)]


class Settings(pydantic.BaseModel):
    """The base of a group of settings, such as those of a residual scheme.

    Declare each setting as an annotated class attribute, and explain it in a string on the next line. Instances
    are immutable and strictly typed, and an unknown key is an error.

    A run's identity omits the settings that are at their default. So a default that changes once runs exist needs a
    `FormerDefault`, or the old runs would pass for runs with the new value.

    Examples:
        >>> import pydantic
        >>> from attnres_jax import Settings
        >>> class DecaySettings(Settings):
        ...     decay: float = pydantic.Field(0.5, ge=0, lt=1)
        >>> DecaySettings(decay=0.9)
        DecaySettings(decay=0.9)
    """

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class Mark(enum.Enum):
    """Says how far a setting may vary between runs that belong together. Use it as `Annotated[int, Mark.X]`.

    A setting without a mark is part of the run's identity. If it belongs to the model or the scheme, it must also
    equal that of the parent, the run that `train.init_from` names.
    """

    OUTSIDE_IDENTITY = enum.auto()
    """It changes how a result is computed or recorded, but not the result. It may also differ from the parent's."""

    RESOLVED_IN_IDENTITY = enum.auto()
    """The identity holds what it stands for instead, such as a corpus's fingerprint in place of its path."""

    MAY_DIFFER_FROM_PARENT = enum.auto()
    """It is part of the identity, but the parent's weights keep their meaning when it changes."""


@dataclasses.dataclass(frozen=True)
class FormerDefault:
    """Marks a setting whose default differs from what earlier runs had, as `Annotated[bool, FormerDefault(False)]`.

    Identities omit this value in place of the default, and a stored run that does not state the setting has this
    value. New records always state it. So stored runs keep their identities and compute what they did.
    """

    value: Any


def with_former_defaults(cls: type[Settings], stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns stored values of `cls`, with the `FormerDefault` of each setting that they do not state."""
    values = dict(stored)
    for name, field in cls.model_fields.items():
        for mark in field.metadata:
            if isinstance(mark, FormerDefault):
                values.setdefault(name, mark.value)
        section = section_of(field)
        inner = values.get(name, {})
        if section is not None and isinstance(inner, Mapping) and (filled := with_former_defaults(section, inner)):
            values[name] = filled
    return values


def dump_without(settings: Settings, *marks: Mark, exclude_defaults: bool = False) -> dict[str, Any]:
    """Returns the settings as nested plain values, less those that have one of `marks`."""
    excluded = _marked_fields(type(settings), marks)
    return settings.model_dump(mode="json", exclude=excluded, exclude_defaults=exclude_defaults)


def _marked_fields(cls: type[Settings], marks: tuple[Mark, ...]) -> dict[str, Any]:
    """Returns the fields with one of `marks`, nested as pydantic's `exclude` takes them."""
    marked: dict[str, Any] = {}
    for name, field in cls.model_fields.items():
        section = section_of(field)
        if any(mark in field.metadata for mark in marks):
            marked[name] = True
        elif section is not None:
            marked[name] = _marked_fields(section, marks)
    return marked


def section_of(field: FieldInfo) -> type[Settings] | None:
    """Returns the class of a field that is itself a group of settings, and None for a plain setting."""
    for kind in (field.annotation, *get_args(field.annotation)):
        if isinstance(kind, type) and issubclass(kind, Settings):
            return kind
    return None


def all_keys(cls: type[Settings]) -> Iterator[KeyPath]:
    """Yields the path of every setting and every section in `cls`."""
    for name, field in cls.model_fields.items():
        yield (name,)
        section = section_of(field)
        if section is not None:
            for inner in all_keys(section):
                yield (name, *inner)


def validate[S: Settings](cls: type[S], values: Any, prefix: KeyPath = ()) -> S:
    """Builds `cls` from plain values.

    Raises:
        UserError: About the first fault. `prefix` is put before the key that it names.
    """
    try:
        return cls.model_validate(values)
    except pydantic.ValidationError as error:
        faults = error.errors()
        # A misspelt key also shows up as a missing one, and the misspelling is the cause.
        unknown_keys = [fault for fault in faults if fault["type"] == "extra_forbidden"]
        first = unknown_keys[0] if unknown_keys else faults[0]
        raise UserError(_describe(cls, first, prefix)) from None


def _describe(cls: type[Settings], fault: Mapping[str, Any], prefix: KeyPath) -> str:
    """Words one of pydantic's faults for someone who wrote a YAML file."""
    location = tuple(str(part) for part in fault["loc"])
    key = ".".join(prefix + location)
    match fault["type"]:
        case "extra_forbidden":
            return f"unknown key '{key}'. {_suggest_key(cls, location, prefix)}"
        case "missing":
            return f"the key '{key}' is missing."
        case "value_error":
            reason = str(fault["ctx"]["error"])
            return f"{key}: {reason}" if key else reason
        case "model_type" | "dict_type":
            return f"{key}: expected a mapping of settings, got {_quote(fault['input'])}."
        case _:
            reason = fault["msg"].replace("Input should", "should")
            return f"{key}: {reason}, got {_quote(fault['input'])}."


def _quote(value: object) -> str:
    text = repr(value)
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."


def _suggest_key(cls: type[Settings], unknown: KeyPath, prefix: KeyPath) -> str:
    """Suggests the same word in another section, or else a similar word in the same section."""
    keys = list(all_keys(cls))
    for key in keys:
        if key[-1] == unknown[-1]:
            return f"Did you mean '{'.'.join(prefix + key)}'?"
    neighbours = [key[-1] for key in keys if key[:-1] == unknown[:-1]]
    return suggest(unknown[-1], neighbours)
