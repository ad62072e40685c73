"""Costs that were not measured alike are named."""

import pytest

import analysis
from tests.analysis.sources.support import change_run, says, tables_of


def count_mixing(folder, pattern, how, flops):
    for run in folder.glob(f"runs/{pattern}"):
        change_run(run, mixing_count=how, flops_by_part={"depth_mixing": flops})


def test_traced_and_declared_flops_are_named(sample_study, tmp_path):
    count_mixing(sample_study, "*-block-*", "traced", 0)
    assert not says(analysis.fit(sample_study), "traced")
    count_mixing(sample_study, "*-block-*", "traced", 1e5)
    assert says(analysis.fit(tables_of(sample_study, tmp_path / "copy")), "traced for block")
    assert not says(analysis.fit(sample_study, convention="6nd"), "traced")
    count_mixing(sample_study, "long-block-*", None, 0)
    assert says(analysis.fit(sample_study), "traced in some runs of block")


@pytest.mark.parametrize(
    ("shares", "named"),
    [
        (["1 CPU core"], None),
        (["2 CPU cores"], "(1 CPU core, 2 CPU cores)"),
        (["1 CPU core", "2 CPU cores"], "(1 CPU core, 2 CPU cores)"),
        (None, "(1 CPU core, a share that was not recorded)"),
    ],
)
def test_unequal_shares_of_the_machine_are_named(sample_study, sample_run, tmp_path, shares, named):
    for run in sample_study.glob("runs/*"):
        change_run(run, shares=shares if run == sample_run else ["1 CPU core"])
    result = analysis.fit(tables_of(sample_study, tmp_path / "copy"))
    assert says(result, f"unequal shares of a machine {named}") if named else not says(result, "shares")


def test_each_size_may_have_a_share_of_its_own(sample_study):
    for run in sample_study.glob("runs/*"):
        change_run(run, shares=["2 x TPU v5" if run.name.startswith("long") else "1 x TPU v5"])
    assert not says(analysis.fit(sample_study), "shares")
