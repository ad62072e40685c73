"""The effort of tuning, ties, and the verdict at the neighbours of the chosen values."""

import itertools
import math

import pandas as pd
import pytest

import analysis
from attnres_jax.records.study import RETREAT, ChosenRate
from tests.analysis import invented
from tests.analysis.invented import BLOCK_SIZE, DECAY, PARAMS, QUERIES
from tests.analysis.report.studies import draw
from tests.analysis.sources.support import change_study, says, select_from, tables_of
from tests.support.branch_simulation import LAW


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return invented.tuned_study(tmp_path_factory.mktemp("tuned"), gain=1.018)


@pytest.fixture(scope="module")
def result(folder):
    return analysis.fit(folder)


@pytest.fixture(scope="module")
def neighbours(result):
    return {(one["arm"], one["setting"], one["step"]): one for one in result.to_dict()["tuning"]["neighbours"]["block"]}


def test_each_variants_trials_and_compute_are_given_and_unequal_effort_is_named(result):
    flops_of_one_point = 120 * (PARAMS["s"] ** 2 + PARAMS["m"] ** 2)
    effort = result.to_dict()["tuning"]["effort"]
    assert (effort["prenorm"]["trials"], effort["block"]["trials"]) == (12, 22)
    assert effort["block"]["flops"] == pytest.approx(11 * flops_of_one_point)
    assert effort["prenorm"]["settings"] == ["lr", DECAY]
    assert says(result, "prenorm had 12 trial(s), but block had 22")
    assert "It had 22 tuning trials, and the baseline 12." in " ".join(result.summary().split())
    assert says(result, f"The best value of {DECAY} lies on the edge of its grid for: s block, m block")


def test_equal_effort_gets_no_warning(tmp_path):
    assert not says(analysis.fit(invented.tuned_study(tmp_path, variants=("block", "full")), baseline="full"), "effort")


def test_a_neighbour_differs_in_one_setting_by_one_step(neighbours):
    changes = {key: one["loss_change"] for key, one in neighbours.items() if key[0] == "block"}
    assert changes == {
        ("block", "lr", "lower"): pytest.approx(0.05),
        ("block", "lr", "higher"): None,
        ("block", DECAY, "lower"): pytest.approx(0.003),
        ("block", QUERIES, "lower"): pytest.approx(0.006),
        ("block", QUERIES, "higher"): pytest.approx(0.04),
        ("block", BLOCK_SIZE, "lower"): pytest.approx(0.005),
        ("block", BLOCK_SIZE, "null"): pytest.approx(0.001),
    }
    assert neighbours["block", "lr", "higher"]["diverged"] == 2
    assert neighbours["block", "lr", "lower"]["values"] == ["0.01"]


def test_a_tie_is_a_loss_of_less_than_the_deviation_between_seeds(neighbours, folder):
    assert {key[1:] for key, one in neighbours.items() if one["ties"]} == {(DECAY, "lower"), (BLOCK_SIZE, "null")}
    with_one_seed = analysis.fit(folder, where="seed == 0").to_dict()["tuning"]["neighbours"]["block"]
    assert {one["ties"] for one in with_one_seed} == {None}


def test_the_multiplier_moves_by_the_compute_that_the_loss_is_worth(result, neighbours):
    def fall_per_log_compute(params):
        by_params = LAW["alpha"] * LAW["A"] / params ** LAW["alpha"]
        return (by_params + LAW["beta"] * LAW["B"] / (20 * params) ** LAW["beta"]) / 2

    per_nat = (1 / fall_per_log_compute(PARAMS["s"]) + 1 / fall_per_log_compute(PARAMS["m"])) / 2
    headline = result.multipliers.value["block"]
    for key, nats in {("block", "lr", "lower"): -0.05, ("prenorm", "lr", "higher"): 0.03}.items():
        assert math.log(neighbours[key]["multiplier"]["value"] / headline) == pytest.approx(nats * per_nat, rel=0.01)
    assert neighbours["block", "lr", "lower"]["verdict"] == "worse"


def test_a_tie_that_would_change_the_verdict_is_named(result):
    assert result.multipliers.verdict["block"] == "better"
    (warning,) = [warning for warning in result.warnings if "hangs on a tie" in warning]
    assert warning.endswith(f"It would be inconclusive if block had {DECAY} 0.1.")


def with_blown_up_runs(study, folder, seeds, factor):
    """Writes the study's tables with Block's losses at size m raised in its first seeds. Returns that size's losses."""
    table = tables_of(study, folder) / "results.csv"
    runs = pd.read_csv(table, dtype=str, keep_default_na=False).astype({"loss": float, "seed": int})
    is_cell = (runs.variant == "block") & (runs["size"] == "m")
    assert sorted(runs.seed[is_cell]) == [0, 1, 2]
    runs.loc[is_cell & (runs.seed < seeds), "loss"] *= factor
    runs.to_csv(table, index=False)
    return runs.loss[is_cell]


def test_an_unstable_variants_scatter_makes_ties_only_of_its_own_trials(folder, neighbours, tmp_path):
    with_blown_up_runs(folder, tmp_path, seeds=1, factor=1.5)
    found = analysis.fit(tmp_path).to_dict()["tuning"]["neighbours"]["block"]
    ties = {(one["arm"], one["setting"], one["step"]): one["ties"] for one in found}
    assert (neighbours["block", "lr", "lower"]["ties"], ties["block", "lr", "lower"]) == (0, 1)
    assert (neighbours["prenorm", "lr", "higher"]["ties"], ties["prenorm", "lr", "higher"]) == (0, 0)


@pytest.mark.parametrize(("factor", "unstable_seeds", "is_named"), [(1.3, 3, True), (1.3, 1, False), (1.05, 3, False)])
def test_a_winning_trial_that_most_reported_runs_fall_far_short_of_is_named(
    folder, tmp_path, factor, unstable_seeds, is_named
):
    losses = with_blown_up_runs(folder, tmp_path, unstable_seeds, factor)
    named = [warning for warning in analysis.fit(tmp_path).warnings if "winning trial" in warning]
    assert len(named) == is_named
    assert all(warning.startswith("block: at m ") for warning in named)
    assert all(f"a median of {losses.median():.4f}." in warning for warning in named)


def test_without_a_law_the_gap_moves(folder):
    found = analysis.fit(folder, where="size == s").to_dict()
    (gap,) = found["gaps"]["block"]
    lower_rate = found["tuning"]["neighbours"]["block"][0]
    assert (lower_rate["gap"], lower_rate["verdict"]) == (pytest.approx(gap["value"] + 0.05), "worse")


def test_tuned_settings_are_no_unfair_difference_unless_a_variant_set_them_itself(result, tmp_path):
    assert {one["setting"]: one["is_tuned"] for one in result.to_dict()["differences"]["block"]} == dict.fromkeys(
        ["lr", DECAY, QUERIES], True
    )
    assert not says(result, "also differs")
    pinned = invented.tuned_study(tmp_path, own_settings={"block": {"optimizer": {"weight_decay": 0.3}}})
    unfair = [one.setting for one in select_from(pinned).differences("prenorm", "block") if not one.is_tuned]
    assert unfair == [DECAY]


def test_the_tables_have_a_column_for_each_tuned_key_and_give_the_same_result(folder, result, tmp_path):
    tables = tables_of(folder, tmp_path)
    trials = pd.read_csv(tables / "tuning.csv", keep_default_na=False)
    assert set(trials[trials.variant == "block"][BLOCK_SIZE]) == {"2", "4", "null"}
    assert set(trials[QUERIES]) == {0.01, 0.1, 1}
    assert analysis.fit(tables).to_dict() == result.to_dict()
    assert analysis.fit(tables / "results.csv").to_dict()["differences"] == result.to_dict()["differences"]


def confirmed_study(folder):
    """PreNorm's winner at size s had a further seed, which adds 0.1. At size m a reported run of Block collapsed."""
    study = invented.InventedStudy(folder)
    for variant, model in itertools.product(invented.SEED_NOISE, PARAMS):
        settings = {QUERIES: 0.1} if variant == "block" else {}
        basis = "tuned" if model in ("s", "m") else "fitted"
        study.choices.append(ChosenRate(size=model, variant=variant, lr=0.01, basis=basis, settings=settings))
        for seed in range(3):
            study.add(variant, model, seed, invented.planted_loss(variant, model, seed), settings=settings)
    for seed, lr, loss in [(1000, 0.01, 3.0), (1000, 0.005, 3.05), (1001, 0.01, 3.1)]:
        study.add("prenorm", "s", seed, loss, lr=lr, is_trial=True)
    study.add("block", "m", 0, math.inf, lr=0.02, settings={QUERIES: 0.1}, is_trial=True)
    study.trials[-1] = study.trials[-1].model_copy(update={"searched": RETREAT})
    return study.write(tuning={"protocol": "equal", "settings": {}})


@pytest.mark.parametrize("from_tables", [False, True])
def test_the_answer_names_untuned_sizes_retreats_and_declared_settings(tmp_path, from_tables):
    folder = confirmed_study(tmp_path / "study")
    (tmp_path / "tables").mkdir()
    result = analysis.fit(tables_of(folder, tmp_path / "tables") if from_tables else folder)
    text = " ".join(result.summary().split())
    assert "No trial was trained at l and xl: the values there were carried from the tuned sizes." in text
    assert "At m, 1 run of Block AttnRes collapsed or diverged, so all its seeds" in text
    found = result.to_dict()
    assert [(one["setting"], one["is_tuned"]) for one in found["differences"]["block"]] == [(QUERIES, True)]
    (lower_rate,) = found["tuning"]["neighbours"]["block"]
    assert lower_rate["loss_change"] == pytest.approx(0.05)


def test_a_neighbour_that_beat_the_predicted_rate_is_named(sample_study):
    choice = {"size": "long", "variant": "block", "lr": 0.5, "basis": "tuned", "predicted_lr": 0.25}
    change_study(sample_study, learning_rates=[choice])
    assert says(analysis.fit(sample_study), "A neighbour beat the LR that the smaller sizes predicted for: long block")


def test_a_settings_figure_runs_through_the_chosen_values(result):
    panel = draw(result, "trials_of_optimizer_weight_decay").axes[0]
    line, ring, _ = panel.lines[:3]
    assert [label.get_text() for label in panel.get_xticklabels()] == ["0", "0.1", "0.3"]
    assert list(line.get_ydata() - ring.get_ydata()) == pytest.approx([0.02, 0.003, 0])
    assert panel.collections[0].get_segments()[0][0, 1] == pytest.approx(ring.get_ydata()[0] + 0.004)


@pytest.mark.slow
def test_a_report_has_a_figure_for_each_tuned_setting_and_drops_those_of_an_earlier_one(result, tmp_path):
    result.save(tmp_path)
    assert len(list(tmp_path.glob("trials_of_*.pdf"))) == 3
    assert list(pd.read_csv(tmp_path / "effort.csv").trials) == [12, 22]
    assert len(pd.read_csv(tmp_path / "neighbours.csv")) == 11
    analysis.fit("paper", where="variant == prenorm").save(tmp_path)
    assert [*tmp_path.glob("trials_of_*"), *tmp_path.glob("effort.csv")] == []


@pytest.mark.parametrize(("mistuned", "gain", "verdict"), [("block", 0.5, "worse"), ("prenorm", 2, "better")])
def test_no_verdict_goes_against_a_variant_that_tuning_failed(tmp_path, mistuned, gain, verdict):
    tables = tables_of(invented.tuned_study(tmp_path / "study", gain), tmp_path / "tables")
    assert analysis.fit(tables).multipliers.verdict["block"] == verdict
    trials = pd.read_csv(tables / "tuning.csv", dtype=str)
    trials["loss"] = trials.loss.astype(float) * trials.variant.map({mistuned: 0.8}).fillna(1)
    trials.to_csv(tables / "tuning.csv", index=False)
    found = analysis.fit(tables).to_dict()
    assert found["multipliers"]["block"]["verdict"] == "inconclusive"
    assert {gap["verdict"] for gap in found["gaps"]["block"]} == {"inconclusive"}
