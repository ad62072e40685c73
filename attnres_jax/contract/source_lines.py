"""Finding the line of a scheme's source that a finding is about, by running its trace one operation at a time."""

import ast
import functools
import inspect
import textwrap
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from attnres_jax.contract.report import SourceLine
from attnres_jax.residuals.faults import is_users
from attnres_jax.residuals.scheme import Scheme

# Each program runs a few times on small arrays, so optimising it would take longer than it saves.
_COMPILER_OPTIONS = {"xla_backend_optimization_level": 0}


class SchemeSource:
    """The source of one scheme, with that of the schemes that it builds on."""

    def __init__(self, scheme_class: type[Scheme]) -> None:
        bases = [base for base in scheme_class.__mro__ if issubclass(base, Scheme) and base is not Scheme]
        # The class's own methods come first.
        self.methods = [method for base in bases for method in _methods(base)]
        self.files = {method.__code__.co_filename for method in self.methods}
        self.users_files = {
            method.__code__.co_filename for base in bases if is_users(base) for method in _methods(base)
        }

    def definition(self, member: str) -> SourceLine:
        """Returns where a member is defined. If the scheme lacks it, that is the scheme's first method."""
        method = self._method(member) or next(iter(self.methods), Scheme.read)
        return SourceLine(member=member, file=method.__code__.co_filename, line=method.__code__.co_firstlineno)

    def result(self, member: str) -> SourceLine:
        """Returns a member's `return` statement, or its definition unless it has exactly one."""
        method = self._method(member)
        returns = [] if method is None else [place for node, place in _nodes(method) if isinstance(node, ast.Return)]
        return returns[0] if len(returns) == 1 else self.definition(member)

    def assignment(self, path: str, in_init: bool = True) -> SourceLine:
        """Returns where the attribute at the start of `path` is assigned to, inside or outside `__init__`."""
        attribute = path.partition(".")[0]
        for method in self.methods:
            if (method.__name__ == "__init__") != in_init:
                continue
            for node, place in _nodes(method):
                if _assigns_to(node, attribute):
                    return place
        return self.definition("__init__" if in_init else "read")

    def of_error(self, error: BaseException) -> SourceLine | None:
        """Returns the line of the scheme at which an error arose, if it passed through the scheme."""
        frames = traceback.extract_tb(error.__traceback__)
        return self._innermost([SourceLine(member=f.name, file=f.filename, line=f.lineno or 0) for f in frames])

    def of_equation(self, equation: JaxprEqn) -> SourceLine | None:
        """Returns the line of the scheme that made an operation of a traced program."""
        stack = equation.source_info.traceback
        if stack is None:
            return None
        frames = reversed(stack.frames)
        return self._innermost([SourceLine(member=f.function_name, file=f.file_name, line=f.line_num) for f in frames])

    def _method(self, member: str) -> FunctionType | None:
        return next((method for method in self.methods if method.__name__ == member), None)

    def _innermost(self, frames: Sequence[SourceLine]) -> SourceLine | None:
        """Takes the line from the last of the scheme's frames, and the member from the first that is a method."""
        own = [frame for frame in frames if frame.file in self.users_files]
        own = own or [frame for frame in frames if frame.file in self.files]
        if not own:
            return None
        names = [frame.member.rpartition(".")[2] for frame in own]
        member = next((name for name in names if self._method(name)), names[-1])
        return SourceLine(member=member, file=own[-1].file, line=own[-1].line)


def _methods(base: type) -> list[FunctionType]:
    """Returns the functions that a class itself defines, without their decorators."""
    members = [getattr(member, "__func__", member) for member in vars(base).values()]
    unwrapped = [inspect.unwrap(member) for member in members if isinstance(member, FunctionType)]
    return [method for method in unwrapped if isinstance(method, FunctionType)]


def _nodes(method: FunctionType) -> Iterator[tuple[ast.AST, SourceLine]]:
    """Yields the nodes of a method's syntax tree with their lines, or nothing if its source cannot be had."""
    try:
        lines, first_line = inspect.getsourcelines(method)
        tree = ast.parse(textwrap.dedent("".join(lines)))
    except (OSError, SyntaxError):
        return
    for node in ast.walk(tree):
        line = first_line + getattr(node, "lineno", 1) - 1
        yield node, SourceLine(member=method.__name__, file=method.__code__.co_filename, line=line)


def _assigns_to(node: ast.AST, attribute: str) -> bool:
    """Tells whether a node is the target of an assignment to `self.<attribute>`, or to a part of it."""
    if not isinstance(getattr(node, "ctx", None), ast.Store):
        return False
    return any(isinstance(part, ast.Attribute) and ast.unparse(part) == f"self.{attribute}" for part in ast.walk(node))


class TracedFunction:
    """A function that is traced at once for the shapes of some arguments, and compiled when it is first called."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._traced = jax.jit(function).trace(*arguments)

    def __call__(self, *arguments: Any) -> Any:
        """Returns the function's results as NumPy arrays."""
        return jax.device_get(self._compiled(*arguments))

    def is_same_as(self, other: "TracedFunction") -> bool:
        """Tells whether the two lower to the same text."""
        return self._lowered.as_text() == other._lowered.as_text()

    def steps(self, result: int, *arguments: Any) -> Iterator[tuple[JaxprEqn, np.ndarray]]:
        """Runs only the operations behind one leaf of the results. Yields each array they make, in float32."""
        closed = self._traced.jaxpr
        inputs = [*closed.jaxpr.constvars, *closed.jaxpr.invars]
        known = dict(zip(inputs, [*closed.consts, *jax.tree.leaves(arguments)], strict=True))
        for equation in _equations_behind(closed.jaxpr, result):
            primitive = equation.primitive
            operands = [atom.val if isinstance(atom, Literal) else known[atom] for atom in equation.invars]
            made = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
            for variable, array in zip(equation.outvars, made if primitive.multiple_results else [made], strict=True):
                known[variable] = array
                if not jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
                    yield equation, np.asarray(array).real.astype(np.float32)

    @functools.cached_property
    def _lowered(self) -> jax.stages.Lowered:
        return self._traced.lower()

    @functools.cached_property
    def _compiled(self) -> jax.stages.Compiled:
        return self._lowered.compile(_COMPILER_OPTIONS)


def _equations_behind(jaxpr: Jaxpr, result: int) -> list[JaxprEqn]:
    output = jaxpr.outvars[result]
    needed = {output} if isinstance(output, Var) else set()
    equations = []
    for equation in reversed(jaxpr.eqns):
        if needed.intersection(equation.outvars):
            equations.append(equation)
            needed.update(atom for atom in equation.invars if isinstance(atom, Var))
    return equations[::-1]
