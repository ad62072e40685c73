"""`attnres train`."""

from collections.abc import Sequence

import jax

from attnres_jax import records, runtime
from attnres_jax.errors import UserError
from attnres_jax.parallel.mesh import mesh_shape
from sweeps import execution, folders
from sweeps.layering import read_document
from sweeps.output import note, warn
from sweeps.runs import load_run, repetition_warning
from sweeps.stopping import StopRequest


def train(source: str, out: str, assignments: Sequence[str], cpu_devices: int | None) -> int:
    run = load_run(read_document(source, ["runs"]), assignments)
    folder = folders.local_folder(out)
    runtime.configure(cpu_devices)
    mesh_shape(run.config, jax.device_count())
    execution.check_folder(run, folder)
    with folders.lock(folder) as descriptor:
        if descriptor is None:
            raise UserError(f"Another process is training in {folder}.")
        execution.check_folder(run, folder)  # Again, now that nobody else can write.
        warn(repetition_warning([run]))
        stop = StopRequest()
        if folders.is_done(folder):
            note("This run is already done.")
            result = records.read(folder / records.RESULT)
        else:
            execution.begin(run, folder)
            result = execution.execute(run, folder, stop)
    if result is None:
        note("Stopped and saved. Run the same command to resume.")
        return stop.exit_status
    print(f"{run.name}: {execution.outcome(result)}")
    return 0 if result["status"] == "finished" else 1
