"""A run's training batches, read ahead, and the time that its devices wait for them."""

import time

import jax
import numpy as np
from jaxtyping import Array, Int

from attnres_jax.base.messages import warn
from attnres_jax.data import batches, packing
from attnres_jax.data.mixture import Corpus
from attnres_jax.data.prefetch import Prefetcher
from attnres_jax.parallel import hosts
from attnres_jax.records.run import Timings
from attnres_jax.training.init_from import windows_to_skip
from attnres_jax.training.program import Program, TrainState

# A run gets a warning once it has waited so long for data, if that is also this share of its training time.
_NOTABLE_WAIT_SECONDS = 30
_NOTABLE_WAIT_SHARE = 0.1


class Loader:
    """Gives the batches of `steps`, in order. It starts to read at once, while the step compiles."""

    def __init__(self, program: Program, store: Corpus, steps: range) -> None:
        config = program.config
        skip = windows_to_skip(config, packing.fingerprints(store, config.data))
        windows = batches.training_windows(store, config.data.context, config.train.batch, config.seed, skip)

        def load(own_windows: batches.Windows) -> Int[Array, "batch tokens"]:
            padded = np.resize(own_windows, program.rows)  # Padding repeats the first rows.
            return batches.load(store, "train", padded, config.data.context, program.batch_sharding)

        self._batches = Prefetcher(load, (windows[step] for step in steps))
        self._name = config.name
        self._may_warn = hosts.is_leader()

    def next_batch(self, state: TrainState) -> tuple[Int[Array, "batch tokens"], float]:
        """Also returns how long the devices stood idle for it, once they had computed `state`."""
        if self._batches.is_ready:
            return next(self._batches), 0.0
        jax.block_until_ready(state)
        start = time.perf_counter()
        return next(self._batches), time.perf_counter() - start

    def warn_if_slow(self, clock: Timings) -> None:
        if self._may_warn and clock.data > max(_NOTABLE_WAIT_SECONDS, _NOTABLE_WAIT_SHARE * clock.steady):
            self._may_warn = False
            warn(
                f"{self._name} has waited {clock.data:.0f} s for data in {clock.steady:.0f} s of training. "
                "Move the corpus to a bucket in this region, or to a local disk."
            )

    def close(self) -> None:
        self._batches.close()
