"""What every launch does before it submits anything: the checks of `attnres plan`, and a statement of the cost."""

import textwrap
from pathlib import Path
from typing import NamedTuple

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import note, warn
from attnres_jax.parallel.hardware import CHIPS
from attnres_jax.records.study import StudyManifest
from sweeps.placement.machine import Machine
from sweeps.placement.plan import warn_of_study
from sweeps.placement.schedule import Schedule, missing_work, schedule_on
from sweeps.placement.shares import divide
from sweeps.placement.simulate import foresee
from sweeps.placement.tasks import Stage
from sweeps.placement.utilisation import UtilisationSources
from sweeps.planning.study import Study

_GIB = 2**30
_LINE_LENGTH = 100


class Fleet(NamedTuple):
    """The equal workers that a launch asks for."""

    chip: str
    """A key of `CHIPS`."""

    devices: int
    """Those of one worker, on all its hosts."""

    is_group: bool
    workers: int = 1

    def machine(self) -> Machine:
        return Machine.on_paper(self.devices, CHIPS[self.chip].usable_memory, self.is_group)


def check_and_price(study: Study, folder: Path | None, fleet: Fleet | None, force: bool) -> None:
    """Gives a plan's warnings, refuses a study that may not fit, and says what is left to train and what that costs.

    Args:
        study: The study.
        folder: Its folder, if this machine can look into it.
        fleet: What it will train on, if that is known.
        force: Whether a size that may not fit gets only a warning.
    """
    warn_of_study(study)
    whole = foresee(study, outcomes={})
    # Runs are found in a folder by their identities, which need the corpus.
    has_identities = all(run.store is not None for run in study.cells.values())
    missing = whole
    if folder is not None and has_identities and (folder / StudyManifest.FILE).exists():
        missing = missing_work(study, folder)
    schedule = None if fleet is None else _checked_schedule(study, whole, missing, fleet, force)

    tasks = [task for stage in missing for task in stage.tasks]
    trials = sum(task.is_trial for task in tasks)
    flops = sum(task.flops for task in tasks)
    part = "The whole study has" if missing is whole else "Left to train are"
    with_trials = f" and at least {trials} trial(s)" if trials else ""
    note(f"{part} {len(tasks) - trials} run(s){with_trials}: {flops:.3g} FLOPs.")
    if schedule is not None:
        note(textwrap.fill(schedule.describe(), _LINE_LENGTH))


def _checked_schedule(study: Study, whole: list[Stage], missing: list[Stage], fleet: Fleet, force: bool) -> Schedule:
    shares = divide(whole, fleet.machine(), study.config.jobs)
    utilisation = UtilisationSources().of(study.cells.values(), fleet.chip)
    schedule = schedule_on(missing, shares, fleet.workers, fleet.chip, utilisation)

    models = {task.model for stage in missing for task in stage.tasks}
    needs = {model: "more for its weights and optimizer alone" for model in shares.too_large if model in models}
    for slot in sorted(schedule.slots, key=lambda slot: slot.estimated_bytes):
        if not slot.is_likely_to_fit:
            needs[slot.size] = f"about {slot.estimated_bytes / _GIB:.0f} GiB"
    if not needs:
        return schedule

    memory = CHIPS[fleet.chip].usable_memory / _GIB
    sizes = "; ".join(f"{size} needs {need}" for size, need in needs.items())
    finding = f"Not every size is likely to fit {fleet.devices} x {fleet.chip}, of {memory:.0f} GiB each: {sizes}."
    if not force:
        raise UserError(
            f"{finding} Take more or larger chips, or leave those out with --set 'sizes=[...]'. If `attnres plan "
            "--target` shows that they fit, or other workers will take them, add --force."
        )
    warn(finding)
    return schedule
