"""Reading YAML without the traps of its version 1.1, which PyYAML follows, and within the limits of `limits.py`.

Here `3e-3` is a number, `010` is ten, a date is text, a key is always text, and a repeated key is an error.
"""

import re
from typing import Any, NamedTuple, NoReturn

import yaml

from attnres_jax.base.errors import UserError
from sweeps.planning.limits import MAX_FILE_BYTES, MAX_NESTING, MAX_VALUES

_TAG = "tag:yaml.org,2002:"
_WITH_EXPONENT = re.compile(r"^[-+]?(\d+(\.\d*)?|\.\d+)[eE][-+]?\d+$")
# Python refuses to convert many more digits, and no setting has a use for them.
_WHOLE_NUMBER = re.compile(r"[-+]?\d{1,100}")


class _Extent(NamedTuple):
    """How large a part of the document is once its aliases are written out."""

    values: int
    characters: int
    levels: int


class _Loader(yaml.SafeLoader):
    def __init__(self, content: bytes | str) -> None:
        super().__init__(content)
        self._extents: dict[yaml.Node, _Extent] = {}
        self._depth = 0
        self._values_read = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        """Measures each node as it is read, so that a document past a limit is refused before anything copies it."""
        event = self.peek_event()
        self._depth += 1
        self._values_read += 1
        _check_extent(_Extent(self._values_read, characters=0, levels=self._depth), event.start_mark)
        node = super().compose_node(parent, index)
        assert node is not None
        self._depth -= 1

        if not isinstance(event, yaml.AliasEvent):
            _take_keys_as_text(node)
            self._extents[node] = self._measure(node)
            _check_extent(self._extents[node], node.start_mark)
        elif node not in self._extents:
            _refuse(f"the alias *{event.anchor} stands inside the value that it names", event.start_mark)
        return node

    def _measure(self, node: yaml.Node) -> _Extent:
        if isinstance(node, yaml.ScalarNode):
            return _Extent(values=1, characters=len(node.value), levels=1)
        children = node.value if isinstance(node, yaml.SequenceNode) else [part for pair in node.value for part in pair]
        extents = [self._extents[child] for child in children]
        return _Extent(
            values=1 + sum(extent.values for extent in extents),
            characters=sum(extent.characters for extent in extents),
            levels=1 + max((extent.levels for extent in extents), default=0),
        )

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """Admits only the types that JSON has too, since settings are stored as JSON."""
        kind = node.tag.removeprefix(_TAG)
        if kind in ("binary", "set", "omap", "pairs"):
            _refuse(f"a setting cannot be of the type !!{kind}", node.start_mark)
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, OverflowError):
            _refuse(f"this is not a valid {kind}", node.start_mark)


def _check_extent(extent: _Extent, mark: Any) -> None:
    if extent.levels > MAX_NESTING:
        _refuse(f"it is nested deeper than the limit of {MAX_NESTING} levels", mark)
    if extent.values > MAX_VALUES:
        _refuse(f"it holds more than the limit of {MAX_VALUES:,} values, counting each use of an alias", mark)
    if extent.characters > MAX_FILE_BYTES:
        _refuse(f"its aliases expand to more than the limit of {MAX_FILE_BYTES:,} characters", mark)


def _take_keys_as_text(node: yaml.Node) -> None:
    """Takes keys as they are written, so that a size may be called `1.50` or `off`, and each only once."""
    if not isinstance(node, yaml.MappingNode):
        return
    seen = set()
    for key, _ in node.value:
        if not isinstance(key, yaml.ScalarNode) or key.tag == _TAG + "merge":
            continue
        if key.value in seen:
            _refuse(f"duplicate key '{key.value}'", key.start_mark)
        seen.add(key.value)
        key.tag = _TAG + "str"


def _refuse(problem: str, mark: Any) -> NoReturn:
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _decimal(loader: _Loader, node: Any) -> int | str:
    """YAML 1.1 would read 010 as 8 and 1:30 as 90."""
    text = loader.construct_scalar(node)
    digits = text.replace("_", "")
    return int(digits) if _WHOLE_NUMBER.fullmatch(digits) else text


def _text(loader: _Loader, node: Any) -> str:
    """An escape such as \\ud800 gives half a character, which could be neither printed nor stored."""
    text = loader.construct_scalar(node)
    return text.encode("utf-16", "surrogatepass").decode("utf-16")


# PyYAML takes 3e-3 and 38.7e9 for text: it wants a dot and a signed exponent.
_Loader.add_implicit_resolver(_TAG + "float", _WITH_EXPONENT, first=list("-+.0123456789"))
_Loader.add_constructor(_TAG + "int", _decimal)
_Loader.add_constructor(_TAG + "str", _text)
_Loader.add_constructor(_TAG + "timestamp", _text)


def parse_yaml(content: bytes | str, source: str) -> Any:
    """Returns the value that `content` holds, or raises a `UserError` that names `source` and the faulty line."""
    if len(content) > MAX_FILE_BYTES:
        raise UserError(f"{source} is larger than the limit of {MAX_FILE_BYTES:,} bytes. Is it a file of settings?")
    try:
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = " ".join(part for part in (error.context, error.problem) if part)
        hint = _hint(problem, error.problem_mark)
        raise UserError(f"{source}{line}: {problem}.{hint}") from None
    except (yaml.YAMLError, ValueError, OverflowError):
        raise UserError(f"{source} is not readable text. Save it as UTF-8.") from None


def _hint(problem: str, mark: Any) -> str:
    """Names the causes that cannot be seen in an editor."""
    if "'\\t'" in problem:
        return " Indent with spaces, not tabs."
    if mark is not None and "\N{NO-BREAK SPACE}" in (mark.buffer or ""):
        return " The text has no-break spaces, as one copied from a web page does. Replace them with plain spaces."
    return ""
