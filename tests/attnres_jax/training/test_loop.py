"""What the loop does beyond taking steps: forks, parents, further validation sets, divergence, a scheme's extras."""

import json
import math
import shutil

import jax
import numpy as np
import pytest

from attnres_jax.base.errors import UserError
from attnres_jax.parallel.mesh import make_mesh
from attnres_jax.records.checkpoints import list_forks
from attnres_jax.records.metrics import MetricsLine, read_metrics
from attnres_jax.records.status import Status
from attnres_jax.training import loop, monitoring
from attnres_jax.training.eval_sets import open_eval_sets
from attnres_jax.training.init_from import windows_to_skip
from attnres_jax.training.loader import Loader
from attnres_jax.training.optimizer import learning_rate
from attnres_jax.training.program import Program
from attnres_jax.training.validation import Validator, explain_rise
from tests.attnres_jax.training.runs import curve, flip_bits, plan, train
from tests.support.helpers import SAMPLES, make_config, read_json

WSD = {"optimizer.schedule": "wsd", "optimizer.warmup_steps": 3, "checkpoint.every": 1000, "logging.every": 1}
SHARED = WSD | {"checkpoint.share_trunk": True}


def train_horizon(study, steps, *layers, trunk="a", **options):
    siblings = [study / str(length) for length in (10, 20, 40)]
    settings = (SHARED, {"train.steps": steps}, *layers)
    return train(study / str(steps), *settings, trunk=trunk, trunk_folders=siblings, **options)


def test_a_warm_up_in_steps_is_the_same_at_every_length():
    config = make_config(WSD, {"optimizer.lr": 3.0}).optimizer
    for steps in (10, 1000):
        assert [learning_rate(config, step, steps) for step in range(1, 6)] == pytest.approx([1, 2, 3, 3, 3])
        fork = config.fork_step(steps)
        assert learning_rate(config, fork + 1, steps) < learning_rate(config, fork, steps) == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (WSD | {"optimizer.warmup": 0.2}, "either warmup or warmup_steps"),
        (WSD | {"optimizer.warmup_steps": 9}, "exceeds the 8 steps that the run takes before its cooldown"),
        ({"optimizer.warmup_steps": 11}, "exceeds the 10 steps"),
        ({"optimizer.warmup_steps": -1}, "greater than or equal to 0"),
        ({"checkpoint.share_trunk": True, "optimizer.schedule": "wsd"}, "share_trunk needs"),
        ({"data.eval_corpora": {"my text": "a.txt"}}, "a name must be"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        make_config(settings).optimizer.check_length(10)


def test_a_run_whose_weights_are_wiped_out_after_it_has_learned_is_stored_as_collapsed(tmp_path, monkeypatch):
    settings = {"train.steps": 90, "optimizer.lr": 0.03, "checkpoint.every": 1000}
    take_steps = loop._Loop._take_steps

    def wipe_out_near_the_end(self, pause):
        if self.step >= 86:
            self.state = self.state._replace(weights=jax.tree.map(lambda array: 0 * array, self.state.weights))
        return take_steps(self, pause)

    monkeypatch.setattr(loop._Loop, "_take_steps", wipe_out_near_the_end)
    result = train(tmp_path, settings)
    assert result.val_loss == pytest.approx(math.log(result.vocabulary.size), abs=0.01)
    assert result.status == read_json(tmp_path / "result.json")["status"] == Status.COLLAPSED


def test_a_branch_ends_on_the_loss_of_its_horizon_trained_alone(tmp_path):
    results = [train_horizon(tmp_path, steps) for steps in (10, 20, 40)]
    alone = train(tmp_path / "alone", WSD, {"train.steps": 40})
    assert [result.resumed_from_step for result in results] == [0, 8, 16]
    assert (results[-1].identity, results[-1].val_loss) == (alone.identity, alone.val_loss)
    assert curve(tmp_path / "40") == curve(tmp_path / "alone")
    assert sum(result.steps - result.resumed_from_step for result in results) <= 1.2 * 40
    assert [fork.step for fork in list_forks(tmp_path / "40")] == [32]
    assert not list_forks(tmp_path / "alone")


@pytest.mark.slow
def test_a_damaged_later_or_foreign_fork_is_not_used(tmp_path):
    alone = train(tmp_path / "alone", WSD, {"train.steps": 40})
    train_horizon(tmp_path, 20)
    assert train_horizon(tmp_path, 10).resumed_from_step == 0
    flip_bits(tmp_path / "20/forks/16/optimizer")

    assert train_horizon(tmp_path, 40, stop_at=12) is None
    assert (tmp_path / "20/damaged/forks-16").exists()
    result = train_horizon(tmp_path, 40)
    assert (result.resumed_from_step, result.val_loss) == (12, alone.val_loss)
    assert curve(tmp_path / "40") == curve(tmp_path / "alone")

    shutil.rmtree(tmp_path / "40")
    assert train_horizon(tmp_path, 40, {"seed": 1}, trunk="b").resumed_from_step == 0


@pytest.mark.slow
def test_without_a_cooldown_the_fork_is_the_last_step(tmp_path):
    constant = {"optimizer.cooldown": 0.0}
    train_horizon(tmp_path, 10, constant)
    result = train_horizon(tmp_path, 20, constant)
    alone = train(tmp_path / "alone", WSD, constant, {"train.steps": 20})
    assert (result.resumed_from_step, result.val_loss) == (10, alone.val_loss)


@pytest.mark.slow
def test_a_line_of_runs_reads_the_batches_of_one_long_run(tmp_path, monkeypatch):
    read = []
    take = Loader.next_batch

    def watched(self, state):
        batch, waited = take(self, state)
        read.extend(np.asarray(batch).tolist())
        return batch, waited

    monkeypatch.setattr(Loader, "next_batch", watched)
    train(tmp_path / "long", {"train.steps": 9})
    of_the_long_run = read.copy()
    read.clear()
    train(tmp_path / "a", {"train.steps": 2})
    train(tmp_path / "b", {"train.steps": 3, "train.init_from": str(tmp_path / "a")})
    last = {"train.steps": 4, "train.init_from": str(tmp_path / "b")}
    train(tmp_path / "c", last, stop_at=2)
    train(tmp_path / "c", last)
    assert read == of_the_long_run


def stored_run(folder, **changes):
    """Writes the result of a stored run of 90 steps, with some fields changed."""
    (sample,) = SAMPLES.glob("study/runs/long-prenorm-*")
    result = read_json(sample / "result.json") | {"identity": folder.name}
    result["config"]["train"] |= {"batch": 4, "init_from": changes.pop("parent", None)}
    folder.mkdir()
    (folder / "result.json").write_text(json.dumps(result | changes))
    return result["fingerprints"]


def skip_after(parent, fingerprints, seed=0):
    return windows_to_skip(make_config({"train.init_from": str(parent), "seed": seed}), fingerprints)


def test_only_what_was_read_in_the_same_order_is_skipped(tmp_path):
    ours = stored_run(tmp_path / "first")
    assert skip_after(tmp_path / "first", ours) == 90 * 4
    assert skip_after(tmp_path / "first", ours, seed=1) == 0
    assert skip_after(tmp_path / "first", ours | {"corpus": "other"}) == 0
    assert skip_after(tmp_path / "first", ours | {"packing": "other"}) == 0

    # Commit 3f0d89a began every run at the first batch, and recorded nothing of its ancestors.
    stored_run(tmp_path / "replayed", parent=str(tmp_path / "first"), steps=10)
    assert skip_after(tmp_path / "replayed", ours) == 90 * 4

    inherited = {f"{ours['corpus']}-{ours['packing']}-0": 77}
    stored_run(tmp_path / "detour", fingerprints=ours | {"corpus": "other"}, ancestors_windows=inherited)
    assert skip_after(tmp_path / "detour", ours) == 77


def test_each_further_set_gets_its_own_loss_and_bits_per_byte(tmp_path):
    (tmp_path / "digits.txt").write_text("0123456789" * 30)
    sets = {"data.eval_corpora": {"own": str(SAMPLES / "store"), "digits": str(tmp_path / "digits.txt")}}
    result = train(tmp_path / "run", sets, {"logging.eval_every": 6, "checkpoint.every": 1000})
    own, digits = result.eval_corpora["own"], result.eval_corpora["digits"]
    assert (own.loss, own.fingerprint) == (result.val_loss, result.fingerprints["eval_set"])
    assert digits.loss != own.loss and digits.fingerprint != own.fingerprint
    assert digits.bits_per_byte == pytest.approx(digits.loss / math.log(2))  # Each of its targets is one byte.
    logged = [line.eval_losses for line in read_metrics(tmp_path / "run") if line.val_loss]
    assert len(logged) == 2 and logged[1] == {"own": own.loss, "digits": digits.loss}


def test_a_further_set_is_known_by_its_tokens_and_refused_if_they_are_foreign_or_few(tmp_path):
    run = plan()

    def entries(path):
        data = run.config.data.model_copy(update={"eval_corpora": {"x": str(path)}})
        return open_eval_sets(data, run.store)["x"].fingerprint

    for name, text in {"a": "one " * 20, "moved": "one " * 20, "other": "two " * 20, "short": "one"}.items():
        (tmp_path / f"{name}.txt").write_text(text)
    assert entries(tmp_path / "a.txt") == entries(tmp_path / "moved.txt") != entries(tmp_path / "other.txt")
    with pytest.raises(UserError, match=r"data\.eval_corpora\.x: .* is too small"):
        entries(tmp_path / "short.txt")

    shutil.copytree(SAMPLES / "store", tmp_path / "foreign")
    manifest = read_json(tmp_path / "foreign/store.json")
    manifest["vocabulary"] |= {"name": "somebody/else", "fingerprint": "another"}
    (tmp_path / "foreign/store.json").write_text(json.dumps(manifest))
    with pytest.raises(UserError, match=r"data\.eval_corpora\.x: .* another tokenizer"):
        entries(tmp_path / "foreign")


def test_a_loss_that_ends_far_above_its_start_has_diverged_also_after_a_resume(tmp_path):
    settings = {"optimizer.lr": 8.0, "train.steps": 4}
    assert train(tmp_path, settings, stop_at=2) is None
    result = train(tmp_path, settings)
    assert (result.status, result.val_loss, result.seconds, result.steps_done) == (Status.DIVERGED, None, None, 4)
    assert "more than 10% above" in result.divergence
    assert 10 < read_metrics(tmp_path)[-1].val_loss < math.inf


@pytest.mark.slow
def test_a_child_is_held_against_its_parents_validation_loss(tmp_path):
    parent = train(tmp_path / "parent", {"train.steps": 60, "checkpoint.every": 1000})
    child = {"train.init_from": str(tmp_path / "parent"), "train.steps": 2}
    assert train(tmp_path / "idle", child, {"optimizer.lr": 1e-9}).status == Status.FINISHED

    spoilt = train(tmp_path / "spoilt", child, {"optimizer.lr": 0.6})
    assert spoilt.status == Status.DIVERGED and f"its {parent.val_loss:.4g} at step 0" in spoilt.divergence
    # That is still better than random weights, so only the parent's loss can have shown it.
    assert read_metrics(tmp_path / "spoilt")[-1].val_loss < curve(tmp_path / "parent")[0][1]


def test_the_line_lies_at_a_rise_of_ten_percent():
    run = plan()
    program = Program(run.config, run.account.vocab_size, make_mesh({"data": 8}, jax.devices()))
    validator, weights = Validator(program, run.store), program.initial_weights()
    start, _ = validator.losses(weights)
    assert explain_rise(validator, weights, 1.099 * start) is None
    assert f"{start:.4g} at step 0" in explain_rise(validator, weights, 1.101 * start)


EXTRAS = """
import jax
import jax.numpy as jnp
from attnres_jax import Clock, Scheme, declare, register_scheme

class WithExtras(Scheme):
    def __init__(self, shape, settings):
        super().__init__(shape, settings)
        self.norms = shape.norms(shape.sublayers + 1)
        self.clock = Clock()
        self.pulled = declare((), 0.0, "scalar")
        self.noise_so_far = declare((), 0.0, "state")

    def read(self, index, carry, sources):
        return self.norms[index](carry), None

    def write(self, index, carry, output, memo):
        noise = jax.random.normal(self.clock.key(index)) if self.is_training() else 0.0
        self.log("noise", noise)
        self.log("step", self.clock.step)
        self.log("undefined", jnp.nan)
        self.add_loss(100 * (self.pulled[...] - 1) ** 2)
        return carry + (1 + 0.1 * noise + 0.01 * self.noise_so_far[...]) * output

    def after_update(self, logged):
        self.noise_so_far[...] += logged["noise"].sum()

register_scheme("with_extras", WithExtras)
"""


@pytest.mark.slow
def test_a_schemes_extras_are_trained_on_logged_and_resumed_exactly(tmp_path):
    (tmp_path / "extras.py").write_text(EXTRAS)
    settings = {"variant": "with_extras", "plugins": [str(tmp_path / "extras.py")], "logging.every": 1}
    settings |= {"train.batch": 16, "train.accumulate": 2}
    whole = train(tmp_path / "whole", settings)
    train(tmp_path / "resumed", settings, stop_at=5)
    assert train(tmp_path / "resumed", settings).val_loss == whole.val_loss

    lines, resumed = ([line for line in read_metrics(tmp_path / name) if line.loss] for name in ("whole", "resumed"))
    assert [(line.scheme, line.scheme_loss) for line in lines] == [(one.scheme, one.scheme_loss) for one in resumed]
    assert [line.scheme["step"] for line in lines] == [[step, step] for step in range(12)]
    assert len(np.unique([line.scheme["noise"] for line in lines])) == 24
    assert lines[0].scheme["undefined"] == [None, None]
    # Only the added term depends on `pulled`, and the reported loss is without it.
    assert lines[-1].scheme_loss < 0.9 * lines[0].scheme_loss and lines[0].scheme_loss == 200
    assert lines[0].loss < 10


def test_trackers_get_a_tag_for_each_number():
    line = MetricsLine(step=1, tokens=8, eval_losses={"code": 2.0}, scheme={"gate": [[0.5, None], [0.25, 1.0]]})
    assert monitoring._tagged(line) == {
        "step": 1,
        "tokens": 8,
        "eval_losses/code": 2.0,
        "scheme/gate/0/0": 0.5,
        "scheme/gate/1/0": 0.25,
        "scheme/gate/1/1": 1.0,
    }
