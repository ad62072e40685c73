"""The driver, with workers that are real processes but train nothing. Real ones are in end_to_end/test_jobs.py."""

import concurrent.futures
import errno
import os
import pathlib
import re
import sys
import time

import pytest

from attnres_jax.base.errors import UserError
from attnres_jax.parallel import hosts
from attnres_jax.records import leases
from attnres_jax.records.run import Result
from attnres_jax.records.study import StudyManifest
from sweeps.checkups import cluster
from sweeps.folders import run_files
from sweeps.folders.study_state import StudyState
from sweeps.process.resource_errors import DiskFullError
from sweeps.process.stop_request import StoppedError
from sweeps.running import driver, jobs, protocol, watchdog
from sweeps.running.driver import Driver
from tests.support.helpers import wait_for
from tests.sweeps.running.bench import SIZES, TUNING


def test_two_jobs_train_at_once_on_their_own_gpus_and_the_longest_first(bench, capsys):
    bench.driver({"large * 0 *": "await:large * 1 *", "large * 1 *": "await:large * 0 *"}, seeds=[0, 1]).sweep()
    assert [name.split()[0] for name in bench.started()] == ["large", "large", "small", "small"]
    gpus_by_worker = {event["pid"]: event["gpus"] for event in bench.events("start")}
    assert sorted(gpus_by_worker.values()) == ["0,1", "2,3"]
    notes = capsys.readouterr().err
    assert "2 jobs, with 2 GPUs each." in notes and "[run 4/4] small prenorm" in notes


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2, reason="needs 2 cores")
def test_workers_are_pinned_to_their_own_cores_and_the_driver_is_not(bench):
    ours = os.sched_getaffinity(0)
    bench.driver(platform="cpu", devices=1).sweep()
    first, second = (set(event["cores"]) for event in bench.events("start"))
    assert len(first) == len(second) == len(ours) // 2 and not first & second and first | second <= ours
    assert os.sched_getaffinity(0) == ours


def test_one_job_keeps_the_studys_order_which_leaves_whole_pairs(bench):
    bench.driver(jobs=1, variants=["prenorm", "block"], seeds=[0, 1]).sweep()
    expected = [f"{size} {name} {seed} 0.02" for seed in (0, 1) for size in SIZES for name in ("prenorm", "block")]
    assert bench.started() == expected
    assert [event["gpus"] for event in bench.events("start")] == [None] * 8


def test_one_sweep_retreats_from_a_rate_at_which_a_reported_run_diverges(bench):
    bench.driver({"large prenorm 1 0.02": "diverge"}, tuning=TUNING, seeds=[0, 1]).sweep()
    manifest = StudyManifest.read(bench.out)
    assert {(run.size, run.lr) for run in manifest.runs} == {("small", 0.02), ("large", 0.01)}
    assert {"large prenorm 0 0.01", "large prenorm 1 0.01"} <= set(bench.started())
    assert [(run.size, run.seed) for run in manifest.trials if run.searched == "retreat"] == [("large", 1)]


def test_the_waiting_runs_of_a_rate_that_was_given_up_are_dropped(bench):
    bench.driver({"a prenorm 0 0.02": "diverge"}, sizes=["a"], tuning=TUNING, seeds=[0, 1, 2], jobs=1).sweep()
    reported = [name for name in bench.started() if int(name.split()[2]) < 1000]
    assert reported == ["a prenorm 0 0.02", "a prenorm 0 0.01", "a prenorm 1 0.01", "a prenorm 2 0.01"]


def test_a_frozen_worker_is_ended_and_another_takes_its_run(bench, monkeypatch, capsys):
    monkeypatch.setattr(watchdog, "SECONDS_WHILE_TRAINING", 0.5)
    sweeper = bench.driver({"large *": "freeze_once"})
    sweeper.sweep()
    assert len({event["pid"] for event in bench.events("start") if event["name"].startswith("large")}) == 2
    assert all(sweeper.state.outcome(run).status == "finished" for run in sweeper.state.settled_runs())
    assert "large prenorm seed 0 did not save: it took no step" in capsys.readouterr().err


def test_a_run_that_always_hangs_fails_and_one_that_validates_for_long_does_not(bench, monkeypatch):
    monkeypatch.setattr(watchdog, "SECONDS_WHILE_TRAINING", 0.5)
    sweeper = bench.driver({"large *": "hang", "small *": "validate:3"})
    sweeper.sweep()
    assert sorted(name.split()[0] for name in bench.started()) == ["large"] * 3 + ["small"]
    small, large = (Result.read(sweeper.state.folder_of(run)) for run in sweeper.state.settled_runs())
    assert (small.status, large.status) == ("finished", "failed") and "it took no step" in large.error


def test_an_idle_worker_exits_while_another_still_trains(bench, monkeypatch):
    monkeypatch.setattr(jobs, "_IDLE_SECONDS", 0.1)
    bench.driver({"large *": "outlive:small *"}).sweep()
    assert len(bench.events("end")) == 2


def test_a_size_is_tuned_and_trained_while_a_trial_of_another_still_runs(bench):
    sweeper = bench.driver({"large prenorm 1000 0.005": "await:small prenorm 0 *"}, tuning=TUNING)
    sweeper.sweep()
    events = [(event["event"], event["name"]) for event in bench.events("start", "end")]
    assert events.index(("start", "small prenorm 0 0.02")) < events.index(("end", "large prenorm 1000 0.005"))
    trials = [f"{size} prenorm 1000 {lr}" for size in SIZES for lr in (0.0025, 0.005, 0.01, 0.02, 0.04)]
    trials += [f"{size} prenorm 1001 0.02" for size in SIZES]
    assert sorted(bench.started()) == sorted([*trials, "small prenorm 0 0.02", "large prenorm 0 0.02"])
    assert [run.lr for run in StudyManifest.read(bench.out).runs] == [0.02, 0.02]


def test_a_trunks_runs_go_shortest_first_one_at_a_time_and_know_their_siblings(bench):
    base = {"train": {"steps": None}, "optimizer": {"schedule": "wsd", "warmup_steps": 2}}
    bench.driver(sizes=["a"], horizons=[8, 2, 4], seeds=[0, 1], base=base, jobs=4).sweep()
    for seed in "01":
        events = [event for event in bench.events("start", "end") if event["name"].split()[-2] == seed]
        assert [event["event"] for event in events] == ["start", "end"] * 3
        orders = [event["order"] for event in events[::2]]
        folders = [order["folder"] for order in orders]
        assert [Result.read(pathlib.Path(folder)).horizon for folder in folders] == [2, 4, 8]
        assert all(sorted([order["folder"], *order["trunk_folders"]]) == sorted(folders) for order in orders)


def test_the_folder_is_read_and_the_study_planned_hardly_more_often_for_many_more_runs(bench, monkeypatch):
    calls = {"read_outcomes": 0, "update": 0}

    def counting(owner, name):
        real = getattr(owner, name)

        def counted(*arguments):
            calls[name] += 1
            return real(*arguments)

        monkeypatch.setattr(owner, name, counted)

    counting(driver, "read_outcomes")
    counting(StudyState, "update")
    monkeypatch.setattr(driver, "_SHARE_OF_TRIALS_BETWEEN_PLANS", 1 / 4)
    tuning = {"protocol": "equal", "lrs": [0.01, 0.02, 0.04], "seeds": list(range(100, 120))}
    bench.driver(sizes=["a"], tuning=tuning, seeds=list(range(20))).sweep()
    assert len(bench.started()) == 60 + 1 + 20
    # Once at each end, once for each quarter of the trials, once for each job as they run out, and once for the
    # further seed.
    assert calls["read_outcomes"] == 2 and calls["update"] <= 2 + 4 + 3 + 1


@pytest.mark.parametrize(
    ("act", "error"), [("die", "killed by signal 9.*memory.*train.accumulate"), ("exit:1", "ended with an error")]
)
def test_a_crash_fails_its_run_alone_and_the_next_sweep_retries_only_that(bench, capsys, act, error):
    sweeper = bench.driver({"large * 0 *": act}, seeds=[0, 1])
    sweeper.sweep()
    results = [Result.read(sweeper.state.folder_of(run)) for run in sweeper.state.settled_runs()]
    assert [result.status for result in results] == ["finished", "failed", "finished", "finished"]
    assert re.search(error, results[1].error)
    assert ("last words" in capsys.readouterr().err) == (act == "exit:1")
    bench.driver(seeds=[0, 1]).sweep()
    assert bench.started()[4:] == ["large prenorm 0 0.02"]
    assert "3 of 4 runs are already done." in capsys.readouterr().err


def test_a_run_that_another_process_holds_is_passed_over_and_taken_once_it_is_free(bench, monkeypatch):
    monkeypatch.setattr(driver, "_RETRY_SECONDS", 0.01)
    sweeper = bench.driver()
    sweeper.state.prepare_folder()
    sweeper.state.write_manifest()
    large = sweeper.state.settled_runs()[1]
    folder = sweeper.state.folder_of(large)
    run_files.announce(large, folder)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        with leases.hold(folder):
            sweeping = pool.submit(sweeper.sweep)
            wait_for(lambda: bench.events("end") or sweeping.done(), None)
            assert bench.started() == ["small prenorm 0 0.02"]
        sweeping.result()
    assert bench.started() == ["small prenorm 0 0.02", "large prenorm 0 0.02"]


def test_two_drivers_of_two_jobs_train_each_run_of_a_tuned_study_once(bench, monkeypatch):
    monkeypatch.setattr(driver, "_RETRY_SECONDS", 0.01)
    sweepers = [bench.driver(tuning=TUNING, seeds=[0, 1]) for _ in range(2)]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(Driver.sweep, sweepers))
    assert len(bench.started()) == len(set(bench.started())) == 12 + 4
    assert all(sweeper.state.is_done(run) for sweeper in sweepers for run in sweeper.state.settled_runs())
    assert all(run.folder for run in StudyManifest.read(bench.out).runs)


def test_a_stop_waits_for_a_slow_save_and_ends_only_the_worker_that_hangs(bench, monkeypatch):
    monkeypatch.setattr(watchdog, "SECONDS_AFTER_STOP", 1.0)
    error = bench.stop_when_waiting(bench.driver({"large *": "save:2.5", "small *": "hang"}), workers=2)
    assert isinstance(error, StoppedError)
    assert [event["name"].split("-")[0] for event in bench.events("saved")] == ["large"]
    assert str(error).splitlines() == [
        "small prenorm seed 0 did not save: it took no step and wrote nothing for 1 s, and was ended. It will start "
        "again from step 0.",
        "Stopped. Run the same command to resume.",
    ]
    assert not list(bench.out.glob("runs/*/result.json"))


@pytest.mark.parametrize(
    ("status", "start"),
    [
        (143, "Stopped and saved."),
        (1, "large prenorm seed 0 did not save: its process ended with an error."),
        (protocol.DISK_FULL, "large prenorm seed 0 did not save: the disk is full."),
    ],
)
def test_a_stop_says_saved_only_if_every_job_saved(bench, status, start):
    error = bench.stop_when_waiting(bench.driver({"large *": f"save:0:{status}", "small *": "save:0"}), workers=2)
    assert str(error).startswith(start) and "small" not in str(error)


def test_a_worker_that_is_told_to_stop_stops_the_whole_sweep(bench):
    with pytest.raises(StoppedError, match="Stopped and saved"):
        bench.driver({"large *": "exit:143", "small *": "save:0"}, seeds=[0, 1], jobs=4).sweep()
    assert len(bench.events("saved")) == 2


def test_a_keyboard_interrupt_lets_the_jobs_save_before_it_goes_on(bench, monkeypatch):
    real_wait = jobs.Jobs.wait

    def interrupted_wait(self, is_stopping=False):
        if not is_stopping and len(bench.events("waits")) == 2:
            raise KeyboardInterrupt
        real_wait(self, is_stopping)

    monkeypatch.setattr(jobs.Jobs, "wait", interrupted_wait)
    with pytest.raises(KeyboardInterrupt):
        bench.driver({"*": "save:0.05"}).sweep()
    assert len(bench.events("saved")) == 2


def test_a_full_disk_in_a_worker_stops_the_sweep_and_fails_no_run(bench, capsys):
    acts = {"large * 0 *": f"exit:{protocol.DISK_FULL}", "large * 1 *": f"save:0:{protocol.DISK_FULL}"}
    with pytest.raises(DiskFullError, match=f"The disk that holds {bench.out} is full"):
        bench.driver(acts, seeds=[0, 1]).sweep()
    assert len(bench.started()) == 2 and not list(bench.out.glob("runs/*/result.json"))
    assert "warning" not in capsys.readouterr().err


def test_a_full_disk_in_the_driver_gives_the_same_message(bench, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    monkeypatch.setattr(run_files, "announce", refuse)
    with pytest.raises(DiskFullError, match="is full, or its quota is used up"):
        bench.driver().sweep()


def test_a_stop_ends_a_survey_that_hangs(bench, monkeypatch):
    sweeper = bench.driver()
    monkeypatch.setattr(protocol, "COMMAND", (sys.executable, "-IS", "-c", "import time; time.sleep(60)"))
    start = time.monotonic()
    assert isinstance(bench.stop_when_waiting(sweeper, workers=0), StoppedError)
    assert time.monotonic() - start < 30


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"jobs": 5}, "Cannot run 5 jobs: this process may use only 4 GPUs. Use fewer, or --jobs auto."),
        ({"jobs": 4, "base": {"mesh": {"fsdp": 2}}}, "Each of 4 jobs gets 1 GPU, .*size small: .*needs 2 devices"),
        ({"memory": 10_000}, "No run's weights and optimizer fit the memory of 4 GPUs"),
        ({"memory": 20_000}, "Each of 2 jobs gets 2 GPUs, which does not suit size small: its weights"),
    ],
)
def test_jobs_that_do_not_fit_are_refused_before_anything_is_written(bench, settings, message):
    with pytest.raises(UserError, match=message):
        bench.driver(**settings).sweep()
    assert os.listdir(bench.out) == []


def test_a_size_that_this_machine_cannot_hold_is_left_to_another(bench, capsys):
    sizes = {"small": {}, "wide": {"model": {"width": 512}}}
    bench.driver(sizes=sizes, memory=1_000_000, jobs="auto", tuning=TUNING).sweep()
    assert {name.split()[0] for name in bench.started()} == {"small"} and "small prenorm 0 0.02" in bench.started()
    assert "do not fit the memory of 4 GPUs, and are left out: wide." in capsys.readouterr().err


def test_runs_of_mixed_shares_never_have_a_gpu_at_the_same_time(bench, capsys):
    sizes = {"small": {}, "large": {"mesh.data": 2, "train.steps": 11}, "huge": {"mesh.data": 4, "train.steps": 12}}
    bench.driver(sizes=sizes, jobs="auto", seeds=[0, 1, 2]).sweep()
    in_use = {}
    for event in bench.events("start", "end"):
        if event["event"] == "end":
            del in_use[event["name"]]
            continue
        gpus = set((event["gpus"] or "0,1,2,3").split(","))
        assert len(gpus) == {"small": 1, "large": 2, "huge": 4}[event["name"].split()[0]]
        assert all(gpus.isdisjoint(others) for others in in_use.values())
        in_use[event["name"]] = gpus
    assert len(bench.started()) == 9 and "a run gets at small: 1; large: 2; huge: 4." in capsys.readouterr().err


def test_much_padding_gets_a_warning(bench, capsys):
    bench.driver(base={"train": {"batch": 3}}, jobs=1).sweep()
    assert "over its devices and parts, so 25% of its rows are padding" in capsys.readouterr().err


def test_a_share_of_tpu_chips_that_does_not_start_gives_way_to_one_that_does(bench, capsys):
    bench.driver(platform="tpu", devices=8, jobs="auto", sizes=["a"], seeds=[0, 1]).sweep()
    assert sorted(event["gpus"] for event in bench.events("start")) == ["0", "1"]
    assert "No run gets 4 TPU chips, as JAX could not start on 4 TPU chips: the chips do not" in capsys.readouterr().err
    with pytest.raises(UserError, match="Cannot run 2 jobs: a process does not start on 4 TPU chips"):
        bench.driver(platform="tpu", devices=8, jobs=2, sizes=["a"], seeds=[2]).sweep()


def test_the_doctor_tries_each_chip(bench):
    bench.driver(platform="tpu", devices=4)
    assert cluster.check_shares() == {"status": "ok", "detail": "a process starts on each of 4 TPU chips"}


def test_a_cluster_that_has_one_host_is_divided_like_any_machine(bench, monkeypatch):
    monkeypatch.setenv(hosts.COORDINATOR, "auto")
    monkeypatch.setenv(hosts.PROCESSES, "")
    bench.driver().sweep()
    assert sorted(event["gpus"] for event in bench.events("start")) == ["0,1", "2,3"]
