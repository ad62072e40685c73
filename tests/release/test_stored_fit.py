"""The stored study still gives the stored fit: every key and every number, but for those listed here."""

import json

import pytest

import analysis
from analysis.compare.record import FitRecord
from tests.support.helpers import SAMPLES

# The release read `at` off two separately fitted laws, which disagrees with the pooled value wherever a law fits
# badly. It is read off the line through the multipliers by size.
CORRECTED = {
    "multipliers.block.at.value": 0.969,
    "multipliers.block.at.low": 0.643,
    "multipliers.block.at.high": 1.462,
}


def leaves(value, path=""):
    """Returns each number, text and null under its dotted path. A list also gives its length."""
    if not isinstance(value, dict | list):
        return {path.removeprefix("."): value}
    found = {f"{path}.length".removeprefix("."): len(value)} if isinstance(value, list) else {}
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        found |= leaves(item, f"{path}.{key}")
    return found


@pytest.mark.parametrize("source", ["study", "study/results.csv"])
def test_the_records_and_the_results_table_give_the_whole_stored_fit(source):
    stored = leaves(json.loads((SAMPLES / "fit.json").read_text()))
    found = leaves(analysis.fit(SAMPLES / source).to_dict())
    # The stored runs do not record the conditions of their timing.
    in_time = {path for path in stored if ".wall_clock." in path}
    assert found["multipliers.block.wall_clock"] is None
    for path in stored.keys() - CORRECTED.keys() - in_time:
        is_number = isinstance(stored[path], float)
        assert found[path] == (pytest.approx(stored[path], rel=1e-6, abs=0) if is_number else stored[path]), path
    assert {path: found[path] for path in CORRECTED} == pytest.approx(CORRECTED, abs=5e-4)


def test_the_stored_fit_opens_as_a_record_and_is_written_back_as_it_was():
    assert FitRecord.read(SAMPLES).to_stored_json() == json.loads((SAMPLES / "fit.json").read_text())
