"""Finding the shares of a study's jobs, so that a run which cannot fit costs one message before any compile."""

from collections.abc import Iterator

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import note
from attnres_jax.config import RunConfig
from attnres_jax.parallel.mesh import mesh_shape
from sweeps.placement.tasks import count_lanes
from sweeps.planning.spaces import BATCH
from sweeps.planning.study import Study
from sweeps.running.shares import Machine, Share, divide
from sweeps.running.survey import Survey


def divide_machine(study: Study, survey: Survey) -> list[Share]:
    """Returns the share of each of a study's jobs, and says what they are if there are several.

    Raises:
        UserError: The machine cannot be divided as the study asks, or one of its runs does not fit a share.
    """
    configs = list(_configs_to_fit(study))

    def check_fit(devices: int) -> None:
        for config in configs:
            try:
                mesh_shape(config, devices)
            except UserError as error:
                raise UserError(f"size {config.size_name}: {error}") from None

    machine = Machine.surveyed(survey)
    shares = divide(machine, study.config.jobs, count_lanes(study.reported_runs()), check_fit)
    if len(shares) > 1:
        each, left_over = divmod(machine.units, len(shares))
        idle = f" That leaves {machine.describe(left_over)} idle." if left_over else ""
        note(f"{len(shares)} jobs, with {machine.describe(each)} each.{idle}")
    return shares


def _configs_to_fit(study: Study) -> Iterator[RunConfig]:
    """Yields each cell's settings, and the same with each batch that tuning is to try."""
    tuning = study.config.tuning
    batches = tuning.settings.get(BATCH, []) if tuning else []
    for run in study.cells.values():
        yield run.config
        for batch in batches:
            yield run.config.model_copy(update={"train": run.config.train.model_copy(update={"batch": batch})})
