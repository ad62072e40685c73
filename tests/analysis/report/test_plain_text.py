import re

import pandas as pd
import pytest
from rich.cells import cell_len
from typer.testing import CliRunner

from sweeps.cli import app
from tests.analysis.report import studies
from tests.analysis.report.printed import read_tables
from tests.support.helpers import ROOT


def widest_line(text):
    return max(cell_len(line) for line in text.splitlines())


def test_twenty_one_variants_fit_100_columns_and_lose_no_number(twenty_one):
    assert widest_line(repr(twenty_one)) <= 100
    by_size = read_tables(twenty_one.summary())["Compute multiplier by size"]
    assert by_size.shape == (5, 20)
    for size in twenty_one.to_dict()["multipliers"][studies.LONG_NAME]["per_size"]:
        expected = "{value:.3f} ({low:.3f} to {high:.3f})".format(**size)
        assert by_size.loc[size["size"], studies.LONG_NAME] == expected


def test_long_and_wide_names_fit_100_columns(tmp_path):
    runs = studies.ladder(["prenorm", "x" * 300, "\N{CJK UNIFIED IDEOGRAPH-6B8B}" * 70], sizes=3, seeds=2)
    runs["size"] += "_" * 120
    runs.loc[0, "loss"] = None  # This gives warnings that hold the names.
    assert widest_line(repr(studies.fit(runs, tmp_path))) <= 100


def test_names_stay_text(awkward):
    assert [name for name in studies.AWKWARD_NAMES if f"\n{name}" not in awkward.summary()] == []
    text = awkward.summary(names={"block": "a\x1b[2Jb\nc"})
    assert text.startswith(r"a\x1b[2Jb c is better") and "\x1b" not in text


def test_losses_are_compared_on_the_seeds_that_both_arms_have(tmp_path):
    # On all their seeds the means are 2.3 and 2.15, which has the opposite sign.
    runs = pd.DataFrame(
        {"variant": ["prenorm"] * 3 + ["full"] * 2, "seed": [0, 1, 2, 0, 1], "loss": [2.0, 2.1, 2.8, 2.08, 2.22]}
    )
    text = studies.fit(runs.assign(size="a", flops=1e18), tmp_path).summary()
    row = read_tables(text)["Loss against PreNorm"].loc["Full AttnRes"]
    assert row.tolist() == ["a", "2", "2.1500", "2.0500", "+0.1000 (-0.1541 to +0.3541)"]  # t is 12.706.
    assert "2.3000" not in text


def test_the_multiplier_at_a_compute_has_its_interval_and_is_marked_beyond_the_data(tmp_path):
    result = studies.fit(studies.ladder(studies.TWO), tmp_path, at=1e22)
    cell = read_tables(result.summary())["Compute multiplier over PreNorm, in FLOPs"].loc[
        "Block AttnRes", "at 1e+22 FLOPs"
    ]
    shown = re.fullmatch(r"(\S+) \((\S+) to (\S+)\), extrapolated", cell).groups()
    expected = result.multipliers.loc["block", ["at_value", "at_low", "at_high"]].tolist()
    assert [float(number) for number in shown] == pytest.approx(expected, abs=5e-4)


def test_at_equal_flops_the_gaps_and_the_multipliers_agree_on_which_sizes_differ(twenty_one):
    found = twenty_one.to_dict()
    by_gap = [gap["high"] < 0 or gap["low"] > 0 for gaps in found["gaps"].values() for gap in gaps]
    by_size = [size for multiplier in found["multipliers"].values() for size in multiplier["per_size"]]
    assert 0 < sum(by_gap) < len(by_gap)
    assert [size["low"] > 1 or size["high"] < 1 for size in by_size] == by_gap
    assert "Unlike a gap in loss, it charges for extra FLOPs" in twenty_one.summary()


def test_the_command_fits_a_screen_and_verbose_has_the_rest(twenty_one):
    def printed(*options):
        return CliRunner().invoke(app, ["fit", str(ROOT / "experiments/results/ladder"), *options]).output

    assert len(printed().splitlines()) <= 40 and "A neighbour beat the LR" in printed()
    assert "Tuning effort" not in printed() and "Tuning effort" in printed("--verbose")
    assert len(twenty_one.summary(verbose=False).splitlines()) <= 40
