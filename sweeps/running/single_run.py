"""`attnres train`."""

from collections.abc import Sequence

import jax

from attnres_jax import records
from attnres_jax.parallel import runtime
from attnres_jax.parallel.mesh import mesh_shape
from sweeps.cli.output import note, warn
from sweeps.planning.layering import read_document
from sweeps.planning.runs import load_run, repetition_warning
from sweeps.running import execution
from sweeps.running.stopping import StopRequest


def train(source: str, out: str, assignments: Sequence[str], cpu_devices: int | None) -> int:
    run = load_run(read_document(source, ["runs"]), assignments)
    folder = records.locate(out)
    stop = StopRequest()
    runtime.configure(cpu_devices)
    mesh_shape(run.config, jax.device_count())
    warn(repetition_warning([run]))
    result, has_trained = execution.execute(run, folder, stop)
    if result is None:
        note("Stopped and saved. Run the same command to resume.")
        return stop.exit_status
    if not has_trained:
        note("This run is already done.")
    print(f"{run.name}: {execution.outcome(result)}")
    return 0 if result["status"] == "finished" else 1
