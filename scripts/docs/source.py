"""Reads from the source what Python does not keep: the strings under fields, and signatures as they are written."""

import ast
import inspect
import itertools
import textwrap
from typing import Any

PACKAGES = ("attnres_jax", "sweeps", "analysis", "experiments")


def field_explanations(cls: type) -> dict[str, str]:
    """Returns the string under each field of `cls` and of its bases, on one line."""
    explanations = {}
    for base in reversed(cls.__mro__):
        if not base.__module__.startswith(PACKAGES):
            continue
        (definition,) = ast.parse(inspect.getsource(base)).body
        assert isinstance(definition, ast.ClassDef)
        for statement, following in itertools.pairwise(definition.body):
            match statement, following:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    explanations[name] = " ".join(text.split())
    return explanations


def signature(function: Any) -> str:
    source = textwrap.dedent(inspect.getsource(function))
    (definition,) = ast.parse(source).body
    assert isinstance(definition, ast.FunctionDef)
    header = source.splitlines()[definition.lineno - 1 : definition.body[0].lineno - 1]
    return "\n".join(header).removesuffix(":")
