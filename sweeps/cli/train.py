"""The command `attnres train`."""

from typing import Annotated

import typer

from attnres_jax.base.messages import note
from attnres_jax.base.paths import locate
from attnres_jax.records.status import Status
from sweeps.cli.options import Assignments, Out, Preset
from sweeps.cli.signals import stop_on_signals
from sweeps.process.startup import outlive_terminal
from sweeps.process.stop_request import StoppedError


def train(
    run: Preset,
    out: Out,
    assignments: Assignments = None,
    cpu_devices: Annotated[int | None, typer.Option(metavar="N", help="Split the CPU into N devices.")] = None,
) -> None:
    """Train one run, or resume it."""
    outlive_terminal()

    from attnres_jax.parallel import runtime
    from sweeps.folders.run_files import describe_ending
    from sweeps.planning.layering import read_document
    from sweeps.planning.runs import load_run
    from sweeps.running.plugin_check import check_plugins
    from sweeps.running.revisions import Revisions
    from sweeps.running.single_run import train_run
    from sweeps.running.watchdog import ending_if_hung

    loaded = load_run(read_document(run, ["runs"]), assignments or [])
    folder = locate(out)
    with stop_on_signals() as stop:

        def say_hung(description: str) -> int:
            note(str(StoppedError([description])))
            return stop.exit_status

        check_plugins([loaded], stop)
        loaded = Revisions([folder], stop).assign(loaded)
        # This comes after our handlers are set, since in a group of hosts JAX must take SIGTERM over.
        runtime.configure(cpu_devices)
        with ending_if_hung(loaded, folder, stop, say_hung):
            ending = train_run(loaded, folder, stop)
    if ending.was_already_done:
        note("This run is already done.")
    print(f"{loaded.name}: {describe_ending(ending.result)}")
    if ending.result.status != Status.FINISHED:
        raise typer.Exit(1)
