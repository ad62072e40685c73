import itertools
import os
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import analysis
from attnres_jax import UserError
from tests.support.simulation import simulate

LAW = {"E": 1.7, "A": 400.0, "B": 1500.0, "alpha": 0.33, "beta": 0.35}


def fit(tmp_path, frame, **options):
    frame.to_csv(tmp_path / "runs.csv", index=False)
    return analysis.fit(tmp_path / "runs.csv", **options).to_dict()


def law(params, tokens):
    return LAW["E"] + LAW["A"] / params ** LAW["alpha"] + LAW["B"] / tokens ** LAW["beta"]


def best_params(flops):
    return np.exp(optimize.minimize_scalar(lambda x: law(np.exp(x), flops / 6 / np.exp(x)), (15, 25), tol=1e-12).x)


def test_power_agrees_with_scipys_regression(tmp_path):
    runs = simulate(np.random.default_rng(0)).query("variant == 'block'")
    found = fit(tmp_path, runs[["flops", "loss"]])["fits"]["all"]
    x, y = np.log(runs.flops / 8.64e19), np.log(runs.loss)
    line, margin = stats.linregress(x, y), stats.t.ppf(0.975, 3)
    assert found["intervals"]["alpha"] == pytest.approx(-line.slope + margin * line.stderr * np.array([-1, 1]))
    assert found["intervals"]["A"] == pytest.approx(
        np.exp(line.intercept + margin * line.intercept_stderr * np.array([-1, 1]))
    )
    assert [row["residual"] for row in found["residuals"]] == pytest.approx(
        list(runs.loss - np.exp(line.intercept + line.slope * x))
    )
    smaller = np.polyfit(x[:4], y[:4], 1)
    assert found["held_out"]["error"] == pytest.approx(np.exp(np.polyval(smaller, x.iloc[4])) - runs.loss.iloc[4])


def test_floor_agrees_with_curve_fit(tmp_path):
    days = np.geomspace(1e-4, 1e2, 12)
    loss = 1.5 + 0.7 * days**-0.15 + 0.003 * np.random.default_rng(0).normal(size=12)
    found = fit(tmp_path, pd.DataFrame({"flops": days * 8.64e19, "loss": loss}), form="floor")
    values, covariance = optimize.curve_fit(
        lambda c, e, a, alpha: np.log(e + a * c**-alpha), days, np.log(loss), [1, 1, 0.1]
    )
    assert [found["fits"]["all"][name] for name in ("E", "A", "alpha")] == pytest.approx(values, rel=1e-5)
    assert list(found["fits"]["all"]["errors"].values()) == pytest.approx(np.sqrt(np.diag(covariance)), rel=1e-3)
    assert found["warnings"] == []


def test_a_floor_that_is_not_identified_or_on_its_bound_is_flagged(tmp_path):
    paper = analysis.fit("paper", form="floor").to_dict()
    assert paper["fits"]["prenorm"]["E"] == pytest.approx(1.20, abs=0.005)
    assert any(warning.startswith("prenorm: E is not identified") for warning in paper["warnings"])
    bending_down = pd.DataFrame({"flops": np.geomspace(1e18, 1e22, 5), "loss": [3, 2.8, 2.55, 2.25, 1.9]})
    assert any("E sits on its bound" in warning for warning in fit(tmp_path, bending_down, form="floor")["warnings"])


def test_chinchilla_recovers_a_planted_law_despite_an_outlier(tmp_path):
    runs = pd.DataFrame(
        itertools.product(np.geomspace(1e7, 1e10, 6), np.geomspace(1e9, 1e12, 6)), columns=["params", "tokens"]
    )
    runs["loss"] = law(runs.params, runs.tokens)
    runs.loc[14, "loss"] *= 1.3
    found = fit(tmp_path, runs, form="chinchilla", at=1e22)["fits"]["all"]
    assert {name: found[name] for name in LAW} == pytest.approx(LAW, rel=0.02)
    assert found["optimal"]["params"] == pytest.approx(best_params(1e22), rel=0.02)
    assert abs(found["held_out"]["error"]) < 0.002


def dozen_runs():
    sizes = itertools.product(np.geomspace(1e7, 1e9, 4), np.geomspace(1e9, 1e11, 3))
    return pd.DataFrame(sizes, columns=["params", "tokens"])


def test_a_chinchilla_fit_of_a_dozen_noisy_runs_takes_seconds(tmp_path):
    runs = dozen_runs()
    runs["loss"] = law(runs.params, runs.tokens) + 0.02 * np.random.default_rng(0).normal(size=12)
    started = time.process_time()
    found = fit(tmp_path, runs, form="chinchilla")["fits"]["all"]
    assert time.process_time() - started < 10
    assert found["intervals"]["alpha"][0] < LAW["alpha"] < found["intervals"]["alpha"][1]


def test_chinchilla_with_tied_exponents_and_a_pinned_floor(tmp_path):
    runs = dozen_runs()
    runs["loss"] = 1.7 + 400 / runs.params**0.3 + 900 / runs.tokens**0.3
    found = fit(tmp_path, runs, floor=1.7, tie_exponents=True)["fits"]["all"]
    assert [found[name] for name in LAW] == pytest.approx([1.7, 400, 900, 0.3, 0.3], rel=1e-5)
    wrong = fit(tmp_path, runs.assign(loss=law(runs.params, runs.tokens)), floor=1.0, tie_exponents=True)["fits"]["all"]
    assert (wrong["E"], wrong["intervals"]["E"], wrong["beta"]) == (1.0, [None, None], wrong["alpha"])


@pytest.mark.parametrize("options", [{}, {"tie_exponents": True}, {"floor": 1.0}])
def test_the_held_out_size_is_predicted_by_the_same_law_through_the_others(tmp_path, options):
    runs = dozen_runs()
    runs["loss"] = 1.7 + 400 / runs.params**0.3 + 9000 / runs.tokens**0.45
    is_largest = runs.params == runs.params.max()
    others = fit(tmp_path, runs[~is_largest], form="chinchilla", **options)["fits"]["all"]
    largest = runs[is_largest]
    predicted = (
        others["E"] + others["A"] / largest.params ** others["alpha"] + others["B"] / largest.tokens ** others["beta"]
    )
    held_out = fit(tmp_path, runs, form="chinchilla", **options)["fits"]["all"]["held_out"]
    assert held_out["predicted"] == pytest.approx(predicted.mean(), rel=1e-5)


def test_a_pinned_floor_needs_only_three_sizes_and_must_lie_below_them(tmp_path):
    days = np.array([0.01, 1, 100])
    runs = pd.DataFrame({"flops": days * 8.64e19, "loss": 1.5 + 0.7 * days**-0.15})
    found = fit(tmp_path, runs, floor=1.5)["fits"]["all"]
    assert [found[name] for name in ("E", "A", "alpha")] == pytest.approx([1.5, 0.7, 0.15])
    with pytest.raises(UserError, match="below every loss"):
        fit(tmp_path, runs, floor=2)
    with pytest.raises(UserError, match="the form power has no floor"):
        fit(tmp_path, runs, floor=1, form="power")


def isoflop_grid(variant, gain):
    rows = [
        (flops, best_params(flops) * factor) for flops in np.geomspace(1e18, 1e20, 5) for factor in (0.5, 0.8, 1.2, 2)
    ]
    runs = pd.DataFrame(rows, columns=["flops", "params"]).assign(variant=variant)
    return runs.assign(loss=law(runs.params * gain**0.5, runs.flops / 6 / runs.params * gain**0.5))


def test_isoflop_finds_the_allocation_and_compares_the_minima(tmp_path):
    found = fit(tmp_path, pd.concat([isoflop_grid("prenorm", 1), isoflop_grid("block", 1.25)]), form="isoflop", at=1e21)
    base = found["fits"]["prenorm"]
    assert base["params_exponent"] == pytest.approx(LAW["beta"] / (LAW["alpha"] + LAW["beta"]), abs=1e-3)
    assert base["optimal"]["params"] == pytest.approx(best_params(1e21), rel=0.01)
    assert found["multipliers"]["block"]["value"] == pytest.approx(1.25, abs=0.01)


@pytest.mark.parametrize(("factor", "end"), [(4, "smallest"), (2.1, "smallest"), (1 / 4, "largest")])
def test_an_isoflop_grid_that_is_won_at_its_edge_has_no_optimum(tmp_path, factor, end):
    runs = isoflop_grid("prenorm", 1).assign(params=lambda runs: factor * runs.params)
    runs["loss"] = law(runs.params, runs.flops / 6 / runs.params)
    with pytest.raises(UserError, match=f"the optimum lies outside the grid, as the {end} model wins"):
        fit(tmp_path, runs, form="isoflop")


def test_an_isoflop_budget_that_is_won_at_its_edge_is_left_out(tmp_path):
    runs = isoflop_grid("prenorm", 1)
    runs.loc[runs.flops == runs.flops.max(), "params"] *= 30
    runs["loss"] = law(runs.params, runs.flops / 6 / runs.params)
    found = fit(tmp_path, runs, form="isoflop", at=1e21)
    assert found["fits"]["prenorm"]["optimal"]["params"] == pytest.approx(best_params(1e21), rel=0.01)
    assert any("the smallest model wins at 1e+20" in warning for warning in found["warnings"])


def test_a_best_size_that_shrinks_is_not_called_a_loss_that_does_not_fall(tmp_path):
    rows = [
        (flops, 1e8 * (flops / 1e18) ** -0.02 * factor, 3 * (flops / 1e18) ** -0.05 + 0.02 * np.log(factor) ** 2)
        for flops in (1e18, 1e19, 1e20)
        for factor in (0.5, 1, 2)
    ]
    found = fit(tmp_path, pd.DataFrame(rows, columns=["flops", "params", "loss"]).assign(variant="a"), form="isoflop")
    assert found["fits"]["a"]["params_exponent"] == pytest.approx(-0.02)
    assert not any("does not fall" in warning for warning in found["warnings"])


def test_isoflop_pairs_budgets_that_differ_by_a_schemes_overhead(tmp_path):
    costlier = isoflop_grid("block", 1.25).assign(flops=lambda runs: 1.08 * runs.flops)
    found = fit(tmp_path, pd.concat([isoflop_grid("prenorm", 1), costlier]), form="isoflop")["multipliers"]["block"]
    assert found["method"] == "paired by size"
    assert found["value"] == pytest.approx(1.25 / 1.08, abs=0.01)


@pytest.mark.parametrize(("form", "sizes"), [("power", 2), ("floor", 3), ("chinchilla", 5), ("isoflop", 5)])
def test_too_few_sizes_is_a_refusal_however_many_seeds(tmp_path, form, sizes):
    runs = simulate(np.random.default_rng(0), seeds=4).assign(params=lambda rows: rows.flops**0.5 / 30)
    with pytest.raises(UserError, match=f"too few sizes for the form {form}"):
        fit(tmp_path, runs[runs["size"] < f"s{sizes}"], form=form)


def reference(name, **options):
    if "ATTNRES_REFERENCE_DATA" not in os.environ:
        pytest.skip("ATTNRES_REFERENCE_DATA does not name a folder of third-party tables")
    return analysis.fit(Path(os.environ["ATTNRES_REFERENCE_DATA"], name), **options)


def test_epochs_replication_of_chinchilla():
    result = reference("epoch_chinchilla.csv", form="chinchilla", where="loss < 3.44")
    found = result.to_dict()["fits"]["all"]
    assert len(result.runs) == 240
    assert [found[name] for name in ("E", "alpha", "beta")] == pytest.approx([1.8172, 0.3473, 0.3672], abs=1e-4)
    assert [found["A"], found["B"]] == pytest.approx([477.8, 2143], rel=1e-3)
    # Bootstrap errors are random themselves, and those of A and B have long tails.
    assert list(found["errors"].values()) == pytest.approx([0.026, 125, 1293, 0.015, 0.021], rel=0.15)


def test_gadres_nested_json_lines():
    found = reference("gadre_overtraining.jsonl", form="chinchilla", where="dataset_name == 'rpj'").to_dict()["fits"][
        "all"
    ]
    assert [found[name] for name in ("E", "alpha", "beta")] == pytest.approx([1.7202, 0.2431, 0.2730], abs=1e-4)
    with pytest.raises(UserError, match="differ in corpus"):
        reference("gadre_overtraining.jsonl")


def test_llama_3s_isoflops():
    found = reference("llama3_isoflops.csv", form="isoflop", where="condition == raw_loss", at=3.8e25).to_dict()[
        "fits"
    ]["all"]
    assert found["tokens_exponent"] == pytest.approx(0.5368, abs=1e-4)
    assert found["optimal"]["tokens"] == pytest.approx(16.1e12, abs=0.05e12)


def test_marins_export_in_gigaflops():
    result = reference("marin_isoflop_dclm.csv", form="chinchilla")
    assert result.fits.loc["all", ["E", "alpha", "beta"]].tolist() == pytest.approx([2.588, 0.686, 0.405], abs=1e-3)
    assert result.runs.flops.max() == pytest.approx(3e20, rel=1e-3)


@pytest.mark.slow
def test_the_misfitting_table_warns():
    warnings = " ".join(reference("misfitting_final.csv", form="chinchilla").warnings)
    assert "edge of its grid in 43 of 78 cells" in warnings
    assert "alpha is not identified" in warnings


@pytest.mark.slow
def test_gemstones_checkpoints_are_resampled_by_run(tmp_path):
    result = reference("gemstones_checkpoints.jsonl", form="chinchilla", columns={"params": "params_active_precise"})
    by_run = result.fits.loc["all"]
    assert by_run[["E", "alpha", "beta"]].tolist() == pytest.approx([2.143, 0.2929, 0.7129], abs=1e-3)
    low, high = fit(tmp_path, result.runs[["params", "tokens", "loss"]], form="chinchilla")["fits"]["all"]["intervals"][
        "alpha"
    ]
    assert by_run.alpha_high - by_run.alpha_low > 1.5 * (high - low)
