"""What many workers of one launch spend on a study between them. They are fakes, which train nothing."""

import concurrent.futures
import time

import pytest

from attnres_jax.base.errors import UserError
from attnres_jax.records import leases
from attnres_jax.records.run import Result
from sweeps.folders import run_claim
from sweeps.folders.run_claim import LAUNCHED, claim_run
from sweeps.process.stop_request import StopRequest
from sweeps.running import driver, jobs
from sweeps.running.driver import Driver
from tests.support.helpers import wait_for
from tests.sweeps.running.bench import TUNING


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    monkeypatch.setenv(LAUNCHED, str(int(time.time())))
    monkeypatch.setattr(driver, "_RETRY_SECONDS", 0.01)


def sweep_together(sweepers):
    with concurrent.futures.ThreadPoolExecutor(len(sweepers)) as pool:
        list(pool.map(Driver.sweep, sweepers))


def statuses(sweeper):
    return [Result.read(sweeper.state.folder_of(run)).status for run in sweeper.state.settled_runs()]


@pytest.mark.parametrize("is_launched", [True, False])
def test_a_run_that_always_fails_costs_five_workers_three_attempts(bench, monkeypatch, is_launched):
    if not is_launched:
        monkeypatch.delenv(LAUNCHED)
    sweepers = [bench.driver({"large *": "die"}) for _ in range(5)]
    sweep_together(sweepers)
    assert sorted(name.split()[0] for name in bench.started()) == ["large"] * 3 + ["small"]
    assert statuses(sweepers[0]) == ["finished", "failed"]


def test_a_restarted_worker_gets_no_more_attempts_and_the_user_does(bench, monkeypatch, capsys):
    for _ in range(2):
        bench.driver({"large *": "die"}).sweep()
    assert len(bench.started()) == 1 + 3 and "is given up after 3 attempts" in capsys.readouterr().err
    monkeypatch.setenv(LAUNCHED, str(int(time.time()) + 60))  # The launcher's clock may be ahead.
    bench.driver({"large *": "die"}).sweep()
    assert len(bench.started()) == 1 + 6


def test_attempts_that_save_further_steps_are_never_too_many(bench):
    sweeper = bench.driver({"large *": "progress:6"})
    sweeper.sweep()
    assert len(bench.started()) == 1 + 6 and statuses(sweeper) == ["finished"] * 2


def test_attempts_that_take_their_machines_with_them_count(bench):
    sweeper = bench.driver()
    sweeper.state.prepare_folder()
    sweeper.state.write_manifest()
    large = sweeper.state.settled_runs()[1]
    folder = sweeper.state.folder_of(large)
    for _ in range(3):
        leases.cancel(folder, claim_run(large, folder, run_claim.launch_time()).reservation)
    sweeper.sweep()
    assert bench.started() == ["small prenorm 0 0.02"] and "machine was lost" in Result.read(folder).error


def test_preemptions_with_notice_are_no_attempts(bench):
    for count in range(1, 5):
        bench.stop_when_waiting(bench.driver({"*": "save:0"}, sizes=["a"]), workers=count)
        bench.stop = StopRequest()
    sweeper = bench.driver(sizes=["a"])
    sweeper.sweep()
    assert statuses(sweeper) == ["finished"]


def test_no_worker_is_started_for_a_run_that_another_gets(bench, monkeypatch):
    orders = []
    start = jobs.Jobs.start
    monkeypatch.setattr(jobs.Jobs, "start", lambda *given: (orders.append(given[3].folder), start(*given)))
    sweep_together([bench.driver(tuning=TUNING, seeds=[0, 1]) for _ in range(4)])
    assert len(orders) == len(set(orders)) == 12 + 4


@pytest.mark.parametrize(("tuning", "leaves"), [(None, True), (TUNING, False)])
def test_an_idle_worker_leaves_unless_tuning_will_bring_more(bench, monkeypatch, tuning, leaves):
    monkeypatch.setattr(driver, "_IDLE_LEASES", 0.2 / leases.LEASE_SECONDS)
    sweeper = bench.driver(tuning=tuning)
    sweeper.state.prepare_folder()
    sweeper.state.update({})
    sweeper.state.write_manifest()
    awaited = (sweeper.state.tuning.trials or sweeper.state.settled_runs())[-1]
    folder = sweeper.state.folder_of(awaited)
    folder.mkdir(parents=True)
    with concurrent.futures.ThreadPoolExecutor() as pool, leases.hold(folder):
        sweeping = pool.submit(sweeper.sweep)
        wait_for(lambda: "small prenorm 0 0.02" in bench.started(), None)
        concurrent.futures.wait([sweeping], timeout=30 if leaves else 2)
        assert sweeping.done() == leaves
    assert sweeping.result() is None and sweeper.has_left == leaves


def test_a_new_worker_outwaits_the_lease_of_the_one_that_it_replaces(bench, monkeypatch):
    sweeper = bench.driver(sizes=["a"])
    sweeper.state.prepare_folder()
    sweeper.state.write_manifest()
    folder = sweeper.state.folder_of(sweeper.state.settled_runs()[0])
    folder.mkdir(parents=True)
    monkeypatch.setattr(leases, "LEASE_SECONDS", 2.0)
    leases.reserve(folder)  # Like the lease of a lost host, it is neither renewed nor released.
    sweeper.sweep()
    assert statuses(sweeper) == ["finished"]


@pytest.mark.parametrize("text", ["yes", "-1", "1e9", "1700000000000"])
def test_a_time_of_launch_that_is_none_is_refused(monkeypatch, text):
    monkeypatch.setenv(LAUNCHED, text)
    with pytest.raises(UserError, match="seconds since 1970"):
        run_claim.launch_time()
