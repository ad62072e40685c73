"""Settings come in layers: a file or preset, a size, a variant, `--set`. Later layers win.

The layers here are plain nested dictionaries. Only their merged result is validated, so a layer may be incomplete.
"""

import copy
import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from flax.traverse_util import flatten_dict

from attnres_jax.base.errors import UserError, suggest
from attnres_jax.base.paths import is_remote
from attnres_jax.config import BUDGET_KEYS, STDLIB
from attnres_jax.records.files import FORMAT, check_format
from experiments.presets import presets
from sweeps.planning.study_limits import MAX_FILE_BYTES, MAX_NESTING
from sweeps.planning.yaml_files import parse_yaml

# Settings that have not been validated yet.
type Tree = dict[str, Any]

# Any one of these makes a document a study and not a single run.
_STUDY_KEYS = ("sizes", "variants", "base", "seeds")
# By section, the keys that say one thing in different units.
_ALTERNATIVES = {"train": BUDGET_KEYS, "optimizer": ("warmup", "warmup_steps"), "data": ("corpus", "mixture")}
# Its keys are paths, whose dots do not nest.
_MIXTURE = "data.mixture"
# The most characters of the input that a message repeats.
_LONGEST_QUOTE = 200
# In bytes, on Linux and macOS.
_LONGEST_FILE_NAME = 255


@dataclasses.dataclass(frozen=True)
class Document:
    """The content of a study file, a run file or a preset."""

    source: str
    """How messages refer to it."""

    values: Tree
    """Its settings, as they were written."""

    folder: Path
    """Where its relative paths start."""

    @property
    def is_study(self) -> bool:
        """Whether it describes a study and not a single run."""
        return any(key in self.values for key in _STUDY_KEYS)


def read_document(source: str, kinds: Sequence[Literal["runs", "studies"]]) -> Document:
    """Reads a preset or a YAML file.

    Args:
        source: The name of a preset, or the path of a file. A preset wins over a file of the same name.
        kinds: The kinds of preset that the caller can use.
    """
    content, folder = _find(source, kinds)
    return parse_document(content, source, folder)


def parse_document(content: bytes, source: str, folder: Path) -> Document:
    """Reads the YAML of a study or a run. Messages call it `source`, and its relative paths start at `folder`."""
    values = parse_yaml(content, source)
    if not isinstance(values, dict):
        raise UserError(f"{source} must hold a mapping of settings. See docs/guides/studies.md.")
    version = values.pop("format", FORMAT)
    if not isinstance(version, int):
        raise UserError(f"{source}: format should be a whole number, got {version!r}.")
    check_format({"format": version}, source)
    return Document(source, values, folder)


def _find(source: str, kinds: Sequence[Literal["runs", "studies"]]) -> tuple[bytes, Path]:
    """Returns the content of a preset or file, and the folder where its relative paths start."""
    known = {name: file for kind in kinds for name, file in presets(kind).items()}
    if source in known:
        return known[source].read_bytes(), Path.cwd()
    path = Path(source)
    try:
        if path.is_file():
            with path.open("rb") as file:
                # One byte more than the limit is enough to have the file refused.
                return file.read(MAX_FILE_BYTES + 1), path.absolute().parent
    except OSError as error:
        raise UserError(f"Cannot read {source}: {error.strerror}.") from None
    if source in presets("runs"):
        raise UserError(f"'{source}' is a run. Use `attnres train {source}`.")
    if source in presets("studies"):
        raise UserError(f"'{source}' is a study. Use `attnres sweep {source}`.")
    raise UserError(f"'{source}' is neither a file nor a preset. {suggest(source, known)}")


def parse_overrides(assignments: Sequence[str]) -> Tree:
    """Turns the texts of `--set KEY=VALUE` into one layer. Each value is read as YAML."""
    overrides: Tree = {}
    for assignment in assignments:
        key, _, text = assignment.partition("=")
        if not key.strip() or not text.strip():
            raise UserError(f"--set expects KEY=VALUE, such as train.steps=100; got '{assignment}'.")
        value = parse_yaml(text, f"--set {assignment[:_LONGEST_QUOTE]}")
        overrides = merge(overrides, nest({key.strip(): value}))
    return overrides


def nest(values: Tree) -> Tree:
    """Expands dotted keys: `{"train.steps": 5}` becomes `{"train": {"steps": 5}}`.

    Unlike Flax's `unflatten_dict`, it takes dotted and nested keys side by side, and refuses a setting given twice.
    """
    nested: Tree = {}
    seen: set[str] = set()
    for key, value in _dotted_items(values):
        *sections, last = words = key.split(".")
        if len(words) > MAX_NESTING:
            raise UserError(f"the key '{key[:40]}...' is nested deeper than the limit of {MAX_NESTING} levels.")
        section = nested
        for word in sections:
            if not isinstance(section.get(word), dict):
                section[word] = {}
            section = section[word]
        if value == {}:
            # This is an empty section, which takes nothing from one that is there.
            if not isinstance(section.get(last), dict):
                section[last] = {}
            continue
        if key in seen:
            raise UserError(f"duplicate key '{key}'.")
        seen.add(key)
        section[last] = copy.deepcopy(value)
    return nested


def _dotted_items(values: Tree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields every setting and every empty section, in the order of the text, and as often as it is given."""
    for key, value in values.items():
        if isinstance(value, dict) and value and f"{prefix}{key}" != _MIXTURE:
            yield from _dotted_items(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def flatten(values: Tree) -> Tree:
    """Returns the settings by dotted key. An empty section leaves no key."""
    return flatten_dict(values, sep=".")


def merge(*layers: Tree) -> Tree:
    """Lays each layer over those before it, section by section.

    A layer that sets a run's length, its warm-up or its corpora replaces what earlier layers gave, in whichever form.
    """
    merged: Tree = {}
    for layer in layers:
        for section, keys in _ALTERNATIVES.items():
            if _sets_any(layer, section, keys) and _sets_any(merged, section, keys):
                merged[section] = {key: value for key, value in merged[section].items() if key not in keys}
        merged = _overlay(merged, layer)
    return merged


def _sets_any(layer: Tree, section: str, keys: Sequence[str]) -> bool:
    values = layer.get(section)
    return isinstance(values, dict) and any(key in values for key in keys)


def _overlay(old: Tree, new: Tree) -> Tree:
    result = dict(old)
    for key, value in new.items():
        if isinstance(value, dict) and isinstance(old.get(key), dict):
            result[key] = _overlay(old[key], value)
        else:
            result[key] = copy.deepcopy(value)
    return result


def run_layer(values: Tree, folder: Path) -> Tree:
    """Returns one layer of run settings with its keys nested, and its relative paths starting at `folder`."""
    layer = nest(values)
    if isinstance(layer.get("plugins"), list):
        layer["plugins"] = [_anchor(path, folder) for path in layer["plugins"]]
    for section_name, key in (("data", "corpus"), ("train", "init_from")):
        section = layer.get(section_name)
        if isinstance(section, dict) and key in section and section[key] != STDLIB:
            section[key] = _anchor(section[key], folder)
    data = layer.get("data")
    if isinstance(data, dict) and isinstance(data.get("eval_corpora"), dict):
        paths = data["eval_corpora"]
        data["eval_corpora"] = {name: path if path == STDLIB else _anchor(path, folder) for name, path in paths.items()}
    if isinstance(data, dict) and isinstance(data.get("mixture"), dict):
        weights = data["mixture"]
        data["mixture"] = {path if path == STDLIB else _anchor(path, folder): weights[path] for path in weights}
        if len(data["mixture"]) < len(weights):
            raise UserError("data.mixture names one corpus twice. Give it one weight.")
    return layer


def _anchor(path: Any, folder: Path) -> Any:
    """Makes a local path absolute. A URL stays as it is, and so does a wrong value, for validation to refuse."""
    if not isinstance(path, str) or not path or is_remote(path):
        return path
    if "\0" in path or any(len(os.fsencode(name)) > _LONGEST_FILE_NAME for name in Path(path).parts):
        raise UserError(f"{path[:_LONGEST_QUOTE]!r} cannot be the path of a file.")
    # Unlike pathlib's, this `expanduser` leaves an unknown ~name as it is, for the reader to report as missing.
    return str(folder / os.path.expanduser(path))
