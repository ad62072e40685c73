"""Finding the line of a scheme's source that a finding is about."""

import ast
import inspect
import textwrap
import traceback
from collections.abc import Iterator, Sequence
from types import FunctionType

from jax.extend.core import JaxprEqn

from attnres_jax.contract.report import SourceLine
from attnres_jax.residuals.faults import is_users
from attnres_jax.residuals.scheme import Scheme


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
