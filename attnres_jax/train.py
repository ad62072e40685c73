"""The training loop of one run."""

import dataclasses
import datetime
import math
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from attnres_jax import records
from attnres_jax.checkpoint import Checkpoints, load_weights
from attnres_jax.config import RunConfig
from attnres_jax.data.batches import training_batches, validation_batches
from attnres_jax.data.store import TokenStore
from attnres_jax.optim import learning_rate
from attnres_jax.parallel.mesh import make_mesh, mesh_shape
from attnres_jax.params import Weights
from attnres_jax.parent import find_parent
from attnres_jax.progress import Bar
from attnres_jax.step import Program, State


@dataclasses.dataclass
class Clock:
    """Seconds by activity, summed over restarts. Work that a crash threw away is not counted."""

    steady: float = 0.0
    steady_steps: int = 0
    compile: float = 0.0
    evaluation: float = 0.0
    checkpoint: float = 0.0

    def charge[T](self, activity: str, work: Callable[[], T]) -> T:
        start = time.perf_counter()
        result = work()
        setattr(self, activity, getattr(self, activity) + time.perf_counter() - start)
        return result


def train(
    config: RunConfig, store: TokenStore, steps: int, folder: Path, should_stop: Callable[[], bool]
) -> records.Record | None:
    """Trains from the last checkpoint in `folder`. Returns what was measured, or None if it was stopped."""
    mesh = make_mesh(mesh_shape(config, jax.device_count()), jax.devices())
    program = Program(config, config.model.vocab_size or store.vocabulary.size, mesh)
    name = f"{config.size_name} {config.variant} seed {config.seed}"
    with (
        Checkpoints(folder, config.checkpoint.keep) as checkpoints,
        Bar(name, steps) as progress,
    ):
        return _Loop(program, store, steps, folder, checkpoints, progress).run(should_stop)


class _Loop:
    def __init__(
        self,
        program: Program,
        store: TokenStore,
        steps: int,
        folder: Path,
        checkpoints: Checkpoints,
        progress: Bar,
    ) -> None:
        self.program, self.config, self.store, self.steps = program, program.config, store, steps
        self.folder, self.checkpoints, self.progress = folder, checkpoints, progress
        self.batches = training_batches(
            store, self.config.data.context, self.config.train.batch, self.config.seed
        )
        self.step = self.resumed_from = checkpoints.latest_step() or 0
        self.clock = Clock()
        self.state = self._restore() if self.step else program.initial_state(self._first_weights())
        records.rewind_metrics(folder, self.step)
        self.train_step = self.clock.charge("compile", lambda: program.compile(program.lower_train_step()))
        self.eval_step = self.clock.charge("compile", lambda: program.compile(program.lower_eval_step()))

    def run(self, should_stop: Callable[[], bool]) -> records.Record | None:
        logging, every = self.config.logging, self.config.checkpoint.every
        while self.step < self.steps:
            if should_stop():
                self._save()
                return None
            if not self._train_until(self._next_pause(), should_stop):
                return self._measured("diverged")
            if logging.eval_every and self.step % logging.eval_every == 0 and self.step < self.steps:
                self._validate()
            if self.step % every == 0 or self.step == self.steps:
                self._save()
        val_loss = self._validate()
        self.clock.charge("checkpoint", self.checkpoints.wait)
        return self._measured("diverged") if val_loss is None else self._measured("finished", val_loss)

    def _next_pause(self) -> int:
        if self.step == self.resumed_from:
            return self.step + 1  # A process's first step warms up, and is timed apart.
        intervals = [self.config.logging.every, self.config.logging.eval_every, self.config.checkpoint.every]
        return min(self.steps, *((self.step // every + 1) * every for every in intervals if every))

    def _train_until(self, pause: int, should_stop: Callable[[], bool]) -> bool:
        """Trains up to step `pause` and logs the mean loss. False if a loss or gradient was not finite."""
        start, first = time.perf_counter(), self.step
        metrics = []
        while self.step < pause and not (metrics and should_stop()):
            batch = jax.device_put(self.batches[self.step], self.program.batch_sharding)
            self.step += 1
            lr = learning_rate(self.config.optimizer, self.step, self.steps)
            self.state, latest = self.train_step(self.state, batch, np.float32(lr))
            metrics.append(latest)
            # Stay one step ahead of the device: it never waits for a batch, and a signal is heard soon.
            jax.block_until_ready(metrics[-2:-1])
        fetched = jax.device_get(metrics)
        seconds = time.perf_counter() - start
        if first == self.resumed_from:
            self.clock.compile += seconds
        else:
            self.clock.steady += seconds
            self.clock.steady_steps += len(metrics)
        means = {key: float(np.mean([entry[key] for entry in fetched])) for key in fetched[0]}
        if not all(map(math.isfinite, means.values())):
            return False
        rate = len(metrics) * self.config.train.batch * self.config.data.context / seconds
        self._log(**means, lr=lr, tokens_per_second=rate)
        if self.clock.steady_steps:
            pace = self.clock.steady / self.clock.steady_steps
            left = datetime.timedelta(seconds=round((self.steps - self.step) * pace))
            text = (
                f"step {self.step}/{self.steps}  loss {means['loss']:.4f}  {rate:,.0f} tokens/s  {left} left"
            )
            self.progress.show(self.step, text)
        return True

    def _validate(self) -> float | None:
        loss = self.clock.charge("evaluation", lambda: self._validation_loss(self.state.weights))
        if not math.isfinite(loss):
            return None
        self._log(val_loss=loss)
        return loss

    def _validation_loss(self, weights: Weights) -> float:
        sums, rows = [], 0
        for batch, real in validation_batches(self.store, self.config.data, self.config.train.rows_per_pass):
            sums.append(self.eval_step(weights, *jax.device_put((batch, real), self.program.batch_sharding)))
            jax.block_until_ready(sums[-2:-1])
            rows += int(real.sum())
        return float(np.sum(jax.device_get(sums), dtype=np.float64)) / (rows * self.config.data.context)

    def _log(self, **values: float) -> None:
        tokens = self.step * self.config.train.batch * self.config.data.context
        records.append_metrics(self.folder, {"step": self.step, "tokens": tokens, **values})

    def _save(self) -> None:
        if self.step != (self.checkpoints.latest_step() or 0):
            progress = {"clock": dataclasses.asdict(self.clock)}
            self.clock.charge("checkpoint", lambda: self.checkpoints.save(self.step, self.state, progress))

    def _first_weights(self) -> Weights:
        if parent := find_parent(self.config):
            return load_weights(parent.folder, self.program.abstract_state.weights)
        return self.program.initial_weights()

    def _restore(self) -> State:
        state, progress = self.checkpoints.restore(self.step, self.program.abstract_state)
        self.clock = Clock(**progress["clock"])
        return state

    def _measured(self, status: str, val_loss: float | None = None) -> records.Record:
        clock, mesh = self.clock, self.program.mesh
        steady = clock.steady / clock.steady_steps * self.steps if clock.steady_steps else None
        return {
            "status": status,
            "val_loss": val_loss,
            "steps_done": self.step,
            "resumed_from_step": self.resumed_from,
            "mesh": dict(mesh.shape),
            "device": mesh.devices.flat[0].device_kind,
            "seconds": steady * mesh.size if steady and status == "finished" else None,
            "clock": dataclasses.asdict(clock),
        }
