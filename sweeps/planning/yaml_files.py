"""Reading YAML without the traps of its version 1.1, which PyYAML follows.

Here `3e-3` is a number, `010` is ten, a date is text, a key is always text, and a repeated key is an error.
"""

import re
from typing import Any

import yaml

from attnres_jax.base.errors import UserError

_TAG = "tag:yaml.org,2002:"
_WITH_EXPONENT = re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Takes keys as they are written, so that a size may be called `1.50` or `off`, and each only once."""
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.tag == _TAG + "merge":
                continue
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"duplicate key '{key.value}'", problem_mark=key.start_mark)
            seen.add(key.value)
            key.tag = _TAG + "str"
        return super().construct_mapping(node, deep)


def _decimal(loader: _Loader, node: yaml.Node) -> int | str:
    """YAML 1.1 would read 010 as 8 and 1:30 as 90."""
    digits = node.value.replace("_", "")
    return int(digits) if re.fullmatch(r"[-+]?\d+", digits) else node.value


def _text(loader: _Loader, node: yaml.Node) -> str:
    return node.value


# PyYAML takes 3e-3 and 38.7e9 for text: it wants a dot and a signed exponent.
_Loader.add_implicit_resolver(_TAG + "float", _WITH_EXPONENT, first=list("-+.0123456789"))
_Loader.add_constructor(_TAG + "int", _decimal)
_Loader.add_constructor(_TAG + "timestamp", _text)


def parse_yaml(content: bytes | str, source: str) -> Any:
    """Returns the value that `content` holds, or raises a `UserError` that names `source` and the faulty line."""
    try:
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = " ".join(part for part in (error.context, error.problem) if part)
        hint = " Indent with spaces, not tabs." if "'\\t'" in problem else ""
        raise UserError(f"{source}{line}: {problem}.{hint}") from None
    except yaml.YAMLError:
        raise UserError(f"{source} is not readable text. Save it as UTF-8.") from None
