"""The entry point `python -m sweeps.worker`, which drivers and queued Slurm scripts call."""

import sys

from attnres_jax.base.errors import UserError
from sweeps.running.worker import main

if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
