"""The sentences that open the terminal's text and the page."""

import re

import pandas as pd
import pytest

import analysis
from tests.analysis.report import studies
from tests.analysis.report.studies import CASES
from tests.support.simulation import exact

NUMBER = r"([-+]?\d+\.\d+)"


def paragraphs(result):
    return [" ".join(paragraph.split()) for paragraph in result.summary().split("\n\n")]


def numbers(pattern, text):
    found = re.search(pattern.replace("#", NUMBER), text)
    assert found, text
    return [float(number) for number in found.groups()]


def test_each_variant_gets_its_multiplier_its_interval_and_what_they_rest_on(paper):
    names = {"block": "Block AttnRes", "full": "Full AttnRes", "mhc_lite": "mHC-lite"}
    for (variant, name), text in zip(names.items(), paragraphs(paper), strict=False):
        said = numbers(rf"^{name} is better than PreNorm: its compute multiplier is # \(95% interval # to #\)", text)
        assert said == pytest.approx(paper.multipliers.loc[variant, ["value", "low", "high"]].tolist(), abs=5e-4)
        assert "rests on 5 sizes with 1 seed each" in text


@pytest.mark.parametrize(
    ("multiplier", "meaning"),
    [
        (1.25, "is better than PreNorm: .* so PreNorm needs 25% more FLOPs"),
        (0.8, "is worse than PreNorm: .* so PreNorm reaches the same loss with 20% fewer FLOPs"),
    ],
)
def test_the_multiplier_is_put_in_plain_words(multiplier, meaning, tmp_path):
    assert re.search(meaning, paragraphs(studies.fit(exact(multiplier), tmp_path))[0])


def test_an_open_case_says_what_would_settle_it():
    result = analysis.fit(CASES / "lucky_size_means.csv")
    text = paragraphs(result)[0]
    assert "is inconclusive" in text and "more FLOPs" not in text and "fewer FLOPs" not in text
    assert f"About {result.multipliers.seeds_needed.iloc[0]} seeds per size would settle it" in text


@pytest.mark.parametrize("case", ["paired_by_tokens.csv", "one_blown.csv"])
def test_more_runs_are_not_advised_where_a_trend_or_an_outlier_keeps_the_case_open(case):
    text = paragraphs(analysis.fit(CASES / case))[0]
    assert "is inconclusive" in text and "settle" not in text


def test_a_trend_is_named_with_its_direction():
    text = paragraphs(analysis.fit(CASES / "fading_gain.csv"))[0]
    assert "is better than" in text and "holds at every size" in text
    smallest, largest = numbers(r"falls with size, from # .* at the smallest to # .* at the largest", text)
    assert (smallest, largest) == pytest.approx((1.8, 1.06), abs=0.15)
    assert "trend" not in paragraphs(analysis.fit(CASES / "blown_up_clean.csv"))[0]


def test_an_outlier_is_named_and_the_result_is_given_with_and_without_it():
    result = analysis.fit(CASES / "blown_up_seed.csv")
    text = paragraphs(result)[0]
    runs = pd.read_csv(CASES / "blown_up_seed.csv")
    assert f"1 outlier (row {runs.loss.idxmax() + 2})" in text
    with_it, without_it = numbers(r"multiplier is # .* without which the multiplier is #", text)
    assert with_it == pytest.approx(result.multipliers.value.iloc[0], abs=5e-4)
    assert without_it == pytest.approx(1.269, abs=0.03)


def test_the_verdict_names_the_other_settings_in_which_the_arms_differ(tmp_path):
    runs = studies.ladder(["prenorm", "block", "full"])
    runs["optimizer"] = runs.variant.map({"prenorm": "adamw", "block": "muon", "full": "adamw"})
    block, full = paragraphs(studies.fit(runs, tmp_path))[:2]
    assert "The two also differ in optimizer (muon against adamw)" in block
    assert "differ" not in full


def test_a_verdict_that_the_number_of_variants_takes_away_is_explained(tmp_path):
    gains = [1 + 0.015 * step for step in range(11)]
    result = studies.fit(studies.ladder(studies.TWENTY_ONE[:11], gains=gains), tmp_path)
    rows = result.multipliers
    is_taken_away = (rows.verdict == "inconclusive") & ((rows.low > 1) | (rows.high < 1))
    assert is_taken_away.any()
    explained = ["Allowing for 10 variants widens the interval" in text for text in paragraphs(result)[:10]]
    assert explained == is_taken_away.tolist()


def test_one_size_gives_its_gap_and_why_there_is_no_law():
    first, second = paragraphs(analysis.fit(CASES / "one_size.csv"))[:2]
    assert "has a lower loss than" in first
    assert "-0.0220 nats (95% interval -0.0344 to -0.0096)" in first
    assert second.startswith("There is no scaling law")


def test_single_runs_give_their_gaps_and_no_verdict():
    text = paragraphs(analysis.fit(CASES / "params_only.md", perplexity=True))[0]
    assert "has no verdict" in text and "other seeds" in text
    assert numbers("is # nats at .*, # nats at .* and # nats at", text) == [-0.0371, -0.0335, 0.0148]


def test_checkpoints_of_one_run_get_no_verdict():
    first, second = paragraphs(analysis.fit(CASES / "checkpoints_one_seed.csv"))[:2]
    assert "has no verdict" in first
    assert "checkpoints" in first + second


def test_a_variant_without_a_baseline_gets_its_exponent(tmp_path):
    runs = exact().query("variant == 'block'")
    assert numbers(r"alpha is # \(95% interval", paragraphs(studies.fit(runs, tmp_path))[0]) == [0.057]


def test_a_variant_whose_runs_all_diverged_is_said_to_have_none(tmp_path):
    runs = exact().assign(status=lambda runs: runs.variant.map({"prenorm": "finished", "block": "diverged"}))
    text = paragraphs(studies.fit(runs, tmp_path))[0]
    assert text.startswith("Block AttnRes is unstable: 5 of its 5 runs diverged") and "lost 5 pairs" in text
