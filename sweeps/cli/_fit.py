"""`attnres fit`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import analysis
from analysis.report.tables import tables
from attnres_jax import records
from attnres_jax.base.errors import UserError
from sweeps.cli.output import note, print_json, print_table, warn

REPORT = "report"


def fit(
    source: str, out: str | None, as_json: bool, columns: Sequence[str], units: Sequence[str], **options: Any
) -> int:
    headers: dict[str, list[str]] = {}
    for role, header in _pairs("--column", "ROLE=HEADER", columns):
        if role in headers and role != "loss":
            raise UserError(f"--column names {role} twice.")
        headers.setdefault(role, []).append(header)
    result = analysis.fit(source, columns=headers, units=dict(_pairs("--unit", "ROLE=UNIT", units)), **options)
    folder = records.locate(out) if out else None
    if folder and (folder / records.STUDY).exists():
        folder /= REPORT
    publish(result, folder, as_json)
    return 0


def publish(result: analysis.Analysis, folder: Path | None, as_json: bool = False) -> None:
    page = result.save(folder) if folder else None
    for warning in result.warnings:
        warn(warning)
    if as_json:
        print_json(result.to_dict())
        return
    for table in tables(result._findings):
        print_table(*table)
    note(f"Report: {page}" if page else "Add --out DIR for the report and its figures.")


def _pairs(option: str, shape: str, texts: Sequence[str]) -> list[tuple[str, str]]:
    pairs = [text.partition("=") for text in texts]
    for role, _, value in pairs:
        if not value.strip():
            raise UserError(f"{option} expects {shape}, got '{role}'.")
    return [(role.strip().lower(), value.strip()) for role, _, value in pairs]
