import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize

import analysis
from analysis.compare.multiplier import estimate_multiplier
from attnres_jax import UserError
from tests.support.helpers import attnres
from tests.support.simulation import FLOPS, Situation, exact, simulate


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "runs.csv"

    def fit(frame, **options):
        frame.to_csv(path, index=False)
        return analysis.fit(path, **options).to_dict()

    return fit


def noisy(**design):
    return simulate(np.random.default_rng(1), **design)


def test_fit_paper_gives_the_refit_of_table_2():
    found = json.loads(attnres("fit", "paper", "--json").stdout)
    assert {name: (round(one["A"], 4), round(one["alpha"], 5)) for name, one in found["fits"].items()} == {
        "prenorm": (1.8622, 0.05494),
        "block": (1.8411, 0.05650),
        "full": (1.8354, 0.05583),
        "mhc_lite": (1.8384, 0.05495),
    }
    straight_line = {"block": 1.239, "full": 1.306, "mhc_lite": 1.264}
    assert {name: one["value"] for name, one in found["multipliers"].items()} == pytest.approx(straight_line, rel=0.01)
    assert {one["verdict"] for one in found["multipliers"].values()} == {"better"}


def test_the_papers_sizes_agree_with_inverting_a_floor_law_that_scipy_fits():
    result = analysis.fit("paper")
    baseline, block = (result.runs[result.runs.variant == name] for name in ("prenorm", "block"))
    days = baseline.flops.to_numpy() / 8.64e19
    (floor, scale, alpha), _ = optimize.curve_fit(
        lambda c, e, a, alpha: np.log(e + a * c**-alpha), days, np.log(baseline.loss), [1, 1, 0.1], ftol=1e-14
    )
    to_reach = (floor + scale * days**-alpha) * block.loss.to_numpy() / baseline.loss.to_numpy()
    expected = ((to_reach - floor) / scale) ** (-1 / alpha) / days
    found = result.to_dict()["multipliers"]["block"]
    assert [size["value"] for size in found["per_size"]] == pytest.approx(expected, rel=1e-4)
    assert found["value"] == pytest.approx(np.exp(np.log(expected).mean()), rel=1e-4)


@settings(max_examples=15)
@given(planted=st.floats(0.3, 3), overhead=st.floats(1, 1.5))
def test_a_planted_multiplier_is_recovered_net_of_the_variants_own_cost(fit, planted, overhead):
    study = exact(planted)
    is_block = study.variant == "block"
    study.loc[is_block, "flops"] *= overhead
    found = fit(study)["multipliers"]["block"]
    every = [found["value"], found["at"]["value"], *(size["value"] for size in found["per_size"])]
    assert every == pytest.approx([planted / overhead] * 7, rel=1e-8)


def test_a_variant_against_itself_gives_one(fit):
    base = noisy(seeds=2).query("variant == 'prenorm'")
    found = fit(pd.concat([base, base.assign(variant="twin")]))["multipliers"]["twin"]
    assert [found[key] for key in ("value", "low", "high")] == pytest.approx([1, 1, 1])
    assert found["verdict"] == "inconclusive"


@given(st.integers(0, 10**6))
def test_swapping_the_arms_inverts_a_straight_line_interval(seed):
    one, other = Situation(flops=FLOPS[::2], overhead=1.1).draw(np.random.default_rng(seed))
    forward = estimate_multiplier(one, other).estimate
    backward = estimate_multiplier(other, one).estimate
    assert forward[:3] == pytest.approx((1 / backward.value, 1 / backward.high, 1 / backward.low))


def test_row_order_does_not_matter_and_more_seeds_are_not_more_sizes(fit):
    study = noisy()
    once = fit(study)
    tripled = fit(pd.concat(study.assign(seed=seed) for seed in "abc").sample(frac=1, random_state=0))
    for key in ("value", "low", "high"):
        assert tripled["multipliers"]["block"][key] == pytest.approx(once["multipliers"]["block"][key])
    assert tripled["fits"]["block"]["intervals"]["alpha"] == pytest.approx(once["fits"]["block"]["intervals"]["alpha"])


@pytest.mark.parametrize(("planted", "verdict"), [(1.5, "better"), (0.6, "worse"), (1.0, "inconclusive")])
def test_verdicts(fit, planted, verdict):
    assert fit(noisy(multiplier=planted))["multipliers"]["block"]["verdict"] == verdict


def test_curves_cross_when_the_gap_changes_sign(fit):
    study = noisy(multiplier=1.0, run_noise=0.0005)
    study["loss"] += (study.variant == "block") * 0.02 * np.log(study.flops / 1.3e20)
    assert fit(study)["multipliers"]["block"]["verdict"] == "curves_cross"


def test_the_seeds_asked_for_settle_most_such_studies(fit):
    study = exact(1.05)
    study.loc[study.variant == "block", "loss"] += np.array([1, -1, 0, -1, 1]) * 0.005 * 2**0.5
    seeds = fit(study)["multipliers"]["block"]["seeds_needed"]
    random = np.random.default_rng(0)
    larger_study = Situation(1.05, seeds, size_noise=0)
    verdicts = [estimate_multiplier(*larger_study.draw(random)).verdict for _ in range(300)]
    assert 0.68 < verdicts.count("better") / 300 < 0.92


def test_arms_that_cannot_be_paired_are_named_so(fit):
    base = exact().query("variant == 'prenorm'")
    other_sizes = exact(flops=2 * FLOPS).query("variant == 'block'").assign(size=lambda rows: rows["size"] + "x")
    other_seeds = exact().query("variant == 'block'").assign(seed="7")
    for variant in (other_sizes, other_seeds):
        found = fit(pd.concat([base, variant]))
        assert found["multipliers"]["block"]["value"] == pytest.approx(1.25)
        assert found["multipliers"]["block"]["method"].startswith("unpaired")
        assert any("unpaired" in warning for warning in found["warnings"])


def test_ignoring_the_papers_pairing_widens_its_interval(fit):
    runs = analysis.fit("paper").runs
    found = fit(runs.assign(size=runs["size"] + runs.variant)[["variant", "size", "flops", "loss"]])["multipliers"]
    assert (found["block"]["low"], found["block"]["high"]) == pytest.approx((1.145, 1.341), abs=1e-3)


def test_extrapolation_is_marked_and_widens_the_band(fit):
    inside, outside = (fit(noisy(), at=at)["multipliers"]["block"]["at"] for at in (1e20, 1e22))
    assert (inside["extrapolated"], outside["extrapolated"]) == (False, True)
    assert outside["high"] / outside["low"] > 1.5 * inside["high"] / inside["low"]


def test_the_flop_convention_is_a_choice(fit):
    study = exact().assign(params=1e8, tokens=lambda rows: rows.flops / 6e8)
    study.loc[study.variant == "block", "flops"] *= 1.25
    assert fit(study)["multipliers"]["block"]["value"] == pytest.approx(1.0)
    assert fit(study, convention="6ND")["multipliers"]["block"]["value"] == pytest.approx(1.25)


@pytest.mark.parametrize("how", ["nan", "crashed", "absent"])
def test_a_lost_run_drops_its_pair_and_flags_the_verdict(fit, how):
    study = exact(seeds=2).assign(state="finished")
    study.loc[study.seed == "0", "loss"] *= 1.01  # An unpaired run of this seed would bias the result.
    study.loc[0, ["loss", "state"]] = (np.nan, "finished") if how == "nan" else (9.0, "crashed")
    found = fit(study.drop(index=0) if how == "absent" else study)
    assert found["multipliers"]["block"]["value"] == pytest.approx(1.25, abs=0.01)
    assert found["multipliers"]["block"]["lost_pairs"] == 1
    assert len(found["lost_runs"]) == (how != "absent")
    assert any("lost 1 pair" in warning for warning in found["warnings"])


@pytest.mark.parametrize(
    ("field", "usual", "odd"),
    [
        ("corpus", "c4", "pile"),
        ("tokenizer", "gpt2", "bytes"),
        ("eval_set", "a", "b"),
        ("tokens", 1e9, 2e9),
        ("schedule", "cosine", "wsd"),
        ("warmup", 0.1, 0.2),
    ],
)
def test_an_unfair_comparison_is_refused_by_name_unless_allowed(fit, field, usual, odd):
    study = exact().assign(**{field: usual})
    study.loc[7, field] = odd
    with pytest.raises(UserError, match=f"differ in {field}"):
        fit(study)
    found = fit(study, allow_mismatch=field)
    assert found["multipliers"]["block"]["value"] == pytest.approx(1.25)
    assert any(f"differ in {field}" in warning for warning in found["warnings"])


def test_peak_rates_may_differ_and_trials_are_not_seeds(fit):
    best = exact().drop(columns="seed").assign(lr=lambda rows: np.where(rows.variant == "block", 0.002, 0.001))
    worse = [
        best.assign(lr=best.lr * factor, loss=best.loss + 0.1 * (best.variant == "block") + 0.01) for factor in (0.5, 2)
    ]
    found = fit(pd.concat([*worse, best]))
    assert found["multipliers"]["block"]["value"] == pytest.approx(1.25)
    assert not any("edge" in warning for warning in found["warnings"])


def test_a_loss_that_does_not_fall_has_no_multiplier(fit):
    found = fit(exact().assign(loss=lambda rows: 5 - rows.loss))
    assert (found["multipliers"]["block"]["value"], found["multipliers"]["block"]["verdict"]) == (None, "inconclusive")
