"""Dividing the machine before a sweep, so that a run which cannot fit costs one message before any compile."""

from attnres_jax.base.messages import note, warn
from attnres_jax.parallel import hosts
from sweeps.placement.machine import Machine
from sweeps.placement.shares import Shares, divide
from sweeps.placement.simulate import foresee
from sweeps.placement.tasks import Stage
from sweeps.planning.study import Study
from sweeps.running.probes import Survey

# From this share of a batch on, its padding gets a warning.
_NOTABLE_PADDING = 0.2


def divide_machine(study: Study, survey: Survey) -> Shares:
    """Returns the shares of a study's runs, and says what they are unless each run has the whole machine.

    Raises:
        UserError: The machine cannot be divided as the study asks, or one of its runs does not fit a share.
    """
    machine = Machine.here(survey.platform, survey.devices, survey.devices_per_chip, survey.memory, hosts.in_group())
    stages = foresee(study, outcomes={})
    shares = divide(stages, machine, study.config.jobs)
    if survey.is_leader:
        _describe(shares)
        _warn_of_padding(stages, shares)
    return shares


def _describe(shares: Shares) -> None:
    machine = shares.machine
    if shares.too_large:
        names = ", ".join(shares.too_large)
        warn(f"These sizes do not fit the memory of {machine.describe(machine.units)}, and are left out: {names}.")
    distinct = set(shares.units.values())
    if len(distinct) > 1:
        parts = [f"{model}: {units}" for model, units in shares.units.items()]
        note(f"Of {machine.describe(machine.units)}, a run gets at {'; '.join(parts)}.")
    elif shares.usable_units > max(distinct):
        (each,) = distinct
        jobs = shares.usable_units // each
        left_over = machine.units - jobs * each
        idle = f" That leaves {machine.describe(left_over)} idle." if left_over else ""
        note(f"{jobs} jobs, with {machine.describe(each)} each.{idle}")


def _warn_of_padding(stages: list[Stage], shares: Shares) -> None:
    tasks = [task for stage in stages for task in stage.tasks if task.model in shares.units]
    worst = min(tasks, key=shares.real_share_of)
    padding = 1 - shares.real_share_of(worst)
    if padding >= _NOTABLE_PADDING:
        warn(
            f"The batch of {worst.model} does not split evenly over its devices and parts, so {padding:.0%} of "
            "its rows are padding. That changes no result, but takes time."
        )
