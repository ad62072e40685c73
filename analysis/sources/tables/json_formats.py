"""A grid from JSON or JSON Lines. Nested keys become dotted headers."""

import json
import re
from pathlib import Path
from typing import Any

import pandas as pd

from analysis.sources.tables.limits import check_shape
from analysis.sources.tables.raw_table import Grid, Row
from attnres_jax.base.errors import UserError

_NOT_SPACE = re.compile(r"\S")


def json_grid(path: Path, text: str) -> Grid:
    """Reads a row from each run in the text. Rows are numbered by line in JSON Lines, and by position in JSON."""
    try:
        numbered = _documents(path, text)
        if len(numbered) == 1:
            runs = _runs_in(path, numbered[0][1])
            check_shape(path, len(runs), 1)
            numbered = list(enumerate(runs, 1))
        table = _flat_table(path, numbered)
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be a table.") from None
    rows = [Row(number, cells) for (number, _), cells in zip(numbered, table.to_numpy().tolist(), strict=True)]
    return Grid("", [Row(0, list(table.columns)), *rows])


def _documents(path: Path, text: str) -> list[tuple[int, Any]]:
    """Returns each top-level value with its line, so that JSON Lines is just the case of several."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_contradictions)
    documents: list[tuple[int, Any]] = []
    line = 1
    previous_start = 0
    next_value = _NOT_SPACE.search(text)
    while next_value is not None:
        start = next_value.start()
        line += text.count("\n", previous_start, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
        except ValueError as error:
            raise UserError(f"{path}: {error}, from line {line} on.") from None
        documents.append((line, value))
        check_shape(path, len(documents), 1)
        previous_start = start
        next_value = _NOT_SPACE.search(text, end)
    return documents


def _without_contradictions(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds an object. Left to itself, the decoder would silently keep the last of two losses."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields and fields[key] != value:
            raise ValueError(f"the key '{key}' has two values in one object")
        fields[key] = value
    return fields


def _runs_in(path: Path, document: Any) -> list[Any]:
    """Finds the runs in one JSON value, in the layouts that scripts and pandas write."""
    if _is_list_of(document, list):
        return _under_header(path, document[0], document[1:])
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        raise UserError(f"{path} must hold a list of runs.")
    if isinstance(document.get("columns"), list) and _is_list_of(document.get("data"), list):
        return _under_header(path, document["columns"], document["data"])

    lists_of_runs = {key: value for key, value in document.items() if _is_list_of(value, dict)}
    if len(lists_of_runs) == 1:
        return next(iter(lists_of_runs.values()))
    if lists_of_runs:
        return [{"variant": variant, **run} for variant, runs in lists_of_runs.items() for run in runs]

    members = list(document.values())
    if _is_list_of(members, list) and len({len(column) for column in members}) == 1:
        return _under_header(path, list(document), list(zip(*members, strict=True)))
    if _is_list_of(members, dict):
        return _runs_in_objects(path, document)
    return [document]


def _runs_in_objects(path: Path, document: dict[str, dict[str, Any]]) -> list[Any]:
    """An object of objects holds columns by row number, or runs by name, or is a mere wrapper."""
    inner_keys = list(dict.fromkeys(key for member in document.values() for key in member))
    if all(key.isdigit() for key in inner_keys):
        check_shape(path, len(inner_keys), len(document))
        rows = [[column.get(key) for column in document.values()] for key in inner_keys]
        return _under_header(path, list(document), rows)
    if len(document) > 1:
        return [{"name": name, **run} for name, run in document.items()]
    return _runs_in(path, next(iter(document.values())))


def _under_header(path: Path, header: list[Any], rows: list[Any]) -> list[dict[str, Any]]:
    check_shape(path, len(rows), len(header))
    keys = [str(name) for name in header]
    return [dict(zip(keys, row, strict=False)) for row in rows]


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and len(value) > 0 and all(isinstance(item, kind) for item in value)


def _flat_table(path: Path, numbered: list[tuple[int, Any]]) -> pd.DataFrame:
    headers: dict[str, None] = {}
    runs = []
    for number, run in numbered:
        if not isinstance(run, dict):
            raise UserError(f"{path}, row {number}: expected an object, got {str(run)[:40]!r}.")
        runs.append(_regular(run, "", headers))
        check_shape(path, len(numbered), len(headers))
    table = pd.json_normalize(runs).reindex(columns=list(headers)).astype(object)
    return table.where(table.notna(), None)


def _regular(fields: dict[str, Any], prefix: str, headers: dict[str, None]) -> dict[str, Any]:
    """Prepares a run for flattening, and adds the headers that it will need to `headers`.

    The keys are put in lower case, since the runs of one file may spell a key differently.
    """
    regular = {}
    for key, value in fields.items():
        name = key.strip().casefold()
        if _is_list_of(value, dict):
            value = _by_label(value)
        if isinstance(value, dict):
            regular[name] = _regular(value, f"{prefix}{name}.", headers)
        else:
            regular[name] = value
            headers[prefix + name] = None
    return regular


def _by_label(results: list[dict[str, Any]]) -> Any:
    """Turns [{"split": "val", "loss": 2.5}] into {"val": {"loss": 2.5}}, if such labels tell the entries apart."""
    labelled = {}
    for result in results:
        label = " ".join(value for value in result.values() if isinstance(value, str))
        labelled[label] = {key: value for key, value in result.items() if not isinstance(value, str)}
    if len(labelled) < len(results):
        return results
    return results[0] if list(labelled) == [""] else labelled
