"""What a run records of the conditions under which it is timed."""

import jax
import pytest

from attnres_jax.parallel.mesh import make_mesh
from attnres_jax.records.run import UNKNOWN_SETUP, UNOPTIMISED
from attnres_jax.training import stopwatch
from attnres_jax.training.stopwatch import NO_TIME, Stopwatch, describe_setup
from tests.attnres_jax.training.runs import train


def test_a_setup_tells_compiler_flags_apart_but_not_their_order(monkeypatch):
    mesh = make_mesh({}, jax.devices()[:1])

    def setup_with(flags):
        monkeypatch.setenv("XLA_FLAGS", flags)
        return describe_setup(mesh)

    assert setup_with("--a --b") == setup_with("--b  --a") != setup_with("--a") != setup_with("")
    assert setup_with("--xla_backend_optimization_level=0") == UNOPTIMISED


def test_a_resumed_run_keeps_both_setups_and_times_the_reference_apart_from_its_steps(tmp_path, monkeypatch):
    jax.devices()  # XLA has now read its flags, so only what is recorded changes below.
    monkeypatch.setattr(stopwatch, "_WORK_ON_CPU", (8, 2))
    settings = {"train.steps": 100, "checkpoint.every": 1000, "logging.every": 50}
    monkeypatch.setenv("XLA_FLAGS", "")
    assert train(tmp_path, settings, stop_at=40) is None
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_min_max=false")
    result = train(tmp_path, settings)
    assert len(set(result.clock.setups)) == 2
    assert result.clock.reference_calls == 20 and result.clock.reference > 0
    assert result.seconds == pytest.approx(8 * result.clock.steady * 100 / 98)


def test_time_from_before_setups_were_recorded_is_a_setup_of_its_own():
    stopwatch = Stopwatch(NO_TIME.model_copy(update={"steady": 1.0, "steady_steps": 5}), devices=1)
    stopwatch.note_setup("a chip")
    assert stopwatch.clock.setups == [UNKNOWN_SETUP, "a chip"]
