"""Settings come in layers: a file or preset, a size, a variant, `--set`. Later layers win."""

import copy
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from attnres_jax import records
from attnres_jax.base.errors import UserError, suggest
from attnres_jax.config import BUDGET_KEYS, STDLIB
from experiments.presets import presets
from sweeps.planning.yaml_files import parse_yaml

type Tree = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Document:
    source: str
    values: Tree
    folder: Path  # Relative paths in the document start here.

    @property
    def is_study(self) -> bool:
        return any(key in self.values for key in ("sizes", "variants", "base", "seeds"))


def read_document(source: str, kinds: Sequence[Literal["runs", "studies"]]) -> Document:
    """`source` is the name of a preset or the path of a YAML file."""
    known = {name: file for kind in kinds for name, file in presets(kind).items()}
    if source in known:
        content, folder = known[source].read_bytes(), Path.cwd()
    elif Path(source).is_file():
        content, folder = Path(source).read_bytes(), Path(source).absolute().parent
    elif source in presets("runs") or source in presets("studies"):
        kind, command = ("run", "train") if source in presets("runs") else ("study", "sweep")
        raise UserError(f"'{source}' is a {kind}. Use `attnres {command} {source}`.")
    else:
        raise UserError(f"'{source}' is neither a file nor a preset. {suggest(source, known)}")
    values = parse_yaml(content, source)
    if not isinstance(values, dict):
        raise UserError(f"{source} must hold a mapping of settings. See docs/studies.md.")
    version = values.pop("format", records.FORMAT)
    if not isinstance(version, int):
        raise UserError(f"{source}: format should be a whole number, got {version!r}.")
    records.check_format({"format": version}, source)
    return Document(source, values, folder)


def parse_overrides(assignments: Sequence[str]) -> Tree:
    overrides: Tree = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip() or not text.strip():
            raise UserError(f"--set expects KEY=VALUE, such as train.steps=100; got '{assignment}'.")
        overrides = merge(overrides, nest({key.strip(): parse_yaml(text, f"--set {assignment}")}))
    return overrides


def nest(values: Tree) -> Tree:
    """Expands dotted keys: `{"train.steps": 5}` becomes `{"train": {"steps": 5}}`."""
    nested: Tree = {}
    for key, value in values.items():
        value = nest(value) if isinstance(value, dict) else value
        for word in reversed(key.split(".")):
            value = {word: value}
        for repeated in flatten(nested).keys() & flatten(value).keys():
            raise UserError(f"duplicate key '{repeated}'.")
        nested = _overlay(nested, value)
    return nested


def flatten(values: Tree, prefix: str = "") -> Tree:
    flat: Tree = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def merge(*layers: Tree) -> Tree:
    """A layer that sets the length of a run replaces the length that earlier layers gave in any unit."""
    merged: Tree = {}
    for layer in layers:
        old, new = merged.get("train"), layer.get("train")
        if isinstance(old, dict) and isinstance(new, dict) and any(key in new for key in BUDGET_KEYS):
            merged["train"] = {key: value for key, value in old.items() if key not in BUDGET_KEYS}
        merged = _overlay(merged, layer)
    return merged


def run_layer(values: Tree, folder: Path) -> Tree:
    """One layer of run settings, with its keys nested and its paths absolute."""
    layer = nest(values)

    def anchor(path: Any) -> Any:
        is_local = isinstance(path, str) and path and "://" not in path
        return str(folder / Path(path).expanduser()) if is_local else path

    if isinstance(layer.get("plugins"), list):
        layer["plugins"] = [anchor(path) for path in layer["plugins"]]
    for section, key in (("data", "corpus"), ("train", "init_from")):
        if isinstance(layer.get(section), dict) and layer[section].get(key, STDLIB) != STDLIB:
            layer[section][key] = anchor(layer[section][key])
    return layer


def _overlay(old: Tree, new: Tree) -> Tree:
    result = dict(old)
    for key, value in new.items():
        both = isinstance(value, dict) and isinstance(old.get(key), dict)
        result[key] = _overlay(old[key], value) if both else copy.deepcopy(value)
    return result
