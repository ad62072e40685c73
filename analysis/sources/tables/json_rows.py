"""JSON and JSON Lines as a grid. Nested keys become dotted headers."""

import json
import re
from pathlib import Path
from typing import Any

from analysis.sources.tables.sheet import MAX_COLUMNS, MAX_ROWS, Grid, Row, too_large
from attnres_jax.records import UserError

_MAX_CELLS = 20_000_000
_SPACE = re.compile(r"\s*")


def json_grid(path: Path, text: str) -> Grid:
    try:
        documents = _documents(path, text)
        numbered = documents if len(documents) > 1 else list(enumerate(_records(path, documents[0][1]), 1))
        for number, record in numbered:
            if not isinstance(record, dict):
                raise UserError(f"{path}, row {number}: expected an object, got {str(record)[:40]!r}.")
        flat = [(number, _flatten(record)) for number, record in numbered]
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be a table.") from None
    header = list(dict.fromkeys(key for _, record in flat for key in record))
    if len(header) > MAX_COLUMNS or len(header) * len(flat) > _MAX_CELLS:
        raise too_large(path, f"{MAX_COLUMNS:,} columns or {_MAX_CELLS:,} cells")
    return Grid("", [Row(0, header), *(Row(n, [record.get(key) for key in header]) for n, record in flat)])


def _documents(path: Path, text: str) -> list[tuple[int, Any]]:
    """Each top-level value with its line, so JSON Lines is just the case of several."""

    def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        record: dict[str, Any] = {}
        for key, value in pairs:
            if key in record and record[key] != value:
                raise UserError(f"{path}: the key '{key}' has two values in one object, from line {line} on.")
            record[key] = value
        return record

    decoder = json.JSONDecoder(object_pairs_hook=unique_keys)
    documents: list[tuple[int, Any]] = []
    line, counted, position = 1, 0, 0
    while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
        documents.append((line, value))
        if len(documents) > MAX_ROWS:
            raise too_large(path, f"{MAX_ROWS:,} rows")
    return documents


def _records(path: Path, value: Any) -> list[Any]:
    """Accepts a list of records, alone or under a key; lists by variant; and the layouts of pandas."""
    if isinstance(value, dict) and isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        value = [value["columns"], *value["data"]]
    if isinstance(value, list):
        if value and all(isinstance(row, list) for row in value):
            return [dict(zip(map(str, value[0]), row, strict=False)) for row in value[1:]]
        return value
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a list of runs.")
    lists = {key: rows for key, rows in value.items() if rows and _all(rows, list, dict)}
    if len(lists) == 1:
        return next(iter(lists.values()))
    if lists:
        return [{"variant": key, **row} for key, rows in lists.items() for row in rows]
    if _all(value, dict, list) and len({len(column) for column in value.values()}) == 1:
        return [dict(zip(value, cells, strict=True)) for cells in zip(*value.values(), strict=True)]
    if _all(value, dict, dict):
        inner = list(dict.fromkeys(key for column in value.values() for key in column))
        if all(key.isdigit() for key in inner):
            return [{header: column.get(key) for header, column in value.items()} for key in inner]
        if len(value) > 1:
            return [{"name": key, **record} for key, record in value.items()]
        return _records(path, next(iter(value.values())))
    return [value]


def _all(container: Any, outer: type, inner: type) -> bool:
    items = container.values() if isinstance(container, dict) else container
    return isinstance(container, outer) and bool(container) and all(isinstance(item, inner) for item in items)


def _flatten(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in record.items():
        name = prefix + key.strip().casefold()  # Records of one file may spell a key differently.
        flat |= _flatten(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat
