"""How the commands that train answer Ctrl-C and SIGTERM."""

import contextlib
from collections.abc import Iterator

import typer

from attnres_jax.base.messages import note
from sweeps.process.stop_request import StoppedError, StopRequest


@contextlib.contextmanager
def stop_on_signals() -> Iterator[StopRequest]:
    """Gives a request that both signals make. If the work in the block stops for it, the command says so and ends."""
    stop = StopRequest.from_signals()
    try:
        yield stop
    except StoppedError as stopped:
        note(str(stopped))
        raise typer.Exit(stop.exit_status) from None
