"""Training one run that belongs to no study, in the caller's own process."""

from pathlib import Path

import jax

from attnres_jax.parallel import hardware
from attnres_jax.training.layout import lay_out
from sweeps.planning.runs import Run, warn_of_repetition
from sweeps.process.stop_request import StopRequest
from sweeps.running.execution import Ending, execute


def train_run(run: Run, folder: Path, stop: StopRequest | None = None) -> Ending:
    """Trains a run on all of this process's devices, or resumes it, or finds that it is done.

    Args:
        run: The run, from `load_run`.
        folder: A new or empty folder, or one that holds this run.
        stop: Is asked after each step whether to save and stop.

    Raises:
        StoppedError: `stop` asked for it, and the run is saved.
        UserError: The run does not fit the devices, or the folder is busy or holds something else.
    """
    # Checked first, so that a mesh which cannot work is the user's mistake and not a failed run.
    lay_out(run.config, run.account, jax.device_count(), hardware.device_memory())
    warn_of_repetition([run])
    return execute(run, folder, stop or StopRequest())
