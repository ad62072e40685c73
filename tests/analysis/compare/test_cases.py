"""Tables of the kinds that mislead a simple estimator, each with its right answer."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import analysis
from sweeps.cli.application import app
from tests.support.helpers import ROOT
from tests.support.simulation import FOUR_DECADES, Situation, as_table, curve_with_a_floor, exact, simulate

CASES = Path(__file__).parents[1] / "cases"


def fit(name, **options):
    return analysis.fit(CASES / name, **options).to_dict()


def fit_table(table, folder, **options):
    table.to_csv(folder / "runs.csv", index=False)
    return analysis.fit(folder / "runs.csv", **options)


def only(by_variant):
    (value,) = by_variant.values()
    return value


def interval(estimate):
    return [estimate[key] for key in ("value", "low", "high")]


def by_size(multiplier):
    return [size["value"] for size in multiplier["per_size"]]


def is_noted(found, *parts):
    return not is_warned(found, *parts) and any(all(part in note for part in parts) for note in found["notes"])


def is_warned(found, *parts):
    return any(all(part in warning for part in parts) for warning in found["warnings"])


def test_checkpoints_of_one_run_per_arm_give_no_verdict():
    found = fit("checkpoints_one_seed.csv")
    assert found["multipliers"] == {}
    assert [(gap["low"], gap["verdict"]) for gap in only(found["gaps"])] == [(None, "inconclusive")]
    assert found["fits"]["baseline"]["intervals"]["alpha"] == [None, None]
    assert is_warned(found, "checkpoints of one run per variant", "no verdict")


def test_size_means_that_agree_by_chance_do_not_narrow_the_interval():
    multiplier = only(fit("lucky_size_means.csv")["multipliers"])
    assert interval(multiplier) == pytest.approx([0.944, 0.877, 1.016], abs=1e-3)
    assert multiplier["verdict"] == "inconclusive"


def test_two_arms_on_one_curve_with_a_floor_do_not_cross():
    multiplier = only(fit("floor_false_cross.csv")["multipliers"])
    assert by_size(multiplier) == pytest.approx([1] * 5, abs=0.005)
    assert multiplier["verdict"] == "inconclusive"


def test_a_constant_gain_above_a_floor_is_constant_by_size_and_at_any_compute():
    multiplier = only(fit("floor_constant_gain.csv", at=1e17)["multipliers"])
    for estimate in [multiplier, multiplier["at"], *multiplier["per_size"]]:
        assert estimate["value"] == pytest.approx(1.25, abs=0.03)
        assert estimate["low"] < 1.25 < estimate["high"]
    assert multiplier["trend"]["sign"] == 0


def test_a_floor_does_not_bias_arms_at_different_sizes(tmp_path):
    quiet = Situation(seeds=1, size_noise=0, run_noise=0, flops=FOUR_DECADES, curve=curve_with_a_floor, overhead=3)
    table = as_table(*quiet.draw(np.random.default_rng(0))).assign(size=lambda rows: rows["size"] + rows.variant)
    assert fit_table(table, tmp_path).multipliers.value.block == pytest.approx(1.25)


def test_a_fading_gain_is_better_and_its_trend_is_named():
    found = fit("fading_gain.csv")
    multiplier = only(found["multipliers"])
    assert [by_size(multiplier)[0], by_size(multiplier)[-1]] == pytest.approx([1.8, 1.06], abs=0.015)
    assert (multiplier["verdict"], multiplier["trend"]["sign"]) == ("better", -1)
    assert is_noted(found, "falls with size")


def test_a_gain_at_every_size_is_better_however_much_it_varies(tmp_path):
    table = simulate(np.random.default_rng(0), np.array([1.05, 3, 1.05, 1.05, 1.05]), 3, 0, run_noise=0.0002)
    multiplier = fit_table(table, tmp_path).multipliers.loc["block"]
    assert multiplier.low < 1
    assert multiplier.verdict == "better"


@pytest.mark.parametrize(
    ("name", "row", "clean"), [("blown_up_seed.csv", "row 17", 1.269), ("one_blown.csv", "row 9", 1.239)]
)
def test_a_blown_up_run_is_named_and_kept_and_the_result_is_also_given_without_it(name, row, clean):
    found = fit(name)
    multiplier = only(found["multipliers"])
    assert [outlier["place"] for outlier in found["outliers"]] == [row]
    assert multiplier["value"] < 1
    assert multiplier["verdict"] == "inconclusive"
    assert multiplier["without_outliers"]["value"] == pytest.approx(clean, rel=0.01)
    assert is_warned(found, "Outlier", row)
    assert is_warned(found, f"{multiplier['without_outliers']['value']:.3f}", "better, without")


def test_the_same_table_without_the_accident_has_no_outlier():
    found = fit("blown_up_clean.csv")
    assert only(found["multipliers"])["value"] == pytest.approx(1.269, abs=1e-3)
    assert found["outliers"] == []


def test_an_outlier_in_the_baseline_is_not_blamed_on_the_variant(tmp_path):
    table = exact()
    table.loc[4, "loss"] *= 1.1
    outliers = fit_table(table, tmp_path).to_dict()["outliers"]
    assert [(outlier["variant"], outlier["size"]) for outlier in outliers] == [("prenorm", "s4")]


def test_isoflop_arms_may_choose_their_own_sizes():
    found = fit("isoflop_other_sizes.csv", form="isoflop")
    assert only(found["multipliers"])["lost_pairs"] == 0
    assert not is_warned(found, "lost")


def test_one_size_gives_its_gap_and_exits_with_0():
    done = CliRunner().invoke(app, ["fit", str(CASES / "one_size.csv"), "--json"])
    assert done.exit_code == 0
    found = json.loads(done.stdout)
    assert (found["fits"], found["multipliers"]) == ({}, {})
    (gap,) = found["gaps"]["attnres"]
    assert interval(gap) == pytest.approx([-0.0220, -0.0344, -0.0096], abs=5e-5)
    assert "no scaling law" in found["no_law"]


def test_a_table_without_tokens_gives_its_gaps():
    found = fit("params_only.md", perplexity=True)
    assert (found["fits"], found["multipliers"]) == ({}, {})
    assert [gap["value"] for gap in only(found["gaps"])] == pytest.approx([-0.0371, -0.0335, 0.0148], abs=5e-5)
    assert "tokens" in found["no_law"]


def test_losses_are_compared_on_the_seeds_that_both_arms_have(tmp_path):
    rows = [("prenorm", 0, 3.00), ("prenorm", 1, 3.02), ("block", 0, 2.99), ("block", 1, 3.01), ("block", 2, 3.05)]
    table = pd.DataFrame(rows, columns=["variant", "seed", "loss"]).assign(flops=1e18)
    findings = fit_table(table, tmp_path)._findings
    assert findings.losses.iloc[0].tolist() == pytest.approx([3.01, 3.00])
    assert findings.comparisons["block"].gaps.value.tolist() == pytest.approx([-0.01])


def test_gaps_and_multipliers_agree_on_which_sizes_differ(tmp_path):
    random = np.random.default_rng(0)
    outcomes = set()
    for _ in range(6):
        found = fit_table(simulate(random, 1.11, seeds=3), tmp_path).to_dict()
        for gap, size in zip(found["gaps"]["block"], found["multipliers"]["block"]["per_size"], strict=True):
            outcomes.add((gap["high"] < 0, size["low"] > 1))
    assert outcomes == {(True, True), (False, False)}


def test_many_variants_raise_the_bar_for_a_verdict(tmp_path):
    table = exact(1.05)
    table.loc[table.variant == "block", "loss"] += np.array([1, -1, 0, -1, 1]) * 0.003
    assert fit_table(table, tmp_path).multipliers.verdict.block == "better"
    twins = [table[table.variant == "prenorm"].assign(variant=f"twin{number}") for number in range(9)]
    found = fit_table(pd.concat([table, *twins]), tmp_path).to_dict()
    assert found["multipliers"]["block"]["verdict"] == "inconclusive"
    assert is_noted(found, "block", "one of 10 variants")


def test_the_verdict_names_what_else_differs(tmp_path):
    table = exact().assign(weight_decay=lambda rows: np.where(rows.variant == "block", 0.1, 0.0))
    found = fit_table(table, tmp_path).to_dict()
    assert [difference["setting"] for difference in found["differences"]["block"]] == ["weight_decay"]
    assert is_warned(found, "block", "also differs", "weight_decay")


def test_the_cpu_study_leaves_block_open_and_says_why_gaps_and_multipliers_part():
    found = analysis.fit(ROOT / "experiments/results/cpu").to_dict()
    block = found["multipliers"]["block"]
    assert block["low"] < 1 < block["high"]
    assert block["verdict"] == "inconclusive"
    assert is_noted(found, "mhc_lite", "disagree", "FLOPs differ")
