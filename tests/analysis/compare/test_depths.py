"""Studies of depth, with planted losses."""

import numpy as np
import pytest
from scipy import stats

import analysis
from analysis.compare.comparison import Comparison, paired_gaps
from analysis.compare.depths import compare_depths
from attnres_jax.base.errors import UserError
from tests.analysis.report import studies
from tests.analysis.report.printed import read_tables

# The variant helps at 2, 16 and 32 blocks, and beats the baseline's best shape, of 4 blocks, at 16.
LOSSES = {
    "prenorm": {2: 1.70, 4: 1.60, 8: 1.65, 16: 1.70, 32: 1.80},
    "block": {2: 1.66, 4: 1.60, 8: 1.68, 16: 1.55, 32: 1.72},
}
STUDIES = 100
MOST_FALSE = stats.binom.ppf(0.999, STUDIES, 0.05)


@pytest.fixture(scope="module")
def runs():
    runs = studies.shapes(LOSSES)
    # Noise alone would give the shape without a gap a verdict one time in 20.
    at_four = runs[runs.blocks == 4]
    runs.loc[at_four.index, "loss"] += LOSSES["prenorm"][4] - at_four.groupby("variant").loss.transform("mean")
    return runs


@pytest.fixture(scope="module")
def result(runs, tmp_path_factory):
    return studies.fit(runs, tmp_path_factory.mktemp("depth"))


def test_a_variant_helps_from_the_depth_beyond_which_it_always_does(result):
    found = result.to_dict()
    assert [gap["size"] for gap in found["gaps"]["block"]] == ["d2", "d4", "d8", "d16", "d32"]
    assert [gap["verdict"] for gap in found["gaps"]["block"]] == ["better", "inconclusive", "worse", "better", "better"]
    assert found["depths"]["helps_from"] == {"block": "d16"}
    assert "It helps at every depth from 16 blocks on." in " ".join(result.summary().split())
    assert not found["multipliers"]


def test_the_gap_to_the_best_shape_is_a_paired_t_interval(runs, result):
    found = result.to_dict()["depths"]
    assert found["best_shape"] == "d4"
    losses = runs.pivot_table("loss", "seed", ["variant", "size"])
    for gap in found["against_best"]["block"]:
        expected = stats.ttest_rel(losses["block", gap["size"]], losses["prenorm", "d4"]).confidence_interval()
        assert (gap["low"], gap["high"]) == pytest.approx(expected, abs=1e-8)
    verdicts = ["worse", "inconclusive", "worse", "better", "worse"]
    assert [gap["verdict"] for gap in found["against_best"]["block"]] == verdicts
    assert read_tables(result.summary())["Against PreNorm at its best shape, d4"].verdict.tolist() == verdicts


def test_a_win_over_the_best_shape_must_also_be_one_over_a_noisy_second_best(runs, tmp_path):
    runs = runs.copy()
    is_second = (runs.variant == "prenorm") & (runs["size"] == "d8")
    runs.loc[is_second, "loss"] += 0.2 * (-1.0) ** runs.seed[is_second]
    against_best = studies.fit(runs, tmp_path).to_dict()["depths"]["against_best"]["block"]
    (deep,) = [gap for gap in against_best if gap["size"] == "d16"]
    assert deep["high"] < -0.03
    assert deep["verdict"] == "inconclusive"


def test_equal_shapes_rarely_get_a_verdict_although_the_best_was_picked_on_the_same_seeds():
    flat = dict.fromkeys(LOSSES, dict.fromkeys(LOSSES["block"], 1.7))
    with_a_verdict = 0
    helping = 0
    for number in range(STUDIES):
        runs = studies.shapes(flat, number)
        runs = runs.assign(cell=runs["size"], seed=runs.seed.astype(str))
        gaps = paired_gaps(runs[runs.variant == "prenorm"], runs[runs.variant == "block"], 1, "blocks")
        found = compare_depths(runs, "prenorm", {"block": Comparison(gaps)})
        with_a_verdict += any(one.verdict != "inconclusive" for one in found.against_best["block"])
        helping += found.helps_from["block"] is not None
    assert with_a_verdict <= MOST_FALSE
    assert helping <= MOST_FALSE


def test_a_variant_that_diverged_at_the_deepest_shape_helps_from_none(runs, tmp_path):
    is_lost = (runs.variant == "block") & (runs["size"] == "d32")
    runs = runs.assign(loss=runs.loss.mask(is_lost), status=np.where(is_lost, "diverged", "finished"))
    result = studies.fit(runs, tmp_path)
    assert result.to_dict()["depths"]["helps_from"] == {"block": None}
    assert "loss_vs_depth" in result.figures()


def test_one_seed_gives_no_verdict_on_the_depth(runs, tmp_path):
    result = studies.fit(runs[runs.seed == 0], tmp_path)
    assert "helps" not in result.summary()
    assert set(read_tables(result.summary())["Against PreNorm"].verdict) == {"-"}


def test_the_figure_puts_each_loss_at_its_depth(result):
    line = studies.draw(result, "loss_vs_depth").axes[0].lines[0]
    assert dict(line.get_xydata()) == pytest.approx(LOSSES["prenorm"], abs=0.02)


def test_a_table_without_the_depths_is_refused(runs, tmp_path):
    with pytest.raises(UserError, match="column 'blocks'"):
        studies.fit(runs.drop(columns="blocks"), tmp_path)


def test_other_studies_have_no_depths():
    assert analysis.fit("paper").to_dict()["depths"] is None


def test_a_ranking_has_bonferronis_intervals_and_each_variants_cost(tmp_path):
    runs = studies.ladder(["prenorm", "block", "full", "mine"], sizes=1, seeds=5, gains=[1, 1.2, 1.5, 0.7])
    runs["flops"] *= runs.variant.map({"mine": 1.5}).fillna(1)
    result = studies.fit(runs, tmp_path)

    losses = runs.pivot_table("loss", "seed", "variant")
    for variant, (gap,) in result.to_dict()["gaps"].items():
        expected = stats.ttest_rel(losses[variant], losses.prenorm).confidence_interval(1 - 0.05 / 3)
        assert (gap["corrected_low"], gap["corrected_high"]) == pytest.approx(expected, abs=1e-8)
    tables = read_tables(result.summary())
    assert tables["Ranking"].index.tolist() == ["Full AttnRes", "Block AttnRes", "mine"]
    assert tables["Cost of a run"].loc[["Full AttnRes", "mine"], "FLOPs ratio"].tolist() == ["1.00", "1.50"]
