"""`--where`."""

import pytest

from attnres_jax import UserError
from tests.analysis.sources.support import select_from
from tests.analysis.sources.tables.test_read import CLEAN, FRAME, read


@pytest.mark.parametrize(
    ("where", "rows"),
    [
        ("loss < 1.92", 7),
        ("Variant == 'BLOCK'", 4),
        ("params<=296M and variant != block", 3),
        ("flops > 5e19", 6),
        ("`my note` = a", 6),
        ("name ~ BIG", 6),
        ("name !~ 'run-7'", 7),
        ("name ~ '.'", 6),
        ("variant ~ norm", 4),
        ("remark == ''", 7),
        ('remark != ""  and name ~ run', 1),
        ("seconds == ''", 6),
        ("step > 1", 6),
    ],
)
def test_a_filter_keeps_the_rows_that_pass(tmp_path, where, rows):
    table = FRAME.assign(
        **{"my note": list("aaaaaabb")},
        name=[f"run-{index}" + ("-big.v2" if index > 1 else "") for index in range(8)],
        remark=["odd", *[None] * 7],
        seconds=[1, 2, *[None] * 6],
        step=range(8),
    )
    table.to_csv(tmp_path / "runs.csv")
    assert len(select_from(tmp_path / "runs.csv", where=[where]).runs) == rows


@pytest.mark.parametrize(
    "where",
    [
        "__import__('os').getpid()",
        "loss < 1 + 1",
        "loss < 2 or True",
        "loss <",
        "",
        "nope == 1",
        "loss < x",
        "loss < 0",
        "variant ~",
    ],
)
def test_a_filter_is_never_code(tmp_path, where):
    with pytest.raises(UserError, match="--where"):
        read(tmp_path, CLEAN, where=where)
