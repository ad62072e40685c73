"""The processes that touch a device, on behalf of a driver or a scheduler.

python -m sweeps.worker child DESCRIPTOR     trains the run folders named on stdin, until stdin closes
python -m sweeps.worker job RUN_FOLDER       trains what its run.json describes
python -m sweeps.worker survey STUDY_FOLDER  prints the devices, and the results that the leading host sees
"""

import json
import os
import sys
from pathlib import Path

from attnres_jax import records
from sweeps.running.startup import spare_the_collector
from sweeps.running.stopping import StopRequest

# -P keeps the working directory off the path, where a user's own `analysis` could shadow ours.
COMMAND = (sys.executable, "-P", "-m", "sweeps.worker")
SURVEY_MARK = "survey: "
BUSY = 75


def main(mode: str, argument: str) -> int:
    stop = StopRequest()  # Before the slow imports, which Ctrl-C would otherwise end with a traceback.
    spare_the_collector()

    import jax

    from attnres_jax.parallel import hosts, runtime

    runtime.configure()
    if mode == "survey":
        results = hosts.from_leader(lambda: records.read_outcomes(records.locate(argument)))
        survey = {"devices": jax.device_count(), "is_leader": hosts.is_leader(), "results": results}
        print(f"\n{SURVEY_MARK}{json.dumps(survey)}", flush=True)
        return 0
    if mode == "job":
        return _train(records.locate(argument), stop)
    for location in stop.orders():
        status = _train(records.locate(location), stop)
        # Runs on a CPU are short, and share the imports and programs. An accelerator's memory starts clean for each.
        if status or stop() or hosts.in_group() or jax.default_backend() != "cpu":
            return status
        os.write(int(argument), b".")
    return stop.exit_status


def _train(folder: Path, stop: StopRequest) -> int:
    from attnres_jax.base.settings import validate
    from attnres_jax.config import RunConfig
    from attnres_jax.parallel import hosts
    from sweeps.planning.runs import plan_run
    from sweeps.running import execution

    stored = hosts.from_leader(lambda: records.read(folder / records.RUN))
    try:
        result, _ = execution.execute(plan_run(validate(RunConfig, stored["config"])), folder, stop)
    except execution.BusyError:
        return BUSY
    return stop.exit_status if result is None else int(result["status"] == "failed")
