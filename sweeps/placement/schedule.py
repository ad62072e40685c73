"""What `attnres plan --devices` shows: who would run where, for how long, and how well that fills the devices.

Up to eight devices are one machine. More are cut into equal machines, as the launchers' `--workers` start them: nodes
of eight GPUs, which divide themselves, or slices of several hosts, which train one run at a time.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import three_digits
from attnres_jax.parallel.hardware import CHIPS
from attnres_jax.records.files import Record, is_litter
from attnres_jax.records.run import last_checkpoint
from attnres_jax.records.study import RUNS, StudyManifest, read_outcomes, run_folders
from attnres_jax.training.layout import estimated_bytes, is_likely_to_fit
from sweeps.placement.machine import Machine
from sweeps.placement.shares import LOSS_PER_DOUBLING, Shares, divide
from sweeps.placement.simulate import Booking, end_of, foresee, simulate, useful_time
from sweeps.placement.tasks import Stage, Task
from sweeps.placement.utilisation import Basis, Utilisation
from sweeps.planning.runs import former_identities, identity_in
from sweeps.planning.study import Study

DEFAULT_CHIP = "v5p"
MAX_DEVICES = 2**16
_DEVICES_PER_MACHINE = 8
_SECONDS_PER_HOUR = 3600
_BASES = {
    "stated": "as you stated",
    "pilot": "as the pilot measured",
    "backbone": "our estimate for the backbone; `plan --pilot` on this chip would measure it",
}


class Slot(Record):
    """Where and when one run or trial would train."""

    kind: Literal["trial", "run"]
    """Whether it is a tuning trial or a reported run."""

    size: str
    """The name of its size."""

    variant: str
    """The name of its variant."""

    seed: int
    """Its seed."""

    worker: int
    """The number of its machine or slice, from 0."""

    first_device: int
    """The first of its devices, among those of that machine."""

    devices: int
    """How many devices it has."""

    mesh: dict[str, int]
    """The size of each axis of its mesh."""

    accumulate: int
    """The parts in which it takes a batch."""

    padded_rows: int
    """The masked rows that are added to each batch."""

    estimated_bytes: int
    """The peak memory of one of its devices, estimated from shapes."""

    is_likely_to_fit: bool
    """Whether that leaves a margin of the chip's memory."""

    start_hours: float
    """When it starts, from the start of the sweep."""

    end_hours: float
    """When it ends."""


class Schedule(Record):
    """A study on a number of devices. Its times are estimates."""

    devices: int
    """The devices that were asked for."""

    chip: str
    """The kind of device whose memory and peak FLOP/s are assumed."""

    utilisation: float
    """The share of that peak which a run on one device is assumed to reach."""

    utilisation_basis: Basis
    """Whether the user stated that share, a pilot measured it, or it is the estimate for the backbone."""

    loss_per_doubling: float
    """The share of its efficiency that a run is assumed to lose each time that its devices double."""

    workers: int
    """The number of machines or slices."""

    devices_per_worker: int
    """The devices of each."""

    hours: float
    """The time until the last run ends."""

    occupancy: float | None
    """The device time that is spent on real rows, over all device time until then. It is None if nothing is left."""

    slots: list[Slot]
    """The runs and trials, in the order of their starts."""

    def describe(self) -> str:
        """Returns the time and the cost in words, with what they assume."""
        if self.occupancy is None:
            return "Nothing is left to train."
        workers = f", as {self.workers} workers of {self.devices_per_worker}" if self.workers > 1 else ""
        return (
            f"On {self.devices} x {self.chip}{workers}, the last run ends after about {three_digits(self.hours)} "
            f"hours, which is {three_digits(self.devices * self.hours)} device-hours at an occupancy of "
            f"{self.occupancy:.0%}. This is an estimate. It assumes {100 * self.utilisation:.3g}% of the peak on "
            f"one device ({_BASES[self.utilisation_basis]}), {self.loss_per_doubling:.0%} less each time that a "
            "run's devices double, no time outside the steps, and tuning that ends as soon as it can."
        )


class _Cluster(NamedTuple):
    shares: Shares
    machines: int


def make_schedule(
    whole: Sequence[Stage],
    missing: Sequence[Stage],
    jobs: int | Literal["auto"],
    devices: int,
    chip: str,
    utilisation: Utilisation,
) -> Schedule:
    """Cuts `devices` into the machines on which a study ends soonest, and plays its sweep through.

    Args:
        whole: All of the study, from which the machines and the shares follow.
        missing: The part of it that is still to be trained.
        jobs: The study's setting.
        devices: The number of devices.
        chip: A key of `CHIPS`.
        utilisation: The share of its peak that a run on one device reaches.
    """
    if not 1 <= devices <= MAX_DEVICES:
        raise UserError(f"--devices must be between 1 and {MAX_DEVICES:,}, got {devices}.")
    shares, machines = _best_cluster(whole, jobs, devices, chip)
    return schedule_on(missing, shares, machines, chip, utilisation, spare=devices % shares.machine.devices)


def schedule_on(
    missing: Sequence[Stage], shares: Shares, machines: int, chip: str, utilisation: Utilisation, spare: int = 0
) -> Schedule:
    """Plays a sweep through on so many machines. `spare` devices belong to none, and are paid for too."""
    devices = machines * shares.machine.devices + spare
    bookings = simulate(missing, shares, machines)
    flops_per_hour = CHIPS[chip].peak_flops * utilisation.share * _SECONDS_PER_HOUR
    end = end_of(bookings)
    return Schedule(
        devices=devices,
        chip=chip,
        utilisation=utilisation.share,
        utilisation_basis=utilisation.basis,
        loss_per_doubling=LOSS_PER_DOUBLING,
        workers=machines,
        devices_per_worker=shares.machine.devices,
        hours=end / flops_per_hour,
        occupancy=useful_time(bookings, shares) / (devices * end) if end else None,
        slots=[_slot(booking, shares, flops_per_hour) for booking in bookings],
    )


def missing_work(study: Study, folder: Path) -> list[Stage]:
    """Returns what a study's folder lacks. Of a run that was interrupted, that is the steps after its checkpoint."""
    is_empty = not folder.exists() or all(is_litter(path.name) for path in folder.iterdir())
    if not is_empty and not (folder / StudyManifest.FILE).exists():
        raise UserError(f"{folder} is not the folder of a study: it has no {StudyManifest.FILE}.")
    study = dataclasses.replace(study, with_code=former_identities(run_folders(folder)), _runs={})
    outcomes = read_outcomes(folder)
    names = {identity_in(name): name for name in outcomes}

    def what_is_left(task: Task) -> Task:
        name = names.get(task.run.identity)
        steps_done = last_checkpoint(folder / RUNS / name) if name else None
        share_left = 1 - (steps_done or 0) / task.run.account.steps
        return dataclasses.replace(task, flops=min(task.flops, share_left * task.run.account.flops))

    stages = foresee(study, {identity_in(name): outcome for name, outcome in outcomes.items() if outcome})
    return [Stage([what_is_left(task) for task in stage.tasks], stage.waits_for) for stage in stages]


def _best_cluster(stages: Sequence[Stage], jobs: int | Literal["auto"], devices: int, chip: str) -> _Cluster:
    """Machines on which every run is likely to fit come first. If none will do, the largest says why."""
    clusters = []
    refusal = None
    for machine in _machines(devices, chip):
        try:
            shares = divide(stages, machine, jobs)
            if shares.too_large:
                raise UserError(f"size {shares.too_large[0]} does not fit the memory of {machine.devices} devices.")
            clusters.append(_Cluster(shares, machines=devices // machine.devices))
        except UserError as error:
            refusal = error
    if not clusters:
        raise UserError(f"--devices {devices} of {chip}: {refusal}")

    def drawbacks(cluster: _Cluster) -> tuple[bool, float]:
        bookings = simulate(stages, cluster.shares, cluster.machines)
        is_tight = not all(_is_likely_to_fit(booking.task, cluster.shares) for booking in bookings)
        return is_tight, end_of(bookings)

    return min(clusters, key=drawbacks)


def _machines(devices: int, chip: str) -> Iterator[Machine]:
    """Yields each kind of machine that `devices` could be cut into, smallest first."""
    sizes = [2**power for power in range(devices.bit_length()) if _DEVICES_PER_MACHINE <= 2**power < devices]
    for size in [*sizes, devices]:
        is_one_machine = size <= _DEVICES_PER_MACHINE and (devices == size or CHIPS[chip].gpu is not None)
        yield Machine.on_paper(size, CHIPS[chip].usable_memory, is_group=not is_one_machine)


def _is_likely_to_fit(task: Task, shares: Shares) -> bool:
    return is_likely_to_fit(shares.layout_of(task), task.run.account, shares.machine.memory)


def _slot(booking: Booking, shares: Shares, flops_per_hour: float) -> Slot:
    task = booking.task
    layout = shares.layout_of(task)
    return Slot(
        kind="trial" if task.is_trial else "run",
        size=task.run.config.size_name,
        variant=task.run.config.variant,
        seed=task.run.config.seed,
        worker=booking.machine,
        first_device=booking.span.start,
        devices=len(booking.span),
        mesh=layout.mesh.model_dump(),
        accumulate=layout.train.accumulate,
        padded_rows=layout.padded_batch(layout.mesh.data or 1) - layout.train.batch,
        estimated_bytes=round(estimated_bytes(layout, task.run.account)),
        is_likely_to_fit=_is_likely_to_fit(task, shares),
        start_hours=booking.start / flops_per_hour,
        end_hours=booking.end / flops_per_hour,
    )
