import json

import analysis


def test_the_curves_are_the_lines_that_the_run_logged(sample_study, sample_run):
    lines = [json.loads(line) for line in (sample_run / "metrics.jsonl").read_text().splitlines()]
    curves = analysis.fit(sample_study).curves
    run = curves[(curves.variant == "block") & (curves["size"] == "long")]
    for key in ("loss", "val_loss"):
        logged = [[line["step"], line["tokens"], line[key]] for line in lines if key in line]
        assert logged
        assert run.dropna(subset=key)[["step", "tokens", key]].to_numpy().tolist() == logged


def test_the_curves_leave_out_the_runs_that_a_filter_does(sample_study):
    assert set(analysis.fit(sample_study, where="variant == block").curves.variant) == {"block"}


def test_a_table_has_no_curves_but_their_columns(paper):
    assert paper.curves.empty
    assert {"variant", "size", "seed", "step", "tokens", "loss", "val_loss"} <= set(paper.curves)


def test_the_frames_say_what_the_json_says(timed_study):
    found = timed_study.to_dict()
    row = timed_study.multipliers.loc["block"]
    multiplier = found["multipliers"]["block"]
    for key in ("value", "low", "high"):
        expected = [multiplier[key], multiplier["at"][key], multiplier["wall_clock"][key]]
        assert [row[key], row[f"at_{key}"], row[f"wall_clock_{key}"]] == expected
    fit = found["fits"]["block"]
    expected = [fit["alpha"], *fit["intervals"]["alpha"], fit["held_out"]["error"]]
    assert timed_study.fits.loc["block", ["alpha", "alpha_low", "alpha_high", "held_out_error"]].tolist() == expected
