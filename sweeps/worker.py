"""The driver's child processes, the only ones in a sweep that touch a device.

python -m sweeps.worker RUN_FOLDER        trains the run that the folder's run.json describes
python -m sweeps.worker --count-devices   prints the number of devices
"""

import sys
from pathlib import Path

from attnres_jax import records
from attnres_jax.errors import UserError
from sweeps.stopping import StopRequest

COUNT_DEVICES = "--count-devices"


def main(argument: str) -> int:
    stop = StopRequest()  # Before the slow imports, which Ctrl-C would otherwise end with a traceback.

    import jax

    from attnres_jax import runtime

    runtime.configure()
    if argument == COUNT_DEVICES:
        print(jax.device_count())
        return 0

    from attnres_jax.config import RunConfig
    from attnres_jax.settings import validate
    from sweeps import execution
    from sweeps.runs import plan_run

    stop.follow_parent()
    folder = Path(argument)
    stored = records.read(folder / records.RUN)
    assert stored is not None
    run = plan_run(validate(RunConfig, stored["config"]))
    execution.check_folder(run, folder)  # The corpus or a plugin may have changed since the sweep began.
    return stop.exit_status if execution.execute(run, folder, stop) is None else 0


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1]))
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
