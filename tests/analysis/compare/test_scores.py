"""Verdicts on further scores. Running this module prints the figures of docs/explanations/statistics.md."""

import itertools

import numpy as np
import pandas as pd
import pytest

import analysis
from analysis.compare.comparison import Comparison, multiplier_in
from analysis.compare.scores import compare_scores
from analysis.sources.run_table import Runs
from attnres_jax import UserError
from attnres_jax.records.scores import Scores
from tests.analysis import invented
from tests.analysis.sources.support import says, tables_of
from tests.support.simulation import SEED, Situation, as_table

QUESTIONS = 400


def task(fingerprint="f", limit=None, chance=0.25, **metrics):
    facts = {"fingerprint": fingerprint, "higher_is_better": ["acc"], "questions": QUESTIONS, "chance": chance}
    return {"metrics": metrics, "num_fewshot": None, "limit": limit, **facts}


def tasks_of(variant, model, seed):
    """Block gains 1.5 on the answers of `sums`, and 5 points there. `riddles` stays at chance, and `flat` is flat."""
    noise = np.roll(invented.SEED_NOISE[variant], list(invented.PARAMS).index(model))[seed]
    is_block = variant == "block"
    accuracy = 0.3 + 0.1 * list(invented.PARAMS).index(model) + 0.05 * is_block + noise
    return {
        "sums": task(acc=accuracy, acc_stderr=0.1, bpb=invented.planted_loss(variant, model, seed, gain=1.5) / 3),
        "riddles": task(acc=0.25 + 0.02 * is_block + noise / 10, perplexity=90 + 10 * is_block + noise),
        "flat": task(bpb=1 + 0.1 * is_block + noise),
    }


def scored_study(folder, tasks=tasks_of):
    study = invented.InventedStudy(folder)
    for place in itertools.product(invented.SEED_NOISE, invented.PARAMS, range(3)):
        loss = invented.planted_loss(*place)
        by_position = {1: loss + 2, 2: loss + 1, 4: loss}
        Scores(bits_per_byte=loss / 2, tasks=tasks(*place), loss_by_position=by_position).write(study.add(*place, loss))
    return study.write()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return scored_study(tmp_path_factory.mktemp("scored"))


def test_each_kind_of_score_gets_its_own_verdict_from_a_folder_or_its_tables(folder, tmp_path):
    result = analysis.fit(folder)
    found = result.scores.set_index("label")
    assert found.verdict.fillna("none").to_dict() == {
        "sums acc": "better",
        "sums bpb": "better",
        "riddles acc": "none",
        "riddles perplexity": "worse",
        "flat bpb": "worse",
    }
    assert found.multiplier_value.dropna().to_dict() == {"sums bpb": pytest.approx(1.5, rel=2e-3)}
    assert found.gap_value["sums acc"] == pytest.approx(0.05)
    assert found.index[found.at_chance].tolist() == ["riddles acc"]
    assert "At chance: riddles acc." in " ".join(result.summary(verbose=False).split())
    assert analysis.fit(tables_of(folder, tmp_path)).to_dict() == result.to_dict()

    figures = result.figures()
    labels = [[label.get_text() for label in axes.get_yticklabels()] for axes in figures["scores"].axes[:3]]
    assert labels == [["sums acc", "riddles acc (at chance)"], ["sums bpb"], ["flat bpb"]]
    (baseline, _) = figures["loss_by_position"].axes[0].lines
    largest = np.mean([invented.planted_loss("prenorm", "xl", seed) for seed in range(3)])
    assert baseline.get_xydata() == pytest.approx(np.array([[1, largest + 2], [2, largest + 1], [4, largest]]))


@pytest.mark.parametrize(
    ("header", "verdict", "gap"), [("sums.acc", "better", 0.05), ("riddles.perplexity", "worse", 10)]
)
def test_a_score_in_the_place_of_the_loss_knows_its_direction(folder, header, verdict, gap):
    found = analysis.fit(folder, columns={"loss": f"eval.{header}"}).to_dict()
    assert [(one["verdict"], one["value"]) for one in found["gaps"]["block"]] == [(verdict, pytest.approx(gap))] * 4
    assert found["multipliers"] == found["fits"] == {}
    assert not found["warnings"] and says(analysis.fit(folder, columns={"loss": "eval.riddles.acc"}), "at chance")
    with pytest.raises(UserError, match="less is better"):
        analysis.fit(folder, columns={"loss": "eval.sums.bpb"}, higher_is_better=True)


@pytest.mark.parametrize(
    ("odd", "cause", "refusal"),
    [
        ({}, "1 of 24 runs lack them (m block seed 1)", "have no score on sums"),
        ({"sums": task(limit=5, acc=0.9, bpb=0.1)}, "1 of 24 runs had other text or settings (m block", "eval_set"),
        ({"sums": task("g", acc=0.9, bpb=0.1)}, "1 of 24 runs had other text or settings (m block", "eval_set"),
    ],
)
def test_a_score_that_a_run_lacks_or_took_otherwise_is_named_and_never_averaged(tmp_path, odd, cause, refusal):
    folder = scored_study(tmp_path, lambda *at: odd if at == ("block", "m", 1) else {"sums": tasks_of(*at)["sums"]})
    result = analysis.fit(folder)
    assert result.scores.empty and says(result, cause)
    (means,) = [line.split() for line in result.summary().splitlines() if line.split()[:3] == ["sums", "acc", "m"]]
    assert means[-1] == "-"
    with pytest.raises(UserError, match=refusal):
        analysis.fit(folder, columns={"loss": "eval.sums.bpb"})
    assert len(analysis.fit(folder, where="size != m").scores) == 2


def test_among_trials_the_highest_score_wins_and_a_score_may_be_zero(tmp_path):
    rows = [
        {"variant": variant, "seed": seed, "lr": lr, "params": 1e7, "accuracy": top * (lr == 0.1) * (1 + seed / 100)}
        for (variant, top), seed, lr in itertools.product([("prenorm", 0.3), ("mine", 0.2)], range(3), [0.1, 0.2])
    ]
    pd.DataFrame(rows).to_csv(tmp_path / "scores.csv", index=False)
    result = analysis.fit(tmp_path / "scores.csv", columns={"loss": "accuracy"}, higher_is_better=True)
    (gap,) = result.to_dict()["gaps"]["mine"]
    assert (gap["value"], gap["verdict"]) == (pytest.approx(-0.101), "worse")
    assert list(result.figures()) == ["ablation"]
    with pytest.raises(UserError, match="looks like a loss"):
        analysis.fit("paper", higher_is_better=True)


def shares_with_a_verdict(situation, scores, studies):
    """Returns how often any score gets a verdict, and how often the first would as the loss. Half are accuracies."""
    random = np.random.default_rng(SEED)
    found = []
    for _ in range(studies):
        tables = [as_table(*situation.draw(random)) for _ in range(scores)]
        runs = tables[0].assign(cell=tables[0]["size"])
        for number, table in enumerate(tables):
            runs[f"eval.t{number}.{'acc' if number % 2 else 'bpb'}"] = table.loss
            runs[f"eval.t{number}.fingerprint"] = "f"
        main = multiplier_in("flops", runs[runs.variant == "prenorm"], runs[runs.variant == "block"], 1)
        compared = compare_scores(Runs("", runs, [], {}), runs, "prenorm", {"block": Comparison(None, main)}, True)
        assert len(compared.comparisons) == scores
        found.append([any(one.verdict != "inconclusive" for one in compared.comparisons), main.verdict == "better"])
    return np.mean(found, axis=0)


NOISY = Situation(run_noise=0.015)


def test_a_planted_gain_is_found_as_often_on_a_score_as_on_the_loss():
    on_score, on_loss = shares_with_a_verdict(NOISY, scores=1, studies=100)
    assert 0.3 < on_loss < 0.95 and on_score == pytest.approx(on_loss, abs=0.02)


@pytest.mark.slow
def test_twenty_scores_without_an_effect_seldom_give_a_verdict():
    assert shares_with_a_verdict(Situation(1.0, run_noise=0.001, tuning_noise=0.005), scores=20, studies=60)[0] <= 0.07


if __name__ == "__main__":
    print("1.25, one score and the loss:", shares_with_a_verdict(NOISY, 1, 1000), flush=True)
    for name, extra in {
        "": {},
        "bad tuning": {"run_noise": 0.001, "tuning_noise": 0.005},
        "seed effect": {"seed_noise": 0.005},
    }.items():
        print(f"No effect, 20 scores, {name}:", shares_with_a_verdict(Situation(1.0, **extra), 20, 400)[0], flush=True)
