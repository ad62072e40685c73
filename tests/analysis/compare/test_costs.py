"""Costs that were not measured alike are named."""

import json

import analysis
from attnres_jax.records.run import RunRecord
from tests.analysis.sources.support import change_run, change_study, says, tables_of


def count_mixing(folder, pattern, how, flops):
    for run in folder.glob(f"runs/{pattern}"):
        change_run(run, mixing_count=how, flops_by_part={"depth_mixing": flops})


def test_traced_and_declared_flops_are_named(sample_study, tmp_path):
    count_mixing(sample_study, "*-block-*", "traced", 0)
    count_mixing(sample_study, "*-prenorm-*", "declared", 1e5)
    assert not says(analysis.fit(sample_study), "two ways")
    count_mixing(sample_study, "*-block-*", "traced", 1e5)
    assert says(analysis.fit(tables_of(sample_study, tmp_path / "copy")), "own formula in runs of prenorm")
    assert not says(analysis.fit(sample_study, convention="6nd"), "two ways")
    count_mixing(sample_study, "*-prenorm-*", "declared", 0)
    assert not says(analysis.fit(sample_study), "two ways")
    count_mixing(sample_study, "long-block-*", None, 0)
    assert says(analysis.fit(sample_study), "own formula in runs of block")


def test_a_plugins_uncounted_mixing_is_named_until_a_sweep_has_counted_it(sample_study):
    for folder in sample_study.glob("runs/*-block-*"):
        record = RunRecord.read(folder)
        record.model_copy(update={"defining_settings": record.defining_settings | {"plugins": ["a"]}}).write(folder)
    before = analysis.fit(sample_study)
    assert says(before, "the stored FLOPs of block leave out its mixing")

    planned = json.loads((sample_study / "study.json").read_text())["runs"]
    change_study(sample_study, runs=[run | {"flops": 2 * run["flops"], "mixing_count": "traced"} for run in planned])
    after = analysis.fit(sample_study)
    assert not says(after, "leave out its mixing")
    assert after.runs.flops.tolist() == (2 * before.runs.flops).tolist()
