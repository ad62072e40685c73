import types

import pytest
from hypothesis import given, strategies

from attnres_jax.records.checkpoints import list_checkpoints
from attnres_jax.training import loop, save_timer
from attnres_jax.training.save_timer import SaveTimer
from tests.attnres_jax.training.runs import curve, plan, train
from tests.support.helpers import make_config


@given(strategies.floats(0.5, 2000), strategies.sampled_from([1, 10, 1000]))
def test_at_any_pace_a_kill_costs_ten_minutes_or_one_step_and_saves_are_not_much_closer(pace, every):
    step = 0
    saves = [0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(save_timer, "time", types.SimpleNamespace(monotonic=lambda: step * pace))
        timer = SaveTimer(make_config({"logging.every": every}), step)
        for step in range(1, 3000):
            if step == 1 or step % every == 0 or step == timer.due_step:
                timer.look_ahead(step, pace)
                if timer.is_due(step):
                    saves.append(step)
                    timer.restart(step)
    gaps = [pace * (later - earlier) for earlier, later in zip(saves, [*saves[1:], step], strict=True)]
    assert max(gaps) <= max(600, pace) * (1 + 1e-9) and len(saves) <= 2 + 2.5 * step * pace / 600
    if every * pace < 600:
        assert all(save % every == 0 for save in saves)


@pytest.mark.parametrize(("minutes", "saved"), [(10, [4, 8, 12]), (None, [12])])
def test_a_run_saves_by_time_and_computes_and_logs_the_same(tmp_path, monkeypatch, minutes, saved):
    undisturbed = train(tmp_path / "by steps")
    steps = [0]
    # Each step takes two minutes on the timer's clock.
    monkeypatch.setattr(save_timer, "time", types.SimpleNamespace(monotonic=lambda: 120.0 * steps[-1]))
    look_ahead = SaveTimer.look_ahead
    monkeypatch.setattr(SaveTimer, "look_ahead", lambda timer, step, _: look_ahead(timer, step, 120.0))
    run = plan({"checkpoint": {"every": 1000, "keep": 9, "minutes": minutes}})
    result = loop.train(run.config, run.store, run.account, run.identity, tmp_path, steps.append)
    assert [checkpoint.step for checkpoint in list_checkpoints(tmp_path)] == saved
    assert result.val_loss == undisturbed.val_loss and curve(tmp_path) == curve(tmp_path / "by steps")
