"""Shortcuts for the tests of sources."""

import json

from analysis.sources.reading import read_source
from analysis.sources.selection import select
from analysis.sources.study_folder import read_study, write_results
from analysis.sources.tables.table_options import parse_filters
from tests.support.helpers import ROOT

CASES = ROOT / "tests/analysis/cases"


def select_from(source, where=(), allowed=(), **columns):
    """Reads and selects, without fitting. The selection's warnings include the reader's."""
    runs, filters = read_source(source, columns, {}, parse_filters(where), False)
    selection = select(runs, filters, "full", allowed)
    selection.warnings += runs.warnings
    return selection


def saved(frame, path):
    frame.to_csv(path, index=False)
    return path


def says(result, text):
    return any(text in warning for warning in result.warnings)


def tables_of(study, folder):
    folder.mkdir(exist_ok=True)
    write_results(read_study(study), folder)
    return folder


def change_study(folder, **fields):
    manifest = json.loads((folder / "study.json").read_text())
    manifest.pop("checksum", None)
    (folder / "study.json").write_text(json.dumps(manifest | fields))


def change_run(folder, config=None, **fields):
    result = json.loads((folder / "result.json").read_text())
    result.pop("checksum", None)
    for section, settings in (config or {}).items():
        result["config"][section] |= settings
    (folder / "result.json").write_text(json.dumps(result | fields))


def without_places(result):
    """A lost run has a row in a table, and none in a folder."""
    found = result.to_dict()
    return {**found, "lost_runs": [{**run, "row": None} for run in found["lost_runs"]]}
