"""Reading YAML 1.2, in which `3e-3` is a number and `010` is ten, within the limits of `study_limits.py`."""

import io
from collections.abc import Iterator
from typing import Any, NoReturn

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.representer import SafeRepresenter

from attnres_jax.base.errors import UserError
from sweeps.planning.study_limits import MAX_FILE_BYTES, MAX_NESTING, MAX_VALUES

_TAG = "tag:yaml.org,2002:"
# Settings are stored as JSON, so they may have only its types.
_KINDS = ("null", "bool", "int", "float", "str", "seq", "map", "merge")
# These were booleans in YAML 1.1, and study files use them so.
_SWITCHES = {spell(word) for word in ("yes", "no", "on", "off") for spell in (str.lower, str.title, str.upper)}


def parse_yaml(content: bytes | str, source: str) -> Any:
    """Returns the value that `content` holds, or raises a `UserError` that names `source` and the faulty line."""
    if len(content) > MAX_FILE_BYTES:
        raise UserError(f"{source} is larger than the limit of {MAX_FILE_BYTES:,} bytes. Is it a file of settings?")
    reader = YAML(typ="safe", pure=True)
    reader.Composer = _LimitedComposer
    reader.composer.warn_double_anchors = False
    try:
        root = reader.compose(content)
        if root is None:
            return None
        _prepare(root)
        return reader.constructor.construct_document(root)
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = " ".join(part for part in (error.context, error.problem) if part)
        raise UserError(f"{source}{line}: {problem}.{_hint(problem, error.problem_mark)}") from None
    except YAMLError:
        raise UserError(f"{source} is not readable text. Save it as UTF-8.") from None
    # The library lets these through for a value such as `!!int x`, and asserts which versions `%YAML` may name.
    except (ValueError, LookupError, TypeError, OverflowError, AssertionError) as error:
        raise UserError(f"{source} holds a value that cannot be read: {error!s:.100}.") from None


def dump_yaml(values: Any) -> str:
    """Returns the text that `parse_yaml` reads as these plain values."""

    class Representer(SafeRepresenter):
        def ignore_aliases(self, data: Any) -> bool:
            return True

    def represent_text(representer: SafeRepresenter, text: str) -> ScalarNode:
        style = "'" if text in _SWITCHES or text.endswith(":") else "|" if "\n" in text else None
        return representer.represent_scalar(_TAG + "str", text, style)

    Representer.add_representer(str, represent_text)
    writer = YAML(typ="safe", pure=True)
    writer.Representer = Representer
    writer.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    writer.width = MAX_FILE_BYTES  # It would indent a wrapped list unevenly.
    text = io.StringIO()
    writer.dump(values, text)
    return text.getvalue()


class _LimitedComposer(Composer):
    """Stops reading at a limit, as the rest of a large file would take long."""

    values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.values += 1
        _check_limits(self.parser.peek_event().start_mark, self.values, level=self.depth + 1)
        return super().compose_node(parent, index)


def _prepare(root: Node) -> None:
    """Checks the limits with every alias written out, and says how each key and value is to be read."""
    characters = 0
    for values, (node, level) in enumerate(_walk(root), start=1):
        characters += len(node.value) if isinstance(node, ScalarNode) else 0
        _check_limits(node.start_mark, values, level, characters)
        if isinstance(node, MappingNode):
            _take_keys_as_text(node)
        if isinstance(node, ScalarNode):
            _prepare_scalar(node)
        if str(node.tag).removeprefix(_TAG) not in _KINDS:
            _refuse(f"a setting cannot be of the type {str(node.tag).replace(_TAG, '!!')}", node.start_mark)


def _walk(node: Node, level: int = 1) -> Iterator[tuple[Node, int]]:
    yield node, level
    if isinstance(node, SequenceNode):
        for item in node.value:
            yield from _walk(item, level + 1)
    if isinstance(node, MappingNode):
        for key, value in node.value:
            yield from _walk(key, level + 1)
            yield from _walk(value, level + 1)


def _check_limits(mark: Any, values: int, level: int, characters: int = 0) -> None:
    if level > MAX_NESTING:
        _refuse(f"it is nested deeper than the limit of {MAX_NESTING} levels, or holds an alias of itself", mark)
    if values > MAX_VALUES:
        _refuse(f"it holds more than the limit of {MAX_VALUES:,} values, counting each use of an alias", mark)
    if characters > MAX_FILE_BYTES:
        _refuse(f"its aliases expand to more than the limit of {MAX_FILE_BYTES:,} characters", mark)


def _take_keys_as_text(mapping: MappingNode) -> None:
    """So a size may be called `1.50` or `off`. The library's own check for doubled keys skips mappings with `<<`."""
    seen = set()
    for key, _ in mapping.value:
        if not isinstance(key, ScalarNode):
            _refuse("a key must be plain text", key.start_mark)
        if key.style is None:
            # In `{prenorm:, block:}` the library takes the colons for part of the keys.
            key.value = key.value.removesuffix(":")
        if key.value in seen:
            _refuse(f"duplicate key '{key.value}'", key.start_mark)
        seen.add(key.value)
        if key.tag != _TAG + "merge":
            key.tag = _TAG + "str"
            key.style = "'"


def _prepare_scalar(node: ScalarNode) -> None:
    if node.tag == _TAG + "timestamp":
        node.tag = _TAG + "str"
    if node.value in _SWITCHES and node.style is None:
        node.tag = _TAG + "bool"
    # JSON escapes a rare character as two halves, and one half alone could be neither printed nor stored.
    node.value = node.value.encode("utf-16", "surrogatepass").decode("utf-16")


def _refuse(problem: str, mark: Any) -> NoReturn:
    raise MarkedYAMLError(problem=problem, problem_mark=mark)


def _hint(problem: str, mark: Any) -> str:
    """Names the causes that cannot be seen in an editor."""
    if "'\\t'" in problem:
        return " Indent with spaces, not tabs."
    if "\N{NO-BREAK SPACE}" in (getattr(mark, "buffer", None) or ""):
        return " The text has no-break spaces, as one copied from a web page does. Replace them with plain spaces."
    return ""
