"""Short-lived workers, which find out something that takes a JAX backend and print it as one record."""

import contextlib
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence

from attnres_jax.base.errors import UserError
from attnres_jax.parallel import hosts
from attnres_jax.records.files import Record
from sweeps.process.stop_request import StoppedError, StopRequest
from sweeps.running import watchdog, worker

# It starts the record's line, which libraries' own output may surround.
_MARK = "answer: "
_SECONDS_BETWEEN_CHECKS = 0.1


def print_answer(answer: Record) -> None:
    """Prints a worker's answer on a line of its own."""
    print(f"\n{_MARK}{json.dumps(answer.to_json())}", flush=True)


def ask_worker[R: Record](
    kind: type[R],
    arguments: Sequence[str],
    stop: StopRequest,
    failure: str,
    question: str = "",
    environment: Mapping[str, str] | None = None,
) -> R:
    """Runs a worker to its end, and returns its answer.

    Args:
        kind: The type of the answer.
        arguments: The worker's mode and its argument.
        stop: Ends the worker, which has nothing to save.
        failure: How the message starts if the worker gives no answer.
        question: What the worker reads on stdin.
        environment: Variables that the worker gets in place of ours.

    Raises:
        StoppedError: `stop` asked for it.
        UserError: The worker gave no answer.
    """
    with tempfile.TemporaryFile("w+") as stdin:
        stdin.write(question)
        stdin.seek(0)
        process = subprocess.Popen(
            [*worker.COMMAND, *arguments],
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            env={**os.environ, **(environment or {})},
        )
    with process:
        try:
            output, errors = _wait_for_output(process, stop)
        finally:
            process.kill()
    if stop():
        raise StoppedError
    for line in output.splitlines():
        if line.startswith(_MARK):
            return kind.model_validate(json.loads(line.removeprefix(_MARK)))

    lines = errors.strip().splitlines()
    cause = lines[-1].removeprefix("error: ") if lines else "no message"
    if process.returncode < 0 and not lines:
        cause = f"its process was killed by signal {-process.returncode}"
    raise UserError(f"{failure}: {cause}")


def _wait_for_output(process: subprocess.Popen[str], stop: StopRequest) -> tuple[str, str]:
    # The other hosts of a group wait for this worker, so after a stop it still gets some time.
    grace = watchdog.SECONDS_OF_SILENCE if hosts.in_group() else 0.0
    last_wanted_time = time.monotonic()
    while not stop() or time.monotonic() < last_wanted_time + grace:
        if not stop():
            last_wanted_time = time.monotonic()
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=_SECONDS_BETWEEN_CHECKS)
    raise StoppedError
