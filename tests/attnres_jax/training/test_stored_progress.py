"""What a training run leaves for others to read: its metrics, its heartbeat and the folders of its checkpoints."""

import errno
import os
import uuid

import pytest

from attnres_jax.base.paths import locate
from attnres_jax.records.checkpoints import delete_unfinished, kept_steps, list_checkpoints
from attnres_jax.records.heartbeat import Heartbeat
from attnres_jax.records.metrics import METRICS, MetricsLine, append_metrics, read_metrics, rewind_metrics
from attnres_jax.training import monitoring
from tests.support.helpers import make_config


@pytest.fixture(params=["disk", "bucket"])
def folder(request, tmp_path):
    return tmp_path if request.param == "disk" else locate(f"memory://bucket/{uuid.uuid4().hex}")


def test_no_flipped_bit_changes_a_logged_number(tmp_path):
    line = MetricsLine(step=90, tokens=8, hidden_rms=[1.12, 1e-7], output_rms=[0.3, 2.0])
    append_metrics(tmp_path, [line])
    content = (tmp_path / METRICS).read_bytes()
    assert read_metrics(tmp_path) == [line]
    for position in range(len(content) - 1):
        (tmp_path / METRICS).write_bytes(content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :])
        named = []
        found = read_metrics(tmp_path, named.append)
        assert len(found) + len(named) == 1
        assert all(one.to_json().items() >= line.to_json().items() for one in found)


def sound(step):
    return b'{"format": 1, "step": %d, "tokens": 8}\n' % step


@pytest.mark.parametrize(
    "line",
    [
        b"17",
        b"null",
        b"{}",
        b"\xff\x00\x00",
        b'{"format": 1, "st',
        b'{"format": 3, "step": 2, "tokens": 8}',
        b'{"format": 1, "step": "two", "tokens": 8}',
        b'{"format": 1, "step": 2, "tokens": 8, "loss": NaN}',
        b'{"format": 1, "step": 2, "tokens": 8, "loss": 2e999}',
        pytest.param(b"[" * 100_000, id="nested"),
    ],
)
def test_a_damaged_line_is_named_and_blocks_nothing(tmp_path, line, capsys):
    (tmp_path / METRICS).write_bytes(sound(1) + line + b"\n" + sound(3) + b'{"format": 1, "st')
    assert [found.step for found in read_metrics(tmp_path)] == [1, 3]
    rewind_metrics(tmp_path, 3)
    assert capsys.readouterr().err == f"warning: {tmp_path / METRICS} is damaged at line 2, which is left out.\n"
    assert (tmp_path / METRICS).read_bytes() == sound(1) + sound(3)


def test_the_heartbeat_is_written_only_now_and_then(folder, monkeypatch):
    now = 1000.0
    monkeypatch.setattr(monitoring.time, "monotonic", lambda: now)
    with monitoring.Monitor(make_config(), folder, "1", step=4, active=True) as monitor:
        now += 1
        monitor.beat(5)
        assert Heartbeat.last(folder).step == 4
        now += 30
        monitor.beat(6)
        assert Heartbeat.last(folder).step == 6
    (folder / Heartbeat.FILE).write_text("17")
    assert Heartbeat.last(folder) is None


def test_checkpoints_are_listed_slimmed_set_aside_and_removed(folder):
    def files():
        found = [str(path).removeprefix(f"{folder}/") for path in folder.rglob("*") if path.is_file()]
        return sorted(found)

    names = ["checkpoints/20.orbax-checkpoint-tmp/weights/d"]
    for checkpoint in ("checkpoints/9", "checkpoints/10", "forks/8"):
        names += [f"{checkpoint}/{file}" for file in ("weights/d", "optimizer/d", "commit_success.txt")]
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    assert kept_steps(folder) == [8, 9, 10]

    older, last = list_checkpoints(folder)
    delete_unfinished(folder)
    place = older.set_aside()
    last.drop_optimizer()
    last.drop_optimizer()
    assert (place / "weights/d").read_text() == "checkpoints/9/weights/d"
    assert [name for name in files() if name.startswith("checkpoints")] == [
        "checkpoints/10/commit_success.txt",
        "checkpoints/10/weights/d",
        "checkpoints/10/weights_only.txt",
    ]
    last.remove()
    assert kept_steps(folder) == [8]
    assert len(files()) == 6


@pytest.fixture
def unfinished(tmp_path):
    """The folder of a failed save, with two files in each of its two parts."""
    folder = tmp_path / "checkpoints/20.orbax-checkpoint-tmp"
    for part in ("weights", "optimizer"):
        (folder / part).mkdir(parents=True)
        (folder / part / "first").write_text("arrays")
        (folder / part / "second").write_text("arrays")
    return folder


@pytest.mark.parametrize("late_write", ["adds a file", "renames a file"])
def test_the_late_writes_of_a_failed_save_do_not_stop_its_deletion(tmp_path, unfinished, late_write, monkeypatch):
    real_unlink = os.unlink

    def unlink_beside_a_writer(name, *, dir_fd):
        monkeypatch.undo()
        if late_write == "adds a file":
            os.close(os.open("late", os.O_CREAT, dir_fd=dir_fd))
        else:
            os.rename(name, "late", src_dir_fd=dir_fd, dst_dir_fd=dir_fd)
        real_unlink(name, dir_fd=dir_fd)

    monkeypatch.setattr(os, "unlink", unlink_beside_a_writer)
    delete_unfinished(tmp_path)
    assert [path.name for path in unfinished.rglob("*") if path.is_file()] == ["late"]
    assert kept_steps(tmp_path) == []

    delete_unfinished(tmp_path)
    assert not unfinished.exists()


def test_a_deletion_that_the_system_refuses_is_an_error(tmp_path, unfinished, monkeypatch):
    def refuse(name, *, dir_fd):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(os, "unlink", refuse)
    with pytest.raises(OSError, match="Read-only"):
        delete_unfinished(tmp_path)


def test_a_run_that_validates_its_last_step_again_keeps_all_other_lines(tmp_path):
    kept = [MetricsLine(step=2, tokens=8, val_loss=3.0), MetricsLine(step=4, tokens=16, loss=2.5)]
    append_metrics(tmp_path, [*kept, MetricsLine(step=4, tokens=16, val_loss=2.0)])
    rewind_metrics(tmp_path, 4, validates_again=True)
    assert read_metrics(tmp_path) == kept
