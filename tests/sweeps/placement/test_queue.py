"""The order of runs, and the estimate of the time left, on runs that are nothing but their lengths."""

import types

import pytest
from hypothesis import given, strategies

from sweeps.placement.machine import Machine
from sweeps.placement.queue import RunQueue
from sweeps.placement.shares import Shares
from sweeps.placement.simulate import end_of, simulate
from sweeps.placement.tasks import Missing, Stage
from sweeps.running.jobs import Attempt
from sweeps.running.progress import SweepBars


def task(name, length, program="", size="a"):
    account = types.SimpleNamespace(steps=100, flops=length)
    run = types.SimpleNamespace(account=account, config=types.SimpleNamespace(size_name=size), identity=name)
    facts = {"lane": name, "is_trial": False, "flops": length, "length": length, "program": program}
    return types.SimpleNamespace(run=run, model=size, **facts)


class PerfectShares(Shares):
    def speed_of(self, task):
        return self.units_of(task)


def shares_of(devices, **units):
    return PerfectShares(Machine("cuda", devices), units or {"a": 1}, most_jobs=devices)


def play(tasks, jobs):
    """Returns when the last task ends, the tasks in their order, and how many programs were compiled."""
    bookings = simulate([Stage(tasks)], shares_of(jobs))
    compiled = {(booking.span, booking.task.program) for booking in bookings}
    return end_of(bookings), [booking.task for booking in bookings], len(compiled)


def test_small_runs_do_not_keep_a_long_wide_one_waiting_for_ever():
    first = [task(number, 10 + number) for number in range(4)]
    first[0].is_trial = True
    later = [task("wide", 1000, size="wide"), *(task(number, 10) for number in range(4, 40))]
    bookings = simulate([Stage(first), Stage(later, frozenset([0]))], shares_of(4, a=1, wide=2))
    (wide,) = (booking for booking in bookings if booking.task.lane == "wide")
    assert wide.start <= 13 and len(bookings) == 41


def test_each_job_keeps_to_its_own_program_among_runs_of_about_one_length():
    lengths = {"large prenorm": 100, "large block": 103, "small prenorm": 10, "small block": 11}
    tasks = [task((program, seed), length, program) for seed in range(3) for program, length in lengths.items()]
    end, _, compiled = play(tasks, jobs=2)
    assert compiled <= 5 and end <= 1.03 * sum(one.length for one in tasks) / 2


@given(strategies.lists(strategies.tuples(strategies.integers(1, 99), strategies.sampled_from("abc")), min_size=1))
def test_every_task_is_taken_once_and_none_before_a_much_longer_one(kinds):
    tasks = [task(number, length, program) for number, (length, program) in enumerate(kinds)]
    _, taken, _ = play(tasks, jobs=3)
    assert sorted(one.lane for one in taken) == list(range(len(tasks)))
    for index, one in enumerate(taken):
        assert one.length >= 0.7 * max(later.length for later in taken[index:])


def attempt(task, steps, seconds):
    return Attempt(task, None, None, None, None, start_time=0, first_step=0, step=steps, step_time=seconds)


def test_the_time_left_counts_each_size_at_its_own_speed_and_divides_by_the_jobs():
    small = [task(number, 100, size="small") for number in range(11)]
    large = [task(number, 1000, size="large") for number in range(11, 14)]
    shares = shares_of(2, small=1, large=1)
    queue = RunQueue(shares)
    bars = SweepBars(queue, visible=False)
    queue.update(Missing(small[1:] + large))
    assert bars.seconds_left([]) is None
    # A small run takes 20 s, and a large one 50 s.
    bars.finish(small[0], attempt(small[0], steps=99, seconds=19), now=20)
    half_done = attempt(large[0], steps=50, seconds=25)
    assert bars.seconds_left([half_done]) == pytest.approx((10 * 20 + 2.5 * 50) / 2)
    queue.update(Missing(large[:1]))
    assert bars.seconds_left([half_done]) == pytest.approx(25)


def test_an_update_drops_what_is_no_longer_called_for_unless_it_is_running():
    shares = shares_of(4)
    queue, pool = RunQueue(shares), shares.new_pool()
    running, deferred, waiting, new = (task(number, 1000 / 2**number) for number in range(4))
    queue.update(Missing([running, deferred, waiting]))
    assert [queue.take(pool)[0], queue.take(pool)[0]] == [running, deferred]
    queue.defer(deferred)
    queue.update(Missing([new]))
    queue.retry_deferred()
    assert queue.tasks_to_come() == [new, running]
