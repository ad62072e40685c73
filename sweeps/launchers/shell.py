"""Running a scheduler's command, or showing it."""

import shlex
import shutil
import subprocess
from collections.abc import Sequence

from attnres_jax.base.errors import UserError


def require(program: str) -> None:
    if shutil.which(program) is None:
        raise UserError(f"{program} is not on the PATH. Add --dry-run to see what would be run.")


def run(command: Sequence[str], dry_run: bool, script: str | None = None) -> str:
    """Returns the command's output if it was given a `script` to read; otherwise the output passes through."""
    if dry_run:
        print(shlex.join(command) + ("" if script is None else f" <<'END_OF_SCRIPT'\n{script}END_OF_SCRIPT"))
        return ""
    done = subprocess.run(command, input=script, stdout=subprocess.PIPE if script else None, text=True, check=False)
    if done.returncode:
        raise OSError(f"{command[0]} ended with status {done.returncode}.")
    return done.stdout or ""
