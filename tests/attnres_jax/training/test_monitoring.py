import sys
import types

import pytest

from attnres_jax.base.paths import locate
from attnres_jax.records.metrics import MetricsLine, read_metrics
from attnres_jax.training import monitoring
from attnres_jax.training.monitoring import Monitor
from tests.support.helpers import MICRO, make_config


class CommError(Exception):
    pass


class FakeWandb:
    """The service refuses for ever the id of a run that was deleted, which its client reports as a CommError."""

    errors = types.SimpleNamespace(CommError=CommError)

    def __init__(self, is_refused):
        self.is_refused = is_refused
        self.logged = []

    def init(self, id, **_):
        if self.is_refused(id):
            raise CommError(f"run {id} was previously created and deleted; try a new run name")
        self.id = id
        return self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def define_metric(self, *_, **__):
        pass

    def log(self, values):
        self.logged.append(values["step"])


def log_steps(folder, settings, steps):
    with Monitor(make_config(MICRO, settings), folder, "abc", step=0, active=True) as monitor:
        for step in steps:
            monitor.log(MetricsLine(step=step, tokens=step, loss=1.0))
    assert len(read_metrics(folder)) == len(steps)


def test_a_run_that_was_deleted_at_wandb_gets_a_new_id(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := FakeWandb(lambda id: id == "abc"))
    log_steps(tmp_path, {"logging.wandb_project": "mine"}, [1, 2])
    assert wandb.id.startswith("abc-") and wandb.logged == [1, 2]


def test_training_goes_on_without_wandb(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", FakeWandb(lambda id: True))
    log_steps(tmp_path, {"logging.wandb_project": "mine"}, [1, 2])
    assert capsys.readouterr().err.count("Weights & Biases failed") == 1


@pytest.mark.slow
def test_failed_uploads_to_tensorboard_block_nothing_and_are_made_up_for(storage, monkeypatch, capsys):
    monkeypatch.setattr(monitoring, "SECONDS_BETWEEN_UPLOADS", 0)
    folder = locate("gs://study/run")

    class Steps:
        """Far more than the 10 events that `SummaryWriter` would queue before it blocks."""

        def __len__(self):
            return 50

        def __iter__(self):
            storage.refused_uploads = "tfevents"
            yield from range(50)
            storage.refused_uploads = None

    log_steps(folder, {"logging.tensorboard": True}, Steps())
    assert capsys.readouterr().err.count("TensorBoard failed") == 1
    (events,) = (folder / "tensorboard").iterdir()
    assert events.read_bytes().count(b"loss") == 50
