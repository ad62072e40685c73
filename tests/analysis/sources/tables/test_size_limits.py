"""Tables past a limit are refused before they take much time or memory."""

import io
import json
import time
import zipfile

import openpyxl
import pytest

import analysis
from analysis.sources.tables.raw_table import MAX_BYTES, MAX_COLUMNS, MAX_ROWS, MAX_VARIANTS
from attnres_jax import UserError
from tests.analysis.sources.support import select_from

CPU_SECONDS = 10
HEADER = ["variant", "flops", "loss"]
RUNS = [["prenorm", 1e18, 3.0], ["prenorm", 1e19, 2.5], ["prenorm", 1e20, 2.2]]


def as_csv(header, row, rows):
    return (",".join(header) + "\n" + (row + "\n") * rows).encode()


def with_more_headers(count):
    return [*HEADER, *(f"c{index}" for index in range(count - len(HEADER)))]


def workbook(more_rows="", after_the_rows="", second_sheet=False):
    """Returns a workbook of `RUNS` with more XML. It is added to the only sheet, or to a second one of a log."""
    book = openpyxl.Workbook()
    for row in [HEADER, *RUNS]:
        book.active.append(row)
    if second_sheet:
        book.create_sheet("log").append(["time", "message"])
    plain = io.BytesIO()
    book.save(plain)
    changed = io.BytesIO()
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(changed, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            content = source.read(name)
            if name.endswith(f"sheet{len(book.worksheets)}.xml"):
                content = content.replace(b"</sheetData>", f"{more_rows}</sheetData>{after_the_rows}".encode())
            target.writestr(name, content)
    return changed.getvalue()


def rows_of_one_value(count):
    return "<row><c><v>1</v></c><c><v>2</v></c></row>" * count


PAST_A_LIMIT = {
    "columns.csv": (lambda: as_csv(with_more_headers(100_000), "a" + ",1" * 99_999, 20), "5,000 columns"),
    "short_rows.csv": (lambda: as_csv(with_more_headers(4_994), "a,1,2", 99_000), "20,000,000 cells"),
    "rows.csv": (lambda: as_csv(HEADER, "a,1,2", 2 * MAX_ROWS), "100,000 rows"),
    "one_row_too_many.csv": (lambda: as_csv(HEADER, "a,1,2", MAX_ROWS + 1), "100,000 rows"),
    "empty_lines.csv": (lambda: b"\n" * 10_000_000 + as_csv(HEADER, "a,1,2", 3), "100,000 rows"),
    "columns.md": (lambda: ("|a" * 10_000 + "|\n" + "|-" * 10_000 + "|\n").encode(), "5,000 columns"),
    "rows.xlsx": (lambda: workbook(rows_of_one_value(880_000)), "100,000 rows"),
    "far_row.xlsx": (lambda: workbook('<row r="4000000000"><c><v>1</v></c></row>'), "100,000 rows"),
    "formatted.xlsx": (lambda: workbook('<row><c r="XFD5" s="0"/></row>' * 50_000), "20,000,000 cells"),
    "unpacked.xlsx": (lambda: workbook(" " * MAX_BYTES), "50 MB when unpacked"),
    "rows.json": (lambda: json.dumps([{}] * (MAX_ROWS + 1)).encode(), "100,000 rows"),
    "columns.json": (lambda: json.dumps([dict.fromkeys(range(MAX_COLUMNS + 1), 1)]).encode(), "5,000 columns"),
    "sparse.json": (
        lambda: json.dumps(
            {f"c{one}": dict.fromkeys(range(20 * one, 20 * one + 20), 1) for one in range(4000)}
        ).encode(),
        "20,000,000 cells",
    ),
    "variants.csv": (
        lambda: "\n".join(
            ["variant,params,tokens,loss", *(f"v{one},{one}e6,1e9,2" for one in range(1, 5000))]
        ).encode(),
        f"limit of {MAX_VARIANTS}",
    ),
}
QUICK = ("rows.csv", "columns.json", "rows.json")


def assert_refused_quickly(path, limit):
    started = time.process_time()
    with pytest.raises(UserError, match=limit):
        analysis.fit(path)
    assert time.process_time() - started < CPU_SECONDS


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in PAST_A_LIMIT]
)
def test_a_table_past_a_limit_is_refused_quickly(tmp_path, name):
    make, limit = PAST_A_LIMIT[name]
    (tmp_path / name).write_bytes(make())
    assert_refused_quickly(tmp_path / name, limit)


def test_a_record_of_two_gigabytes_is_refused_unread(tmp_path):
    with (tmp_path / "runs.jsonl").open("wb") as file:
        file.write(b'{"loss": "')
        file.truncate(2 * 2**30)
    assert_refused_quickly(tmp_path / "runs.jsonl", "50 MB")


def test_a_vast_merged_range_costs_nothing(tmp_path):
    merged = '<mergeCells><mergeCell ref="E1:Z1048576"/></mergeCells>'
    (tmp_path / "runs.xlsx").write_bytes(workbook(after_the_rows=merged))
    assert list(select_from(tmp_path / "runs.xlsx").runs.loss) == [3.0, 2.5, 2.2]


def test_a_long_sheet_beside_the_table_is_no_obstacle(tmp_path):
    (tmp_path / "runs.xlsx").write_bytes(workbook(rows_of_one_value(2 * MAX_ROWS), second_sheet=True))
    assert list(select_from(tmp_path / "runs.xlsx").runs.loss) == [3.0, 2.5, 2.2]
