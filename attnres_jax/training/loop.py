"""The training loop of one run, from its last checkpoint to its final validation loss.

The loop takes steps without waiting for their results until the next *pause*: a step after which something is due,
such as a line of metrics or a checkpoint. A batch depends on the seed and the step alone, so a checkpoint's step is
all that is needed to resume on the same data.
"""

import contextlib
import datetime
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import warn
from attnres_jax.base.paths import locate
from attnres_jax.base.progress import Bar
from attnres_jax.config import RunConfig
from attnres_jax.data.mixture import Corpus, parts_of
from attnres_jax.model.accounting import Account
from attnres_jax.model.backends import Backends, backends_of
from attnres_jax.nn.stats import Stats
from attnres_jax.parallel import hardware, hosts
from attnres_jax.parallel.mesh import make_mesh, mesh_shape
from attnres_jax.records.metrics import MetricsLine
from attnres_jax.records.run import Measurements
from attnres_jax.records.status import Status
from attnres_jax.training import dynamics
from attnres_jax.training.checkpoints import CheckpointWriter, SavedProgress
from attnres_jax.training.eval_sets import EvalSet, open_eval_sets
from attnres_jax.training.init_from import ancestors_windows
from attnres_jax.training.layout import lay_out
from attnres_jax.training.loader import Loader
from attnres_jax.training.monitoring import Monitor
from attnres_jax.training.optimizer import learning_rate
from attnres_jax.training.program import LOGGED, Program
from attnres_jax.training.save_timer import SaveTimer
from attnres_jax.training.starting import Start, find_start, starting_weights
from attnres_jax.training.stopwatch import Reference, Stopwatch, describe_setup
from attnres_jax.training.validation import Validator, explain_rise


def train(
    config: RunConfig,
    store: Corpus,
    account: Account,
    identity: str,
    folder: Path,
    should_stop: Callable[[int], bool],
    *,
    trunk: str | None = None,
    trunk_folders: Sequence[Path] = (),
) -> Measurements | None:
    """Trains a run, or resumes it from the latest intact checkpoint that leads to it.

    Args:
        config: The run's settings.
        store: The corpus.
        account: The run's length and cost.
        identity: The run's identity, under which trackers file its metrics.
        folder: Where the checkpoints and the metrics go.
        should_stop: Is asked after each step, with that step's number, whether to save and stop.
        trunk: The run's trunk, with which its fork is marked.
        trunk_folders: The folders of other runs of that trunk. With `checkpoint.share_trunk`, the run may start from
            one of their forks. The result is the same without them.

    Returns:
        What was measured, or None if the run was stopped before its end.
    """
    config.optimizer.check_length(account.steps)
    folder = locate(folder)
    config = lay_out(config, account, jax.device_count(), hardware.device_memory())
    mesh = make_mesh(mesh_shape(config, jax.device_count()), jax.devices())
    program = Program(config, account.vocab_size, mesh, store.vocabulary.separator)
    is_leader = hosts.is_leader()
    with CheckpointWriter(folder, config.checkpoint.keep) as writer:
        start = find_start(program, account.steps, folder, trunk, trunk_folders)
        source = start.source.run_folder if start.source else None
        with (
            Monitor(config, folder, identity, start.step, is_leader, source, start.step == account.steps) as monitor,
            Bar(config.name, account.steps, is_leader) as bar,
            contextlib.closing(Loader(program, store, range(start.step, account.steps))) as loader,
        ):
            return _Loop(program, store, loader, account, writer, monitor, bar, should_stop, start, trunk).run()


class _Loop:
    """The state of a run while one process trains it. `step` counts the updates that are done."""

    def __init__(
        self,
        program: Program,
        store: Corpus,
        loader: Loader,
        account: Account,
        writer: CheckpointWriter,
        monitor: Monitor,
        bar: Bar,
        should_stop: Callable[[int], bool],
        start: Start,
        trunk: str | None,
    ) -> None:
        self.program = program
        self.store = store
        self.loader = loader
        self.account = account
        self.writer = writer
        self.monitor = monitor
        self.bar = bar
        self.should_stop = should_stop
        self.trunk = trunk

        config = program.config
        self.config = config
        self.tokens_per_step = config.train.batch * config.data.context
        self.eval_sets = open_eval_sets(config.data, store)
        self.fork_step = config.optimizer.fork_step(account.steps) if config.checkpoint.share_trunk else None

        self.state = start.state
        self.step = start.step
        self.resumed_from = start.step
        self.source = start.source
        is_from_checkpoint = start.source is not None and not start.source.is_fork
        self.saved_step = start.step if is_from_checkpoint else 0
        self.is_stopping = False
        self.shares = list(start.progress.shares or [])
        self.stopwatch = Stopwatch(start.progress.clock, program.mesh.size)
        with self.stopwatch.charge("compile"):
            self.backends = _agreed_backends(program)
            self.train_step = program.compiled_steps().train
            self.validator = self._validator_of(store)
            self.reference = Reference(program.mesh, account.steps)
        self.setup = describe_setup(program.mesh)
        self.save_timer = SaveTimer(config, start.step)

    def run(self) -> Measurements | None:
        """Trains to the end, to a divergence or to a request to stop."""
        is_from_other_run = self.source is not None and self.source.run_folder != self.monitor.folder
        if is_from_other_run and self.step == self.fork_step:
            self._save_fork()

        while self.step < self.account.steps:
            if self.is_stopping:
                self._save()
                self.monitor.beat(self.step, force=True)
                return None
            with self._profiler():
                is_finite = self._train_until(self._next_pause())
            if not is_finite:
                return self._end(Status.DIVERGED, divergence="its training loss or gradient was not finite")
            self._do_what_is_due()
        return self._finish()

    def _finish(self) -> Measurements:
        self._save()
        val_loss, eval_losses = self._validate()
        divergence = self._divergence(val_loss, eval_losses)
        with self.stopwatch.charge("checkpoint"):
            self.writer.wait()
        if divergence is not None:
            return self._end(Status.DIVERGED, divergence=divergence)
        scored = self.eval_sets | {part.name: EvalSet(part.store, self.config.data) for part in parts_of(self.store)}
        scores = {name: scored[name].score(loss) for name, loss in eval_losses.items()}
        return self._end(Status.FINISHED, val_loss, eval_corpora=scores)

    def _divergence(self, val_loss: float, eval_losses: dict[str, float]) -> str | None:
        """Says why a run that has taken all its steps has diverged, if it has."""
        if not _are_finite(val_loss, *eval_losses.values()):
            return "its validation loss was not finite"
        # Making the starting weights anew needs nothing from the process that began the run.
        with self.stopwatch.charge("evaluation"):
            return explain_rise(self.validator, starting_weights(self.program), val_loss)

    def _next_pause(self) -> int:
        if self.step == self.resumed_from:
            return self.step + 1  # A process's first step warms up, and is timed apart.
        logging = self.config.logging
        pauses = [self.account.steps]
        for every in (logging.every, logging.eval_every, logging.diagnostics_every, self.config.checkpoint.every):
            if every:
                pauses.append((self.step // every + 1) * every)
        for single_step in (logging.profile_step, self.fork_step, self.save_timer.due_step):
            if single_step and single_step > self.step:
                pauses.append(single_step)
        return min(pauses)

    def _do_what_is_due(self) -> None:
        logging = self.config.logging
        is_last = self.step == self.account.steps
        if logging.diagnostics_every and (self.step % logging.diagnostics_every == 0 or is_last):
            self._diagnose()
        if logging.eval_every and self.step % logging.eval_every == 0 and not is_last:
            self._validate()
        if self.step == self.fork_step:
            self._save_fork()
        if self.step % self.config.checkpoint.every == 0 or self.save_timer.is_due(self.step):
            self._save()

    def _profiler(self) -> contextlib.AbstractContextManager[object]:
        if self.step == self.config.logging.profile_step:
            return jax.profiler.trace(str(self.monitor.folder / "profile"))
        return contextlib.nullcontext()

    def _train_until(self, pause: int) -> bool:
        """Trains up to step `pause` and logs the mean metrics. Returns False if one of them is not finite."""
        first_step = self.step
        start = time.perf_counter()
        on_device, in_reference, waited = self._take_steps(pause)
        metrics_by_step = jax.device_get(on_device)
        seconds = time.perf_counter() - start - in_reference
        self.monitor.beat(self.step)

        steps_taken = self.step - first_step
        self.save_timer.look_ahead(self.step, seconds / steps_taken)
        if first_step == self.resumed_from:
            self.stopwatch.add("compile", seconds)
        elif first_step != self.config.logging.profile_step:
            self._count_steady_steps(steps_taken, seconds, waited)

        means = {key: np.mean([metrics[key] for metrics in metrics_by_step], axis=0) for key in metrics_by_step[0]}
        self.gradient_norms = means.pop(dynamics.GRADIENT)
        scalars = {key: float(mean) for key, mean in means.items() if not key.startswith(LOGGED)}
        if not _are_finite(*scalars.values()):
            return False
        logged = {key.removeprefix(LOGGED): _as_json(mean) for key, mean in means.items() if key.startswith(LOGGED)}
        self._report(scalars, logged, tokens_per_second=steps_taken * self.tokens_per_step / seconds)
        return True

    def _count_steady_steps(self, steps: int, seconds: float, waited: float) -> None:
        # To the other hosts, one that waits for data looks like a slow step.
        training = min(hosts.from_all(seconds - waited))
        self.stopwatch.note_setup(self.setup)
        self.stopwatch.add_steady_steps(steps, training)
        self.stopwatch.add("data", seconds - training)
        self.loader.warn_if_slow(self.stopwatch.clock)
        share = hardware.describe_share(self.program.mesh)
        if share not in self.shares:
            self.shares.append(share)

    def _take_steps(self, pause: int) -> tuple[list[Stats], float, float]:
        """Trains up to step `pause`.

        Returns:
            Each step's metrics, still on the device; the seconds in the reference; and those in waiting for data.
        """
        metrics_by_step: list[Stats] = []
        in_reference = 0.0
        waited = 0.0
        while self.step < pause and not self.is_stopping:
            batch, idle_seconds = self.loader.next_batch(self.state)
            waited += idle_seconds
            self.step += 1
            self.state, metrics = self.train_step(self.state, batch, self.program.rates(self._learning_rate()))
            # Stay one step ahead of the device: it never waits for a batch, and a signal is heard soon.
            if metrics_by_step:
                jax.block_until_ready(metrics_by_step[-1])
                self.monitor.beat(self.step - 1)
            metrics_by_step.append(metrics)
            if self.reference.is_due(self.step):
                in_reference += self._time_reference()
            self.is_stopping = self.should_stop(self.step)
        return metrics_by_step, in_reference, waited

    def _time_reference(self) -> float:
        jax.block_until_ready(self.state)
        seconds = self.reference.seconds()
        self.stopwatch.add_reference_call(seconds)
        return seconds

    def _learning_rate(self) -> float:
        return learning_rate(self.config.optimizer, self.step, self.account.steps)

    def _report(self, scalars: dict[str, float], logged: dict[str, Any], tokens_per_second: float) -> None:
        values = scalars | {"lr": self._learning_rate(), "tokens_per_second": tokens_per_second}
        peak_flops = self._peak_flops()
        if peak_flops:
            values["mfu"] = tokens_per_second * self.account.flops / self.account.tokens / peak_flops
        self._log(**values, **_present(scheme=logged))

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

    def _diagnose(self) -> None:
        """Logs the magnitudes by sublayer, from the first validation batch."""
        with self.stopwatch.charge("diagnostics"):
            magnitudes: dict[str, Any] = self.validator.magnitudes(self.state.weights)
            magnitudes[dynamics.GRADIENT] = self.gradient_norms
            self._log(**{key: values.tolist() for key, values in magnitudes.items() if np.isfinite(values).all()})

    def _validator_of(self, store: Corpus) -> Validator:
        # The heartbeat goes on, or a long validation would be taken for a hang.
        return Validator(self.program, store, on_batch=lambda: self.monitor.beat(self.step))

    def _validate(self) -> tuple[float, dict[str, float]]:
        """Returns the validation loss and that of each mixed corpus and further set, and logs them if finite."""
        weights = self.state.weights
        with self.stopwatch.charge("evaluation"):
            val_loss, eval_losses = self.validator.losses(weights)
            for name, one in self.eval_sets.items():
                eval_losses[name], _ = self._validator_of(one.store).losses(weights)
        if _are_finite(val_loss, *eval_losses.values()):
            self._log(val_loss=val_loss, **_present(eval_losses=eval_losses))
        return val_loss, eval_losses

    def _log(self, **values: Any) -> None:
        self.monitor.log(MetricsLine(step=self.step, tokens=self.step * self.tokens_per_step, **values))

    def _save(self) -> None:
        if self.step != self.saved_step:
            self.saved_step = self.step
            self._write(as_fork=False)
            self.save_timer.restart(self.step)

    def _save_fork(self) -> None:
        self._write(as_fork=True)

    def _write(self, as_fork: bool) -> None:
        with self.stopwatch.charge("checkpoint"):
            self.monitor.flush()
            progress = SavedProgress(clock=self.stopwatch.clock, **_present(shares=self.shares, trunk=self.trunk))
            self.writer.save(self.step, self.state, progress, as_fork)

    def _end(
        self, status: Literal[Status.FINISHED, Status.DIVERGED], val_loss: float | None = None, **details: Any
    ) -> Measurements:
        self.monitor.end_heartbeat()
        mesh = self.program.mesh
        return Measurements(
            status=status,
            val_loss=val_loss,
            steps_done=self.step,
            resumed_from_step=self.resumed_from,
            mesh=dict(mesh.shape),
            hosts=jax.process_count(),
            device=mesh.devices.flat[0].device_kind,
            seconds=self.stopwatch.device_seconds_for(self.account.steps) if status == Status.FINISHED else None,
            clock=self.stopwatch.clock,
            accumulate=self.config.train.accumulate,
            backends=self.backends.names,
            **_present(padded_rows=self.program.rows - self.config.train.batch, fallbacks=self.backends.fallbacks),
            **_present(shares=self.shares, ancestors_windows=ancestors_windows(self.config), **details),
        )


def _agreed_backends(program: Program) -> Backends:
    """Tries the kernels, and warns of those that cannot serve. All hosts must then compile the same program."""
    backends = backends_of(program.model, program.mesh.devices.flat[0].platform)
    by_host = hosts.from_all(backends.fallbacks)
    if len({len(fallbacks) for fallbacks in by_host}) > 1:
        host, fallbacks = max(enumerate(by_host), key=lambda found: len(found[1]))
        raise UserError(f"The hosts differ in their kernels. On host {host}: {' '.join(fallbacks)}")
    for fallback in backends.fallbacks if hosts.is_leader() else []:
        warn(f"{program.config.name}: {fallback}")
    return backends


def _are_finite(*numbers: float) -> bool:
    return all(math.isfinite(number) for number in numbers)


def _as_json(array: np.ndarray) -> Any:
    """Returns nested lists, with None for what is not finite. What a scheme only logs cannot end its run."""
    entries = array.astype(object)
    entries[~np.isfinite(array)] = None
    return entries.tolist()


def _present(**fields: Any) -> dict[str, Any]:
    """Leaves out the empty fields, so that a record does not mention features that the run does not use."""
    return {name: value for name, value in fields.items() if value}
