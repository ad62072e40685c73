"""The reference of the Python API, from the docstrings of the names in each package's `__all__`."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

from docstring_parser.google import GoogleParser, Section, SectionType

import analysis
import attnres_jax
import sweeps
from attnres_jax.inference.loading import Model
from attnres_jax.residuals.registry import BUILT_IN
from scripts.docs.source import field_explanations, signature

PARSER = GoogleParser()
PARSER.add_section(Section("References", "references", SectionType.SINGULAR))
INTRODUCTION = """\
# Python API

These names are the public interface of `sweeps`, `analysis` and `attnres_jax`. `Model` is what `attnres_jax.load`
returns. Bad input raises `attnres_jax.UserError`.
"""


def page() -> str:
    # The last table lists these.
    listed = {*BUILT_IN.values(), *(scheme.settings_class for scheme in BUILT_IN.values())} - {attnres_jax.Settings}
    paragraphs = [INTRODUCTION.strip()]
    for package in (sweeps, analysis, attnres_jax):
        for name in package.__all__:
            exported = getattr(package, name)
            if exported not in listed:
                paragraphs += _section(f"{package.__name__}.{name}", exported)
            if exported is attnres_jax.load:
                paragraphs += _section("Model", Model)

    rows = [f"| `{name}` | `{cls.__name__}` | `{cls.settings_class.__name__}` |" for name, cls in BUILT_IN.items()]
    header = ["| Name | Class in `attnres_jax` | Its [settings](settings.md) |", "|---|---|---|"]
    paragraphs += ["## Built-in schemes", "\n".join([*header, *rows])]
    return "\n\n".join(paragraphs) + "\n"


def _section(title: str, exported: Any) -> Iterator[str]:
    yield f"## {title}"
    if not inspect.isclass(exported):
        yield _fenced(signature(exported), "python")
        yield from _docstring(exported)
        return

    yield from _docstring(exported)
    if fields := field_explanations(exported):
        yield "\n".join(f"- `{name}`: {text}" for name, text in fields.items())
    for name, member in vars(exported).items():
        if name.startswith("_") and name != "__call__":
            continue
        if isinstance(member, property):
            yield f"### `{name}`"
            yield from _docstring(member)
        elif inspect.isfunction(function := getattr(member, "__func__", member)):
            yield f"### `{name}`"
            yield _fenced(signature(function), "python")
            yield from _docstring(function)


def _docstring(documented: Any) -> Iterator[str]:
    parsed = PARSER.parse(documented.__doc__)
    for paragraph in re.split(r"\n\n+", (parsed.description or "").strip()):
        yield _fenced(paragraph, "pycon") if paragraph.lstrip().startswith(">>>") else paragraph

    items = [f"`{parameter.arg_name}`: {parameter.description}" for parameter in parsed.params]
    if parsed.returns:
        items.append(f"Returns: {parsed.returns.description}")
    items += [f"Raises `{error.type_name}`: {error.description}" for error in parsed.raises]
    items += [f"References: {meta.description}" for meta in parsed.meta if meta.args == ["references"]]
    if items:
        yield "\n".join("- " + " ".join(item.split()) for item in items)
    for example in parsed.examples:
        yield _fenced(example.description or "", "pycon")


def _fenced(code: str, language: str) -> str:
    return f"```{language}\n{code}\n```"
