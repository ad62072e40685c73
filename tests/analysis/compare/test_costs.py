"""Costs that were not measured alike are named."""

import analysis
from tests.analysis.sources.support import change_run, says, tables_of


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
