"""The reference of the settings, from the strings under their fields."""

import json
from collections.abc import Iterator
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from attnres_jax.base.settings import FormerDefault, Mark, Settings, section_of
from attnres_jax.config import RunConfig
from attnres_jax.residuals.registry import BUILT_IN
from scripts.docs.source import field_explanations
from sweeps.planning.study_config import StudyConfig

INTRODUCTION = """\
# Settings

Every key of a study file and of a run. [Write a study](../guides/studies.md) shows how they are layered.

A run's setting is part of its [identity](../guides/resuming.md) unless its row says otherwise. A setting of the model
or the scheme must also equal that of the parent, the run which `train.init_from` names, unless it is outside the
identity or its row says that it may differ.
"""
MARK_NOTES = {
    Mark.OUTSIDE_IDENTITY: "*Outside the identity.*",
    Mark.RESOLVED_IN_IDENTITY: "*The identity holds what it stands for.*",
    Mark.MAY_DIFFER_FROM_PARENT: "*May differ from a parent's.*",
}


def page() -> str:
    sections = [INTRODUCTION, _table("## Study keys", StudyConfig), _table("## Run keys", RunConfig)]
    schemes_by_settings: dict[type[Settings], list[str]] = {}
    for name, scheme in BUILT_IN.items():
        if scheme.settings_class.model_fields:
            schemes_by_settings.setdefault(scheme.settings_class, []).append(f"`{name}`")
    for cls, names in schemes_by_settings.items():
        sections.append(_table(f"## Keys of {', '.join(names)}", cls, prefix="residual."))
    return "\n".join(sections)


def _table(title: str, cls: type[Settings], prefix: str = "") -> str:
    lines = [title, "", "| Key | Default | Meaning |", "|---|---|---|", *_rows(cls, prefix)]
    return "\n".join(lines) + "\n"


def _rows(cls: type[Settings], prefix: str, inherited_notes: tuple[str, ...] = ()) -> Iterator[str]:
    explanations = field_explanations(cls)
    for name, field in cls.model_fields.items():
        if name not in explanations:
            raise ValueError(f"Explain {cls.__name__}.{name} in a string on the line below it.")
        notes = inherited_notes + tuple(note for mark, note in MARK_NOTES.items() if mark in field.metadata)
        for mark in field.metadata:
            if isinstance(mark, FormerDefault):
                notes += (f"*Stored runs that do not state it had `{json.dumps(mark.value)}`.*",)
        section = section_of(field)
        # A section needs a row of its own only where it may be left out as a whole.
        if section is None or field.default is None:
            meaning = " ".join([*_choices(field), explanations[name], *notes])
            yield f"| `{prefix}{name}` | {_default(field)} | {meaning} |"
        if section is not None:
            yield from _rows(section, f"{prefix}{name}.", notes)


def _choices(field: FieldInfo) -> list[str]:
    """Returns a sentence that lists the values of a setting which has only a few."""
    if get_origin(field.annotation) is not Literal:
        return []
    choices = ", ".join(f"`{choice}`" for choice in get_args(field.annotation))
    return [f"One of {choices}."]


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    if default in (None, "", [], {}):
        return "none"
    return f"`{default}`" if isinstance(default, str) else f"`{json.dumps(default)}`"
