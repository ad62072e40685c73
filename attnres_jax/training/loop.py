"""The training loop of one run."""

import contextlib
import dataclasses
import datetime
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np

from attnres_jax import records
from attnres_jax.base.progress import Bar
from attnres_jax.config import RunConfig
from attnres_jax.data import batches
from attnres_jax.data.store import TokenStore
from attnres_jax.model.accounting import Account
from attnres_jax.parallel import hardware, hosts
from attnres_jax.parallel.mesh import make_mesh, mesh_shape
from attnres_jax.training import dynamics
from attnres_jax.training.checkpoints import Checkpoints, load_weights
from attnres_jax.training.init_from import find_parent
from attnres_jax.training.monitoring import Monitor
from attnres_jax.training.optimizer import learning_rate
from attnres_jax.training.program import Program, State


@dataclasses.dataclass
class Clock:
    """Seconds by activity, summed over restarts. Work that a crash threw away is not counted."""

    steady: float = 0.0
    steady_steps: int = 0
    compile: float = 0.0
    evaluation: float = 0.0
    diagnostics: float = 0.0
    checkpoint: float = 0.0

    @contextlib.contextmanager
    def charge(self, activity: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        setattr(self, activity, getattr(self, activity) + time.perf_counter() - start)


def train(
    config: RunConfig,
    store: TokenStore,
    account: Account,
    identity: str,
    folder: Path,
    should_stop: Callable[[int], bool],
) -> records.Record | None:
    """Trains from the last checkpoint in `folder`. Returns what was measured, or None if it was stopped."""
    program = Program(config, account.vocab_size, make_mesh(mesh_shape(config, jax.device_count()), jax.devices()))
    with Checkpoints(folder, config.checkpoint.keep) as checkpoints:
        step = hosts.from_leader(checkpoints.latest_step) or 0
        with (
            Monitor(config, folder, identity, step, hosts.is_leader()) as monitor,
            Bar(config.name, account.steps, hosts.is_leader()) as bar,
        ):
            return _Loop(program, store, account, checkpoints, monitor, bar, should_stop, step).run()


@dataclasses.dataclass
class _Loop:
    program: Program
    store: TokenStore
    account: Account
    checkpoints: Checkpoints
    monitor: Monitor
    bar: Bar
    should_stop: Callable[[int], bool]
    step: int

    def __post_init__(self) -> None:
        program, config = self.program, self.program.config
        self.config, self.steps, self.resumed_from = config, self.account.steps, self.step
        self.tokens_per_step = config.train.batch * config.data.context
        self.windows = batches.training_windows(self.store, config.data.context, config.train.batch, config.seed)
        self.state, self.clock = self._first_state()
        self.saved_step, self.is_stopping = self.step, False
        with self.clock.charge("compile"):
            self.train_step, self.eval_step = program.compiled_steps()

    def run(self) -> records.Record | None:
        logging = self.config.logging
        while self.step < self.steps:
            if self.is_stopping:
                self._save()
                return None
            with self._profiler():
                if not self._train_until(self._next_pause()):
                    return self._measured("diverged")
            if logging.diagnostics_every and (self.step % logging.diagnostics_every == 0 or self.step == self.steps):
                self._diagnose()
            if logging.eval_every and self.step % logging.eval_every == 0 and self.step < self.steps:
                self._validate()
            if self.step % self.config.checkpoint.every == 0 or self.step == self.steps:
                self._save()
        val_loss = self._validate()
        with self.clock.charge("checkpoint"):
            self.checkpoints.wait()
        return self._measured("diverged") if val_loss is None else self._measured("finished", val_loss)

    def _first_state(self) -> tuple[State, Clock]:
        program = self.program
        if self.step:
            state, progress = self.checkpoints.restore(self.step, program.abstract_state)
            return state, Clock(**progress["clock"])
        parent = find_parent(self.config)
        weights = load_weights(parent.folder, program.abstract_state.weights) if parent else program.initial_weights()
        return program.initial_state(weights), Clock()

    def _next_pause(self) -> int:
        if self.step == self.resumed_from:
            return self.step + 1  # A process's first step warms up, and is timed apart.
        logging = self.config.logging
        intervals = [logging.every, logging.eval_every, logging.diagnostics_every, self.config.checkpoint.every]
        pauses = [(self.step // every + 1) * every for every in intervals if every]
        if logging.profile_step and logging.profile_step > self.step:
            pauses.append(logging.profile_step)
        return min(self.steps, *pauses)

    def _profiler(self) -> contextlib.AbstractContextManager[object]:
        is_wanted = self.step == self.config.logging.profile_step
        return jax.profiler.trace(str(self.monitor.folder / "profile")) if is_wanted else contextlib.nullcontext()

    def _train_until(self, pause: int) -> bool:
        """Trains up to step `pause` and logs the means. False if a loss or gradient was not finite."""
        start, first, context = time.perf_counter(), self.step, self.config.data.context
        metrics = []
        while self.step < pause and not self.is_stopping:
            batch = batches.load(self.store, "train", self.windows[self.step], context, self.program.batch_sharding)
            self.step += 1
            lr = learning_rate(self.config.optimizer, self.step, self.steps)
            self.state, latest = self.train_step(self.state, batch, np.float32(lr))
            metrics.append(latest)
            # Stay one step ahead of the device: it never waits for a batch, and a signal is heard soon.
            jax.block_until_ready(metrics[-2:-1])
            self.is_stopping = self.should_stop(self.step)
        fetched = jax.device_get(metrics)
        seconds = time.perf_counter() - start
        if first == self.resumed_from:
            self.clock.compile += seconds
        elif first != self.config.logging.profile_step:
            self.clock.steady += seconds
            self.clock.steady_steps += len(metrics)
        self.gradient_norms = np.mean([entry.pop(dynamics.GRADIENT) for entry in fetched], axis=0)
        means = {key: float(np.mean([entry[key] for entry in fetched])) for key in fetched[0]}
        is_finite = all(map(math.isfinite, means.values()))
        if is_finite:
            self._report(means | {"lr": lr}, len(metrics) * self.tokens_per_step / seconds)
        return is_finite

    def _report(self, values: dict[str, float], tokens_per_second: float) -> None:
        mesh = self.program.mesh
        chip = hardware.chip(mesh.devices.flat[0].device_kind)
        if peak := self.config.logging.peak_flops or (chip and chip.peak_flops):
            values["mfu"] = tokens_per_second * self.account.flops / self.account.tokens / (peak * mesh.size)
        self._log(**values, tokens_per_second=tokens_per_second)
        if self.clock.steady_steps:
            left = datetime.timedelta(
                seconds=round((self.steps - self.step) * self.clock.steady / self.clock.steady_steps)
            )
            text = f"step {self.step}/{self.steps}  loss {values['loss']:.4f}  {tokens_per_second:,.0f} tokens/s"
            self.bar.show(self.step, f"{text}  {left} left")

    def _validation_passes(self) -> Iterator[tuple[jax.Array, dict[str, jax.Array], int]]:
        """The summed loss, the magnitudes and the count of tokens of each batch."""
        data, layout = self.config.data, self.program.batch_sharding
        for windows, real in batches.validation_windows(self.store, data, self.config.train.rows_per_pass):
            batch = batches.load(self.store, "validation", windows, data.context, layout)
            mask = jax.make_array_from_callback(real.shape, layout, real.__getitem__)
            total, magnitudes = self.eval_step(self.state.weights, batch, mask)
            yield total, magnitudes, int(real.sum()) * data.context

    def _diagnose(self) -> None:
        with self.clock.charge("diagnostics"):
            found = jax.device_get(next(self._validation_passes())[1]) | {dynamics.GRADIENT: self.gradient_norms}
            self._log(**{key: values.tolist() for key, values in found.items() if np.isfinite(values).all()})

    def _validate(self) -> float | None:
        sums, tokens = [], 0
        with self.clock.charge("evaluation"):
            for total, _, count in self._validation_passes():
                sums.append(total)
                jax.block_until_ready(sums[-2:-1])
                tokens += count
            loss = float(np.sum(jax.device_get(sums), dtype=np.float64)) / tokens
        if not math.isfinite(loss):
            return None
        self._log(val_loss=loss)
        return loss

    def _log(self, **values: float | list[float]) -> None:
        self.monitor.log({"step": self.step, "tokens": self.step * self.tokens_per_step, **values})

    def _save(self) -> None:
        if self.step != self.saved_step:
            self.saved_step = self.step
            with self.clock.charge("checkpoint"):
                self.monitor.flush()
                self.checkpoints.save(self.step, self.state, {"clock": dataclasses.asdict(self.clock)})

    def _measured(self, status: str, val_loss: float | None = None) -> records.Record:
        clock, mesh = self.clock, self.program.mesh
        steady = clock.steady / clock.steady_steps * self.steps if clock.steady_steps else None
        return {
            "status": status,
            "val_loss": val_loss,
            "steps_done": self.step,
            "resumed_from_step": self.resumed_from,
            "mesh": dict(mesh.shape),
            "hosts": jax.process_count(),
            "device": mesh.devices.flat[0].device_kind,
            "seconds": steady * mesh.size if steady and status == "finished" else None,
            "clock": dataclasses.asdict(clock),
        }
