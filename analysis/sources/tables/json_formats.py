"""A grid from JSON or JSON Lines. Nested keys become dotted headers."""

import json
import re
from pathlib import Path
from typing import Any

import pandas as pd

from analysis.sources.names import fold
from analysis.sources.tables.raw_table import CellGrid, check_shape
from attnres_jax.base.errors import UserError

_NOT_SPACE = re.compile(r"\S")


def json_grid(path: Path, text: str) -> CellGrid:
    """Reads a row from each run in the text. Rows are numbered by their position."""
    runs = []
    headers: dict[str, None] = {}
    try:
        documents = _documents(path, text)
        records = _runs_in(path, documents[0]) if len(documents) == 1 else documents
        for number, record in enumerate(records, 1):
            if not isinstance(record, dict):
                raise UserError(f"{path}, row {number}: expected an object, got {str(record)[:40]!r}.")
            runs.append(_flat(record))
            headers |= dict.fromkeys(runs[-1])
            check_shape(path, len(records), len(headers))
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be a table.") from None
    rows = [[run.get(header) for header in headers] for run in runs]
    return CellGrid(dict(enumerate([list(headers), *rows])))


def _documents(path: Path, text: str) -> list[Any]:
    """Returns each top-level value, so that JSON Lines is just the case of several."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_contradictions)
    documents = []
    end = 0
    while start := _NOT_SPACE.search(text, end):
        try:
            document, end = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
        except ValueError as error:
            line = text.count("\n", 0, start.start()) + 1
            raise UserError(f"{path}: {error}, from line {line} on.") from None
        documents.append(document)
        check_shape(path, len(documents), 1)
    return documents


def _without_contradictions(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds an object. Left to themselves, json and pandas would silently keep the last of two losses."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields and fields[key] != value:
            raise ValueError(f"the key '{key}' has two values in one object")
        fields[key] = value
    return fields


def _runs_in(path: Path, document: Any) -> list[Any]:
    """Finds the runs in one JSON value, in the layouts that scripts and pandas write."""
    if _is_list_of(document, list):
        return [dict(zip(map(str, document[0]), row, strict=False)) for row in document[1:]]
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        raise UserError(f"{path} must hold a list of runs.")
    if isinstance(document.get("columns"), list) and _is_list_of(document.get("data"), list):
        return _runs_in(path, [document["columns"], *document["data"]])

    lists_of_runs = {key: value for key, value in document.items() if _is_list_of(value, dict)}
    if len(lists_of_runs) == 1:
        return next(iter(lists_of_runs.values()))
    if lists_of_runs:
        return [{"variant": variant, **run} for variant, runs in lists_of_runs.items() for run in runs]

    members = list(document.values())
    if _is_list_of(members, list) and len({len(column) for column in members}) == 1:
        return _runs_in(path, [list(document), *map(list, zip(*members, strict=True))])
    if not _is_list_of(members, dict):
        return [document]
    # An object of objects holds columns by row number, or runs by name, or is a mere wrapper.
    inner_keys = {key for member in members for key in member}
    if all(key.isdigit() for key in inner_keys):
        check_shape(path, len(inner_keys), len(document))
        columns = pd.DataFrame(document, dtype=object)
        return columns.where(columns.notna(), None).to_dict("records")
    if len(document) > 1:
        return [{"name": name, **run} for name, run in document.items()]
    return _runs_in(path, members[0])


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and len(value) > 0 and all(isinstance(item, kind) for item in value)


def _flat(fields: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns a run's values by dotted header, in lower case, as the runs of one file may spell a key differently."""
    flat: dict[str, Any] = {}
    for key, value in fields.items():
        header = prefix + fold(key)
        if _is_list_of(value, dict):
            value = _by_label(value)
        if isinstance(value, dict):
            flat |= _flat(value, f"{header}.")
        else:
            flat[header] = json.dumps(value) if isinstance(value, list) else value
    return flat


def _by_label(results: list[dict[str, Any]]) -> Any:
    """Turns [{"split": "val", "loss": 2.5}] into {"val": {"loss": 2.5}}, if such labels tell the entries apart."""
    labelled = {}
    for result in results:
        texts = {key: [value] for key, value in result.items() if isinstance(value, str) and fold(key) != "loss"}
        texts = texts or {key: value for key, value in result.items() if _is_list_of(value, str)}
        label = " ".join(text for of_key in texts.values() for text in of_key)
        labelled[label] = {key: value for key, value in result.items() if key not in texts}
    if len(labelled) < len(results):
        return results
    return results[0] if list(labelled) == [""] else labelled
