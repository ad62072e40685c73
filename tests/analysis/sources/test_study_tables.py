"""A study's tables without its runs, and the committed study that the docs quote."""

import re
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest

import analysis
from analysis.sources.study_folder import read_study, write_results
from attnres_jax import UserError, records
from tests.support.helpers import ROOT, attnres

RESULTS = ROOT / "experiments/results/cpu"


def test_the_tables_alone_give_what_the_folder_gives(sample_study, sample_run, tmp_path):
    (copy := tmp_path / "copy").mkdir()
    write_results(read_study(sample_study), copy)
    whole, published = analysis.fit(sample_study), analysis.fit(copy)
    pd.testing.assert_frame_equal(whole.multipliers, published.multipliers)
    assert published.to_dict()["flop_convention"] == "full count"
    logged = [line for line in records.read_metrics(sample_run) if "output_rms" in line][-1]["output_rms"]
    drawn = [line.get_ydata() for line in published.figures()["dynamics"].axes[1].lines]
    assert any(np.allclose(values, logged, rtol=1e-12) for values in drawn)


def test_growth_is_the_last_block_over_the_first_with_an_interval_over_seeds(tmp_path):
    shutil.copy(RESULTS / "results.csv", tmp_path)
    rows = [
        {"variant": "prenorm", "size": "4x48", "seed": seed, "sublayer": sublayer, "hidden_rms": value}
        for seed, last in enumerate((4, 8, 16))
        for sublayer, value in enumerate((1, 3, 100, 100, last - 1, last + 1), 1)
    ]
    table = pd.DataFrame(rows).assign(output_rms=1, sublayer_grad_norm=0, depth_entropy=None)
    table.to_csv(tmp_path / "dynamics.csv", index=False)
    # The ratios are 2, 4 and 8, and 2^(4.303 / sqrt 3) is 5.595.
    assert re.search(r"prenorm +4.00 \(0.71 to 22.38\) +1.00 \(1.00 to 1.00\) +-", repr(analysis.fit(tmp_path)))
    table.drop(columns="output_rms").to_csv(tmp_path / "dynamics.csv", index=False)
    with pytest.raises(UserError, match="no column output_rms"):
        analysis.fit(tmp_path)


def test_the_commands_on_the_findings_page_print_its_statistics():
    page = (ROOT / "docs/findings.md").read_text()
    commands = re.findall(r"^    attnres (fit .*)$", page, re.MULTILINE)
    printed = "".join(attnres(*shlex.split(command), cwd=ROOT).stdout for command in commands)
    statistic = r"[-+]?\d+\.\d+(?: \([-+]?[\d.]+ to [-+]?[\d.]+\))?"
    tables = [line for text in (page, (ROOT / "README.md").read_text()) for line in text.splitlines()]
    quoted = [found for line in tables if re.match(r"\| (`|.?Our)", line) for found in re.findall(statistic, line)]
    assert len(quoted) > 30
    assert [one for one in quoted if one not in printed] == []
