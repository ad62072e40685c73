"""The base of every settings class, and validation with messages that a person can act on."""

from collections.abc import Mapping
from typing import Annotated, Any, get_args

import pydantic

from attnres_jax.base.errors import UserError, suggest


def _whole(value: Any) -> Any:
    """Lets `1e6` stand for an integer."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Count = Annotated[int, pydantic.BeforeValidator(_whole), pydantic.Field(gt=0)]
Seed = Annotated[int, pydantic.Field(ge=0, lt=2**31)]
Positive = Annotated[float, pydantic.Field(gt=0)]
NonNegative = Annotated[float, pydantic.Field(ge=0)]
Share = Annotated[float, pydantic.Field(ge=0, le=1)]


class Settings(pydantic.BaseModel):
    """Immutable and strictly typed. Never change a released default: run identities omit defaults."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


def validate[S: Settings](cls: type[S], values: Any, prefix: tuple[str, ...] = ()) -> S:
    """Builds `cls` from plain values, or raises a `UserError` about the first fault."""
    try:
        return cls.model_validate(values)
    except pydantic.ValidationError as error:
        # A misspelt key also shows up as a missing one; the misspelling is the cause.
        fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        raise UserError(_describe(cls, fault, prefix)) from None


def _describe(cls: type[Settings], fault: Mapping[str, Any], prefix: tuple[str, ...]) -> str:
    key = ".".join(map(str, (*prefix, *fault["loc"])))
    match fault["type"]:
        case "extra_forbidden":
            return f"unknown key '{key}'. {_nearest_key(cls, fault['loc'], prefix)}"
        case "missing":
            return f"the key '{key}' is missing."
        case "value_error":
            return f"{key}: {fault['ctx']['error']}" if key else str(fault["ctx"]["error"])
        case "model_type" | "dict_type":
            return f"{key}: expected a mapping of settings, got {fault['input']!r}."
        case _:
            return f"{key}: {fault['msg'].replace('Input should', 'should')}, got {fault['input']!r}."


def _nearest_key(cls: type[Settings], location: tuple[Any, ...], prefix: tuple[str, ...]) -> str:
    keys = _all_keys(cls)
    *section, word = map(str, location)
    misplaced = [key for key in keys if key[-1] == word]
    if misplaced:
        return f"Did you mean '{'.'.join((*prefix, *misplaced[0]))}'?"
    return suggest(word, [key[-1] for key in keys if list(key[:-1]) == section])


def _all_keys(cls: type[Settings]) -> list[tuple[str, ...]]:
    keys: list[tuple[str, ...]] = []
    for name, field in cls.model_fields.items():
        keys.append((name,))
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Settings):
                keys += [(name, *key) for key in _all_keys(kind)]
    return keys
