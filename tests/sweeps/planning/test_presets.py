import functools

import pytest

from attnres_jax.base.catalogue import BUILT_IN_SCHEMES
from experiments.presets import presets
from sweeps.planning.layering import read_document
from sweeps.planning.runs import load_run
from sweeps.planning.spaces import warn_of_untuned
from sweeps.planning.study import load_study
from tests.support.marks import slow_except


@functools.cache
def preset(name):
    return load_study(read_document(name, ["studies"]), [], need_corpus=False)


@pytest.mark.parametrize("name", slow_except(["quickstart", "smoke", "gpu"], sorted(presets("studies"))))
def test_every_preset_plans_without_its_corpus_repeats_no_data_and_leaves_nothing_untuned(name, capsys):
    study = preset(name)
    assert all(run.epochs is None or run.epochs <= 1 for run in study.reported_runs())
    warn_of_untuned(study.config, study.cells.values())
    assert "warning" not in capsys.readouterr().err


def test_quickstart_has_fifteen_runs_and_block_is_never_full():
    runs = preset("quickstart").reported_runs()
    assert len(runs) == 15 and min(run.account.steps for run in runs) >= 100
    assert preset("quickstart").config.tuning is None
    assert all(run.account.sublayers_per_block >= 2 for run in runs if run.config.variant == "block")


@pytest.mark.parametrize("name", ["league", "league_gpu"])
def test_a_league_has_every_built_in_scheme(name):
    assert read_document(name, ["studies"]).values["variants"].keys() >= set(BUILT_IN_SCHEMES)


def test_the_cpu_study_spans_a_hundredfold_and_repeats_no_data():
    runs = preset("cpu").reported_runs()
    for variant in {run.config.variant for run in runs}:
        flops = [run.account.flops for run in runs if run.config.variant == variant]
        assert len(flops) == 15 and max(flops) > 100 * min(flops)
    assert max(run.epochs for run in runs) < 1


@pytest.mark.slow
def test_the_paper_presets_have_the_published_parameter_counts():
    for run in preset("paper").reported_runs():
        assert run.account.params == pytest.approx(float(run.config.size.removesuffix("M")) * 1e6, rel=0.02)
    for assignments in ([], ["variant=prenorm"]):
        large = load_run(read_document("kimi_48b", ["runs"]), assignments, need_corpus=False).account
        assert large.total_params == pytest.approx(49.1e9, rel=0.002)
        assert large.params == pytest.approx(2.73e9, rel=0.002)
        assert large.params + large.params_by_part["head"] == pytest.approx(3.11e9, rel=0.002)
    baselines = [run for run in preset("grid").reported_runs() if run.config.variant == "prenorm"]
    assert len(baselines) == 25
    for run in baselines:
        assert (run.account.params, run.account.flops) == pytest.approx((2.3e8, 6.5e19), rel=0.03)
