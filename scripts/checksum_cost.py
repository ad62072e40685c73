"""Measures what checksums add to the time of a save, for docs/explanations/performance.md.

python scripts/checksum_cost.py [MEGABYTES]
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
import optax

from attnres_jax.training import checkpoints
from attnres_jax.training.program import TrainState
from attnres_jax.training.stopwatch import NO_TIME

REPEATS = 5
# A matrix of this shape has 4 MB, and AdamW keeps two more of them.
SHAPE = (1000, 1000)


def random_state(megabytes: int) -> TrainState:
    """Returns weights and AdamW's moments of about that size together. Zeros would compress, and save faster."""
    random = np.random.default_rng(0)

    def arrays() -> dict[str, jax.Array]:
        return {f"w{i}": jax.numpy.asarray(random.standard_normal(SHAPE, np.float32)) for i in range(megabytes // 12)}

    moments = optax.ScaleByAdamState(count=jax.numpy.zeros((), np.int32), mu=arrays(), nu=arrays())
    return TrainState(arrays(), {"adamw": moments})


def timed(function: Callable[..., Any], log: list[tuple[float, float]]) -> Callable[..., Any]:
    """Wraps `function` so that each call adds its wall time and its CPU time to `log`."""

    def wrapped(*arguments: Any) -> Any:
        wall = time.perf_counter()
        cpu = time.process_time()
        result = function(*arguments)
        log.append((time.perf_counter() - wall, time.process_time() - cpu))
        return result

    return wrapped


def main() -> None:
    """Times whole saves, and the checksums within the same saves."""
    state = random_state(int(sys.argv[1]) if len(sys.argv) > 1 else 300)
    shares = []
    with tempfile.TemporaryDirectory() as folder, checkpoints.CheckpointWriter(Path(folder), keep=1) as writer:

        def save(step: int) -> None:
            writer.save(step, state, checkpoints.SavedProgress(clock=NO_TIME))
            writer.wait()

        for step in range(REPEATS + 1):
            of_save: list[tuple[float, float]] = []
            of_checksums: list[tuple[float, float]] = []
            with mock.patch.object(checkpoints, "checksums", timed(checkpoints.checksums, of_checksums)):
                timed(save, of_save)(step)
            added = np.sum(of_checksums, axis=0)
            rest = np.sum(of_save, axis=0) - added
            shares.append(added / rest)
            print(
                f"save {step}: {rest[0]:.2f} s and {added[0]:.3f} s of checksums (CPU: {rest[1]:.2f}, {added[1]:.3f})"
            )

    wall, cpu = (statistics.median(column) for column in zip(*shares[1:], strict=True))
    print(
        f"After the first save, which compiles them, checksums add {wall:.1%} in wall time and {cpu:.1%} in CPU time."
    )


if __name__ == "__main__":
    main()
