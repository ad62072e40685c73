"""What every launcher needs: running or showing a scheduler's command, and the notice to ask it for."""

import shlex
import shutil
import subprocess
from collections.abc import Iterable, Sequence

from attnres_jax.base.errors import UserError
from attnres_jax.training.layout import least_bytes
from sweeps.planning.runs import Run

_SECONDS_FOR_ANY_RUN = 180
# A cautious rate for a shared file system or a bucket.
_BYTES_PER_SECOND = 100e6


def require(program: str) -> None:
    """Refuses to go on if a scheduler's program is not installed, before anything has been written."""
    if shutil.which(program) is None:
        raise UserError(f"{program} is not on the PATH. Add --dry-run to see what would be run.")


def set_options(assignments: Sequence[str]) -> list[str]:
    """Returns the arguments that pass these `KEY=VALUE` texts on to another `attnres` command."""
    return [f"--set={assignment}" for assignment in assignments]


def run(command: Sequence[str], dry_run: bool, script: str | None = None) -> str:
    """Runs a command, and raises an `OSError` if it fails.

    Args:
        command: The program and its arguments, which no shell interprets.
        dry_run: Whether only to print it, in a form that a shell would take.
        script: What the command reads on stdin.

    Returns:
        The command's output if it was given a script. Otherwise the output passes through, and this is empty.
    """
    if dry_run:
        here_document = "" if script is None else f" <<'END_OF_SCRIPT'\n{script}END_OF_SCRIPT"
        print(shlex.join(command) + here_document)
        return ""
    output = None if script is None else subprocess.PIPE
    done = subprocess.run(command, input=script, stdout=output, text=True, check=False)
    if done.returncode:
        raise OSError(f"{command[0]} ended with status {done.returncode}.")
    return done.stdout or ""


def seconds_to_save(runs: Iterable[Run]) -> int:
    """Returns the time in which the largest of these runs should be able to end its step and save."""
    largest = max(least_bytes(run.config, run.account) for run in runs)
    return _SECONDS_FOR_ANY_RUN + int(largest / _BYTES_PER_SECOND)
