"""Tables that would be misread are refused, and the remedy that the message gives really mends them."""

import json
import math
import shutil

import numpy as np
import pandas as pd
import pytest

import analysis
from attnres_jax import UserError
from tests.analysis.sources.support import CASES, saved

ACCURACY = pd.read_csv(CASES / "accuracy.csv")
LOGARITHMS = pd.read_csv(CASES / "log10_columns.csv")
IN_NATS = {"units": {"loss": "nats"}}


def mended(path, cause, **options):
    """Runs the line that ends the refusal, and returns the file that it wrote."""
    with pytest.raises(UserError, match=cause) as refusal:
        analysis.fit(path, **options)
    exec(str(refusal.value).splitlines()[-1], {})
    return path.with_name(f"{path.stem}_mended.csv")


def gaps(result):
    (of_variant,) = result.to_dict()["gaps"].values()
    return [gap["value"] for gap in of_variant]


def test_unlabelled_perplexities_need_their_flag():
    path = CASES / "perplexities_unlabelled.md"
    for columns in ({}, {"loss": ["Baseline", "Trellis"]}):
        with pytest.raises(UserError, match="add --perplexity"):
            analysis.fit(path, columns=columns)
    assert gaps(analysis.fit(path, perplexity=True))[0] == pytest.approx(math.log(42.85 / 44.2))
    assert gaps(analysis.fit(path, **IN_NATS))[0] == pytest.approx(-1.35)


def test_low_perplexities_are_known_by_their_header(tmp_path):
    path = saved(pd.DataFrame({"flops": [1e18, 1e19, 1e20], "val_ppl": [9.1, 8.2, 7.5]}), tmp_path / "runs.csv")
    with pytest.raises(UserError, match="Add --perplexity"):
        analysis.fit(path, columns={"loss": "val_ppl"})


@pytest.mark.parametrize(
    ("table", "options"),
    [
        (LOGARITHMS, {}),
        (LOGARITHMS.assign(params=np.log10(LOGARITHMS.params)), {"decimal": ",", "sep": ";"}),
        (LOGARITHMS.assign(flops=LOGARITHMS.flops * math.log(10)).rename(columns={"flops": "FLOPs (ln)"}), {}),
        (LOGARITHMS.assign(loss=np.log2(LOGARITHMS.loss)).rename(columns={"loss": "log2_loss"}), {}),
    ],
    ids=["flops", "two columns with decimal commas", "natural", "loss"],
)
def test_logarithms_are_refused_and_undone(tmp_path, table, options):
    table.to_csv(tmp_path / "it's.csv", index=False, **options)
    result = analysis.fit(mended(tmp_path / "it's.csv", "logarithms"))
    slope, _ = np.polyfit(LOGARITHMS.flops, np.log10(LOGARITHMS.loss), 1)
    assert result.fits.alpha["all"] == pytest.approx(-slope, rel=1e-3)
    assert list(result.runs.params) == pytest.approx(list(LOGARITHMS.params))


def test_small_counts_with_a_unit_are_no_logarithms():
    assert analysis.fit(CASES / "log10_columns.csv", units={"flops": "EFLOPs"}).runs.flops[0] == 17.0334e18


def test_a_column_for_each_size_is_refused_and_melted(tmp_path):
    path = shutil.copy(CASES / "sizes_as_columns.md", tmp_path / "sizes.md")
    assert gaps(analysis.fit(mended(path, "a column for each size"))) == pytest.approx([-0.041, -0.035, -0.028])


def test_a_list_of_losses_for_each_run_is_refused_and_cut_to_its_last(tmp_path):
    runs = [{"flops": 10**power, "log": [{"loss": 9.0}, {"loss": 60 / power}]} for power in (18, 19, 20)]
    (tmp_path / "runs.json").write_text(json.dumps(runs))
    result = analysis.fit(mended(tmp_path / "runs.json", "a list of losses"))
    assert list(result.runs.loss) == pytest.approx([60 / 18, 60 / 19, 3])


@pytest.mark.parametrize(
    ("table", "columns"),
    [
        (ACCURACY, {"loss": "accuracy"}),
        (ACCURACY[ACCURACY["size"] == "s0"], {"loss": "accuracy"}),
        (ACCURACY.assign(riddles=ACCURACY.accuracy * 100).drop(columns="accuracy"), {"loss": "riddles"}),
        (ACCURACY.pivot(index=["params", "seed"], columns="variant", values="accuracy").reset_index(), {}),
    ],
    ids=["by its header", "at one size", "by its rise, in percent", "wide"],
)
def test_a_score_is_refused_until_it_is_declared_and_then_shows_the_better_variant(tmp_path, table, columns):
    path = saved(table, tmp_path / "scores.csv")
    with pytest.raises(UserError, match="add --higher-is-better"):
        analysis.fit(path, columns=columns)
    result = analysis.fit(path, columns=columns, higher_is_better=True)
    assert gaps(result)[0] == pytest.approx(2.03 if "riddles" in table else 0.0203, rel=5e-3)
    assert result.summary().startswith("mine is better than PreNorm: its score minus")
