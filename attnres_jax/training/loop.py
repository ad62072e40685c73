"""The training loop of one run, from its last checkpoint to its final validation loss.

The loop takes steps without waiting for their results until the next *pause*: a step after which something is due,
such as a line of metrics or a checkpoint. A batch depends on the seed and the step alone, so a checkpoint's step is
all that is needed to resume on the same data.
"""

import contextlib
import datetime
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from attnres_jax.base.progress import Bar
from attnres_jax.config import RunConfig
from attnres_jax.data import batches
from attnres_jax.data.store import TokenStore
from attnres_jax.model.accounting import Account
from attnres_jax.nn.stats import Stats
from attnres_jax.parallel import hardware, hosts
from attnres_jax.parallel.mesh import make_mesh, mesh_shape
from attnres_jax.records.metrics import MetricsLine
from attnres_jax.records.run import Measurements
from attnres_jax.records.status import Status
from attnres_jax.training import dynamics
from attnres_jax.training.checkpoints import Checkpoints, Progress, load_weights
from attnres_jax.training.clock import Stopwatch
from attnres_jax.training.init_from import find_parent
from attnres_jax.training.monitoring import Monitor
from attnres_jax.training.optimizer import learning_rate
from attnres_jax.training.program import Program, Scalar, State


def train(
    config: RunConfig,
    store: TokenStore,
    account: Account,
    identity: str,
    folder: Path,
    should_stop: Callable[[int], bool],
) -> Measurements | None:
    """Trains a run, or resumes it from the last checkpoint in its folder.

    Args:
        config: The run's settings.
        store: The corpus.
        account: The run's length and cost.
        identity: The run's identity, under which trackers file its metrics.
        folder: Where the checkpoints and the metrics go.
        should_stop: Is asked after each step, with that step's number, whether to save and stop.

    Returns:
        What was measured, or None if the run was stopped before its end.
    """
    mesh = make_mesh(mesh_shape(config, jax.device_count()), jax.devices())
    program = Program(config, account.vocab_size, mesh)
    with Checkpoints(folder, config.checkpoint.keep) as checkpoints:
        first_step = hosts.from_leader(checkpoints.latest_step) or 0
        with (
            Monitor(config, folder, identity, first_step, hosts.is_leader()) as monitor,
            Bar(config.name, account.steps, hosts.is_leader()) as bar,
        ):
            return _Loop(program, store, account, checkpoints, monitor, bar, should_stop, first_step).run()


class _ValidationBatch(NamedTuple):
    summed_loss: Scalar
    magnitudes: Stats
    tokens: int


class _Loop:
    """The state of a run while one process trains it. `step` counts the updates that are done."""

    def __init__(
        self,
        program: Program,
        store: TokenStore,
        account: Account,
        checkpoints: Checkpoints,
        monitor: Monitor,
        bar: Bar,
        should_stop: Callable[[int], bool],
        first_step: int,
    ) -> None:
        self.program = program
        self.store = store
        self.account = account
        self.checkpoints = checkpoints
        self.monitor = monitor
        self.bar = bar
        self.should_stop = should_stop

        config = program.config
        self.config = config
        self.tokens_per_step = config.train.batch * config.data.context
        self.windows = batches.training_windows(store, config.data.context, config.train.batch, config.seed)

        self.step = first_step
        self.resumed_from = first_step
        self.saved_step = first_step
        self.is_stopping = False
        self.state, self.stopwatch = self._restore() if first_step else self._start_afresh()
        with self.stopwatch.charge("compile"):
            self.train_step, self.eval_step = program.compiled_steps()

    def run(self) -> Measurements | None:
        """Trains to the end, to a divergence or to a request to stop."""
        while self.step < self.account.steps:
            if self.is_stopping:
                self._save()
                return None
            with self._profiler():
                is_finite = self._train_until(self._next_pause())
            if not is_finite:
                return self._measurements(Status.DIVERGED)
            self._do_what_is_due()

        val_loss = self._validate()
        with self.stopwatch.charge("checkpoint"):
            self.checkpoints.wait()
        if val_loss is None:
            return self._measurements(Status.DIVERGED)
        return self._measurements(Status.FINISHED, val_loss)

    def _restore(self) -> tuple[State, Stopwatch]:
        state, progress = self.checkpoints.restore(self.step, self.program.abstract_state)
        return state, Stopwatch(progress.clock)

    def _start_afresh(self) -> tuple[State, Stopwatch]:
        parent = find_parent(self.config)
        if parent is None:
            weights = self.program.initial_weights()
        else:
            weights = load_weights(parent.folder, self.program.abstract_state.weights)
        return self.program.initial_state(weights), Stopwatch()

    def _next_pause(self) -> int:
        if self.step == self.resumed_from:
            return self.step + 1  # A process's first step warms up, and is timed apart.
        logging = self.config.logging
        pauses = [self.account.steps]
        for every in (logging.every, logging.eval_every, logging.diagnostics_every, self.config.checkpoint.every):
            if every:
                pauses.append((self.step // every + 1) * every)
        if logging.profile_step and logging.profile_step > self.step:
            pauses.append(logging.profile_step)
        return min(pauses)

    def _do_what_is_due(self) -> None:
        logging = self.config.logging
        is_last = self.step == self.account.steps
        if logging.diagnostics_every and (self.step % logging.diagnostics_every == 0 or is_last):
            self._diagnose()
        if logging.eval_every and self.step % logging.eval_every == 0 and not is_last:
            self._validate()
        if self.step % self.config.checkpoint.every == 0 or is_last:
            self._save()

    def _profiler(self) -> contextlib.AbstractContextManager[object]:
        if self.step == self.config.logging.profile_step:
            return jax.profiler.trace(str(self.monitor.folder / "profile"))
        return contextlib.nullcontext()

    def _train_until(self, pause: int) -> bool:
        """Trains up to step `pause` and logs the mean metrics. Returns False if one of them is not finite."""
        first_step = self.step
        start = time.perf_counter()
        metrics_by_step = jax.device_get(self._take_steps(pause))
        seconds = time.perf_counter() - start

        steps_taken = self.step - first_step
        if first_step == self.resumed_from:
            self.stopwatch.add("compile", seconds)
        elif first_step != self.config.logging.profile_step:
            self.stopwatch.add_steady_steps(steps_taken, seconds)

        means = {key: np.mean([metrics[key] for metrics in metrics_by_step], axis=0) for key in metrics_by_step[0]}
        self.gradient_norms = means.pop(dynamics.GRADIENT)
        scalars = {key: float(mean) for key, mean in means.items()}
        if not all(math.isfinite(value) for value in scalars.values()):
            return False
        self._report(scalars, tokens_per_second=steps_taken * self.tokens_per_step / seconds)
        return True

    def _take_steps(self, pause: int) -> list[Stats]:
        """Updates the state up to step `pause`, and returns each step's metrics, which are still on the device."""
        metrics_by_step: list[Stats] = []
        while self.step < pause and not self.is_stopping:
            windows = self.windows[self.step]
            batch = batches.load(self.store, "train", windows, self.config.data.context, self.program.batch_sharding)
            self.step += 1
            self.state, metrics = self.train_step(self.state, batch, np.float32(self._learning_rate()))
            # Stay one step ahead of the device: it never waits for a batch, and a signal is heard soon.
            if metrics_by_step:
                jax.block_until_ready(metrics_by_step[-1])
            metrics_by_step.append(metrics)
            self.is_stopping = self.should_stop(self.step)
        return metrics_by_step

    def _learning_rate(self) -> float:
        return learning_rate(self.config.optimizer, self.step, self.account.steps)

    def _report(self, scalars: dict[str, float], tokens_per_second: float) -> None:
        values = scalars | {"lr": self._learning_rate(), "tokens_per_second": tokens_per_second}
        peak_flops = self._peak_flops()
        if peak_flops:
            values["mfu"] = tokens_per_second * self.account.flops / self.account.tokens / peak_flops
        self._log(**values)

        seconds_left = self.stopwatch.seconds_for(self.account.steps - self.step)
        if seconds_left is not None:
            time_left = datetime.timedelta(seconds=round(seconds_left))
            position = f"step {self.step}/{self.account.steps}  loss {scalars['loss']:.4f}"
            self.bar.show(self.step, f"{position}  {tokens_per_second:,.0f} tokens/s  {time_left} left")

    def _peak_flops(self) -> float | None:
        """Returns the peak FLOP/s of all devices together, if it is set or the chip is known."""
        mesh = self.program.mesh
        if self.config.logging.peak_flops:
            return self.config.logging.peak_flops * mesh.size
        chip = hardware.chip(mesh.devices.flat[0].device_kind)
        return chip.peak_flops * mesh.size if chip else None

    def _validation_batches(self) -> Iterator[_ValidationBatch]:
        data = self.config.data
        layout = self.program.batch_sharding
        for windows, is_real in batches.validation_windows(self.store, data, self.config.train.rows_per_pass):
            batch = batches.load(self.store, "validation", windows, data.context, layout)
            mask = jax.make_array_from_callback(is_real.shape, layout, is_real.__getitem__)
            summed_loss, magnitudes = self.eval_step(self.state.weights, batch, mask)
            yield _ValidationBatch(summed_loss, magnitudes, tokens=int(is_real.sum()) * data.context)

    def _diagnose(self) -> None:
        """Logs the magnitudes by sublayer, from the first validation batch."""
        with self.stopwatch.charge("diagnostics"):
            magnitudes = jax.device_get(next(self._validation_batches()).magnitudes)
            magnitudes[dynamics.GRADIENT] = self.gradient_norms
            self._log(**{key: values.tolist() for key, values in magnitudes.items() if np.isfinite(values).all()})

    def _validate(self) -> float | None:
        """Logs and returns the validation loss, or returns None if it is not finite."""
        sums: list[Scalar] = []
        tokens = 0
        with self.stopwatch.charge("evaluation"):
            for batch in self._validation_batches():
                if sums:
                    jax.block_until_ready(sums[-1])  # One batch ahead of the device, as in training.
                sums.append(batch.summed_loss)
                tokens += batch.tokens
            loss = float(np.sum(jax.device_get(sums), dtype=np.float64)) / tokens
        if not math.isfinite(loss):
            return None
        self._log(val_loss=loss)
        return loss

    def _log(self, **values: Any) -> None:
        self.monitor.log(MetricsLine(step=self.step, tokens=self.step * self.tokens_per_step, **values))

    def _save(self) -> None:
        if self.step == self.saved_step:
            return
        self.saved_step = self.step
        with self.stopwatch.charge("checkpoint"):
            self.monitor.flush()
            self.checkpoints.save(self.step, self.state, Progress(clock=self.stopwatch.clock))

    def _measurements(
        self, status: Literal[Status.FINISHED, Status.DIVERGED], val_loss: float | None = None
    ) -> Measurements:
        mesh = self.program.mesh
        seconds = self.stopwatch.seconds_for(self.account.steps)
        return Measurements(
            status=status,
            val_loss=val_loss,
            steps_done=self.step,
            resumed_from_step=self.resumed_from,
            mesh=dict(mesh.shape),
            hosts=jax.process_count(),
            device=mesh.devices.flat[0].device_kind,
            seconds=seconds * mesh.size if seconds and status == Status.FINISHED else None,
            clock=self.stopwatch.clock,
        )
