"""The code of the direct form, which the two-phase loop stands in for without calling it.

The two were shown to agree for one version of that code, whose hash is kept here. After any edit of it, the model takes
the direct loop, which follows the edit. Comments, docstrings, annotations and layout do not count.
"""

import ast
import functools
import hashlib
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from attnres_jax.nn import norm
from attnres_jax.residuals import attnres
from attnres_jax.residuals.stack import DepthLoop

# Change it only when tests/attnres_jax/residuals/two_phase/ shows that the two loops agree again.
VERIFIED_HASH = "d500f10d2461aca0"

_OF_SCHEME = ("start", "seals", "seal", "reads", "read", "write", "read_out", "weights")
_OF_ATTNRES = ("rows_of", "folded_queries", "_positions_read", "_prepare", "_scaled", "_split_heads")
_OF_LOOP = ("run", "finish", "read_out", "sources", "_arrive", "_seal", "_step")


def is_verified(scheme: attnres.BlockAttnRes) -> bool:
    """Tells whether the direct loop would run just the code that the two-phase loop is known to equal."""
    has_plain_norms = all(type(one) is norm.RMSNorm and one.eps == scheme.shape.eps for one in scheme.norms)
    return has_plain_norms and code_hash(replaced_functions(type(scheme))) == VERIFIED_HASH


def replaced_functions(scheme_class: type) -> tuple[Callable[..., Any], ...]:
    """Returns what the direct loop calls for plain AttnRes. The names are looked up as its code would look them up."""
    functions = [getattr(scheme_class, name, None) for name in _OF_SCHEME + _OF_ATTNRES]
    functions += [getattr(DepthLoop, name, None) for name in _OF_LOOP]
    functions += [getattr(attnres, name, None) for name in ("score", "depth_softmax", "inverse_rms")]
    weighted_sum = getattr(attnres, "weighted_sum", None)
    functions += [getattr(weighted_sum, part, None) for part in ("fun", "fwd", "bwd")]
    functions += [norm.RMSNorm.__call__, norm.inverse_rms, norm.widen, norm.wide_dtype]
    return tuple(function for function in functions if function is not None)


@functools.cache
def code_hash(functions: tuple[Callable[..., Any], ...]) -> str | None:
    """Returns a hash of what the functions do, or None if the source of one cannot be read."""
    try:
        trees = [ast.parse(textwrap.dedent(inspect.getsource(function))) for function in functions]
    except (OSError, TypeError, SyntaxError):
        return None
    code = "\n".join(ast.unparse(_without_prose(tree)) for tree in trees)
    return hashlib.sha256(code.encode()).hexdigest()[:16]


def _without_prose(tree: ast.Module) -> ast.Module:
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            node.returns = None
            node.body = node.body[1:] if ast.get_docstring(node) else node.body
        elif isinstance(node, ast.arg):
            node.annotation = None
    return tree
