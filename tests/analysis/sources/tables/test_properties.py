"""Whatever a table holds, `fit` gives a result or a user error.

`ATTNRES_FUZZ=5000` tries that many fresh examples for each test, in place of a few fixed ones.
"""

import csv
import io
import json
import os

import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import analysis
from attnres_jax import UserError
from tests.analysis import invented
from tests.analysis.sources.support import CASES, tables_of

FUZZ = int(os.environ.get("ATTNRES_FUZZ", "0"))
SETTINGS = settings(
    max_examples=FUZZ or 12, derandomize=not FUZZ, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
SAMPLES = [CASES / name for name in ("bpb.csv", "one_blown.csv", "params_only.md", "z_loss.json", "one_size.csv")]
HEADERS = [
    *("variant", "size", "seed", "params", "tokens", "flops", "loss", "lr", "seconds", "status", "step", "run"),
    *("prenorm", "block", "batch_size", "warmup", "attnres_format", "folder", "horizon", "device", "d", "l", ""),
]
ODD_TEXTS = [
    "",
    "nan",
    "inf",
    "-1",
    "0",
    "1e999",
    "1e-320",
    "1e308",
    "1,234",
    "3M",
    "mean",
    "# x",
    '"',
    "diverged",
    "@",
]
CELLS = st.sampled_from(ODD_TEXTS) | st.sampled_from(["prenorm", "block", 1, 2, 2.5, 1e18, 1e19]) | st.text(max_size=5)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | CELLS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from([*HEADERS, "0"]), inner, max_size=4),
)


def assert_gives_a_result_or_a_user_error(source):
    try:
        result = analysis.fit(source)
    except UserError:
        return
    assert result.summary()
    assert result.methods()
    json.dumps(result.to_dict(), allow_nan=False)


def as_csv(rows):
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()


def as_markdown(rows):
    return "\n".join(
        "|" + "|".join(map(str, row)) + "|" for row in [rows[0], ["--"] * len(rows[0]), *rows[1:]]
    ).encode()


def as_json_lines(rows):
    return "\n".join(json.dumps(dict(zip(rows[0], row, strict=False))) for row in rows[1:]).encode()


def as_workbook(rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append([cell if str(cell).isprintable() else None for cell in row])
    file = io.BytesIO()
    book.save(file)
    return file.getvalue()


def with_other_cells(data, rows):
    """Changes a few cells, and now and then a whole column."""
    for _ in range(data.draw(st.integers(1, 3))):
        column = data.draw(st.integers(0, len(rows[0]) - 1))
        value = data.draw(CELLS)
        for row in data.draw(st.sampled_from([[row] for row in rows]) | st.just(rows[1:])):
            row[column] = value
    return rows


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


@SETTINGS
@given(st.data(), st.sampled_from([as_csv, as_markdown, as_json_lines, as_workbook]))
def test_a_ladder_with_odd_cells_and_columns(folder, data, encode):
    more_headers = data.draw(st.lists(st.sampled_from(HEADERS), max_size=2))
    rows = [["variant", "seed", "params", "tokens", "loss", *more_headers]]
    for size in range(1, data.draw(st.integers(2, 5))):
        for number, (variant, seed) in enumerate([("prenorm", 0), ("prenorm", 1), ("block", 0), ("block", 1)]):
            loss = 4 / size**0.2 - number * size / 100
            rows.append([variant, seed, size * 1e6, size * 2e7, loss, *[number + size] * len(more_headers)])
    (folder / "ladder").write_bytes(encode(with_other_cells(data, rows)))
    assert_gives_a_result_or_a_user_error(folder / "ladder")


@SETTINGS
@given(st.data(), st.sampled_from(SAMPLES))
def test_a_table_with_other_bytes(folder, data, sample):
    content = bytearray(sample.read_bytes())
    for _ in range(data.draw(st.integers(1, 4))):
        start = data.draw(st.integers(0, len(content)))
        content[start : start + data.draw(st.integers(0, 20))] = data.draw(st.binary(max_size=4))
    (folder / sample.name).write_bytes(content)
    assert_gives_a_result_or_a_user_error(folder / sample.name)


@SETTINGS
@given(JSON_VALUES)
def test_any_json(folder, value):
    (folder / "any.json").write_text(json.dumps(value))
    assert_gives_a_result_or_a_user_error(folder / "any.json")


@pytest.fixture(scope="module")
def own_tables(tmp_path_factory):
    """The rows of each table of a tuned study, and of one with horizons."""
    tuned = invented.tuned_study(tmp_path_factory.mktemp("tuned"))
    branched = invented.branched_study(tmp_path_factory.mktemp("branched"), {10: 1.3, 20: 1.2}, models=("s", "m", "l"))
    return [{path.name: path.read_text() for path in tables_of(one, one).glob("*.csv")} for one in (tuned, branched)]


@pytest.mark.slow
@SETTINGS
@given(st.data())
def test_a_studys_own_tables_with_odd_cells(own_tables, tmp_path_factory, data):
    tables = data.draw(st.sampled_from(own_tables))
    changed = data.draw(st.sampled_from(sorted(tables)))
    folder = tmp_path_factory.mktemp("own")
    for name, text in tables.items():
        rows = list(csv.reader(io.StringIO(text)))
        (folder / name).write_bytes(as_csv(with_other_cells(data, rows) if name == changed else rows))
    assert_gives_a_result_or_a_user_error(folder)
