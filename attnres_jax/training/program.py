"""The training step and the evaluation step, and how they are laid out on a mesh and compiled.

Both are pure functions of a flat dictionary of weights, keyed by parameter path. The Flax model holds only
declarations, and `bind` puts the weights into it for the length of one trace.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

from attnres_jax.config import BUDGET_KEYS, RunConfig
from attnres_jax.layers.sublayer import RealRows
from attnres_jax.model.decoder import Decoder, Fetch
from attnres_jax.model.pipeline import make_schedule
from attnres_jax.nn.norm import widen
from attnres_jax.nn.params import Weights, bind, initial_value, parameters
from attnres_jax.nn.sharding import constrain, sharding
from attnres_jax.nn.stats import Stats, combine_devices, combine_parts
from attnres_jax.parallel.mesh import AXES
from attnres_jax.residuals import extras
from attnres_jax.residuals.tracing import can_run_by_device
from attnres_jax.training import dynamics
from attnres_jax.training.gathering import Gathering
from attnres_jax.training.mup import width_scalings
from attnres_jax.training.optimizer import make_optimizer, rule_for

Scalar = Float[Array, ""]
ByPosition = Float[Array, " time"]
# A row holds one token more than the context, as the targets are the inputs shifted by one.
Batch = Int[Array, "batch tokens"]
# The learning rate of each group of parameters, in one step.
Rates = dict[str, Scalar | np.float32]
# Among a step's metrics, the name of a value that the scheme logs follows this.
LOGGED = "scheme/"


class TrainState(NamedTuple):
    """Everything that a step changes, and therefore everything that a checkpoint holds."""

    weights: Weights
    optimizer: optax.OptState


class CompiledSteps:
    """`Program.train_step` and `Program.eval_step` for one mesh. Each is compiled when it is first asked for."""

    def __init__(self, program: "Program") -> None:
        self._program = program

    @functools.cached_property
    def train(self) -> jax.stages.Compiled:
        return self._program.compile(self._program.lower_train_step())

    @functools.cached_property
    def evaluate(self) -> jax.stages.Compiled:
        return self._program.compile(self._program.lower_eval_step())


class _Part(NamedTuple):
    """Some rows of a batch. `is_real` is None if the batch has no padding."""

    rows: Batch
    is_real: RealRows | None


# Without this option, v5e and v6e multiply every token by every expert.
_COMPILER_OPTIONS: dict[str, dict[str, Any]] = {"tpu": {"xla_tpu_enable_ragged_dot_kernel": "true"}}
_EVERYWHERE = PartitionSpec()
_PROGRAMS_KEPT = 32
_compiled: dict[tuple[Any, ...], CompiledSteps] = {}


class Program:
    """One run's model and optimizer on one mesh. Making it allocates nothing and compiles nothing."""

    def __init__(self, config: RunConfig, vocab_size: int, mesh: Mesh, separator: int | None = None) -> None:
        self.config = config
        self.mesh = mesh
        self.model = Decoder(config, vocab_size, separator)
        self.params = parameters(self.model)
        self.scalings = width_scalings(config, self.params, vocab_size)
        self.rules = {path: rule_for(param.role, config) for path, param in self.params.items()}
        self._lr_scales = {rule.group: rule.lr_scale for rule in self.rules.values()}
        self.optimizer = make_optimizer(config, self.params, self.scalings)
        self.schedule = make_schedule(config, self.model.residual) if config.mesh.stage > 1 else None
        self.batch_sharding = sharding(mesh, ["batch"])
        self.rows = config.padded_batch(mesh.shape["data"])
        """The rows of a training batch. Those beyond `train.batch` must be copies of others, and count for nothing."""
        self.rows_per_pass = self.rows // config.train.accumulate
        splits_only_rows = mesh.size > 1 and mesh.shape["tensor"] == mesh.shape["stage"] == 1
        self.runs_by_device = splits_only_rows and can_run_by_device(self.model.residual, config.data.context)
        """Whether each device runs its own rows, as gathering.py says. Otherwise the compiler splits the step."""
        self.abstract_state = self._abstract_state()
        self._state_shardings = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)

    def initial_weights(self, paths: Iterable[str] | None = None) -> Weights:
        """Draws all the weights, or those at `paths`, from the run's seed. Each is made already sharded."""
        layouts = self._state_shardings.weights
        weights = {}
        for path in self.params if paths is None else paths:
            drawn = initial_value(path, self.params[path], self.config.seed, layouts[path])
            factor = self.scalings[path].init
            weights[path] = drawn if factor == 1 else factor * drawn
        return weights

    def initial_state(self, weights: Weights) -> TrainState:
        """Returns the state of a run that starts from `weights` with a fresh optimizer."""
        init = jax.jit(self.optimizer.init, out_shardings=self._state_shardings.optimizer)
        return TrainState(weights, init(weights))

    def rates(self, lr: float) -> Rates:
        """Returns the rate of each group of parameters, in a step whose scheduled rate is `lr`."""
        return {group: np.float32(lr * scale) for group, scale in self._lr_scales.items()}

    def train_step(self, state: TrainState, batch: Batch, rates: Rates) -> tuple[TrainState, Stats]:
        """Makes one update.

        Args:
            state: The weights and the optimizer's state before the update.
            batch: Token ids, with one more in each row than the context.
            rates: This step's learning rates. As they are an argument, runs that differ only in them share one program.

        Returns:
            The new state, and the step's metrics under the names of `MetricsLine`.
        """
        loss, grads, stats = self.loss_and_gradient(state.weights, batch)
        with jax.named_scope("part_optimizer"):
            updates, optimizer_state = self.optimizer.update(grads, state.optimizer, state.weights)
            weights = {}
            for path, weight in state.weights.items():
                weights[path] = weight + rates[self.rules[path].group] * updates[path]
            weights = self._adjust_without_gradients(weights, stats)
            return TrainState(weights, optimizer_state), _step_metrics(loss, grads, stats)

    def loss_and_gradient(self, weights: Weights, batch: Batch) -> tuple[Scalar, Weights, list[Stats]]:
        """Returns the mean loss over the batch, its gradient, and what each sublayer reported.

        The gradient is of the loss together with any term that the scheme adds, but the loss is returned without it.
        """
        real_rows = self.config.train.batch
        whole = _Part(batch, is_real=None if self.rows == real_rows else jnp.arange(self.rows) < real_rows)
        if not self.runs_by_device:
            return self._accumulate(weights, whole)
        gathering = Gathering(self.config, self.params, self.mesh, once=self.config.train.gather_once is not False)

        def on_device(shards: Weights, own: _Part) -> tuple[Scalar, Weights, list[Stats]]:
            with jax.named_scope("part_gathering"):
                held = gathering.before_step(shards)
            loss, grads, stats = self._accumulate(held, own, gathering.fetch)
            stats = [{name: combine_devices(name, value, AXES) for name, value in one.items()} for one in stats]
            with jax.named_scope("part_gathering"):
                return jax.lax.psum(loss, AXES), gathering.after_step(grads), stats

        in_specs = (gathering.specs, self.batch_sharding.spec)
        out_specs = (_EVERYWHERE, gathering.specs, _EVERYWHERE)
        return self._by_device(on_device, in_specs, out_specs)(weights, whole)

    def eval_step(self, weights: Weights, batch: Batch, is_real: RealRows) -> tuple[ByPosition, Stats]:
        """Returns the loss summed over the rows that are not padding, and the magnitudes by sublayer."""

        def evaluate(weights: Weights, part: _Part, fetch: Fetch | None = None) -> tuple[ByPosition, Stats]:
            model = bind(self.model, weights)
            observe = functools.partial(dynamics.observe, model.residual)
            losses, stats = model.losses(part.rows, observe=observe, fetch=fetch)
            return jnp.sum(losses, axis=0, where=jnp.asarray(part.is_real)[:, None]), dynamics.by_sublayer(stats)

        if not self.runs_by_device:
            return evaluate(weights, _Part(batch, is_real))
        gathering = Gathering(self.config, self.params, self.mesh, once=False)

        def on_device(shards: Weights, own: _Part) -> tuple[ByPosition, Stats]:
            total, magnitudes = evaluate(gathering.before_step(shards), own, gathering.fetch)
            return jax.lax.psum(total, AXES), dynamics.over_devices(magnitudes, AXES)

        in_specs = (gathering.specs, self.batch_sharding.spec)
        return self._by_device(on_device, in_specs, _EVERYWHERE)(weights, _Part(batch, is_real))

    def compiled_steps(self) -> CompiledSteps:
        """Returns the steps. A process that trains several seeds, rates or lengths of a model compiles them once."""
        settings = program_settings(self.config)
        own_optimizer = self.config.own_optimizer and self.config.own_optimizer[0]
        code = (*map(type, (self.model.residual, *self.model.sublayers)), own_optimizer)
        key = (code, settings, self.params["embedding"].shape, self.model.separator, self.mesh)
        if key not in _compiled:
            if len(_compiled) == _PROGRAMS_KEPT:
                oldest = next(iter(_compiled))
                del _compiled[oldest]
            _compiled[key] = CompiledSteps(self)
        return _compiled[key]

    def lower_train_step(self) -> jax.stages.Lowered:
        """Traces `train_step` for this mesh. The state is donated, so the step updates it in place."""
        replicated = sharding(self.mesh)
        step = jax.jit(self.train_step, donate_argnums=0, out_shardings=(self._state_shardings, replicated))
        rates = dict.fromkeys(self._lr_scales, jax.ShapeDtypeStruct((), jnp.float32, sharding=replicated))
        with jax.set_mesh(self.mesh):
            return step.lower(self.abstract_state, self.abstract_batch(self.rows), rates)

    def lower_eval_step(self) -> jax.stages.Lowered:
        """Traces `eval_step` for this mesh, with as many rows as one part of a training batch."""
        rows = self.rows_per_pass
        is_real = jax.ShapeDtypeStruct((rows,), bool, sharding=self.batch_sharding)
        step = jax.jit(self.eval_step, out_shardings=sharding(self.mesh))
        with jax.set_mesh(self.mesh):
            return step.lower(self.abstract_state.weights, self.abstract_batch(rows), is_real)

    def compile(self, lowered: jax.stages.Lowered, options: Mapping[str, Any] | None = None) -> jax.stages.Compiled:
        """Compiles a traced step with the options that this mesh's platform needs, and any further ones."""
        platform = self.mesh.devices.flat[0].platform
        return lowered.compile({**_COMPILER_OPTIONS.get(platform, {}), **(options or {})} or None)

    def abstract_batch(self, rows: int) -> jax.ShapeDtypeStruct:
        """Returns the shape, type and layout of a batch of `rows` sequences."""
        return jax.ShapeDtypeStruct((rows, self.config.data.context + 1), jnp.int32, sharding=self.batch_sharding)

    def _by_device(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        # Kernels do not tell over which mesh axes their results vary, so that cannot be checked.
        return jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    def _accumulate(
        self, weights: Weights, whole: _Part, fetch: Fetch | None = None
    ) -> tuple[Scalar, Weights, list[Stats]]:
        """Returns these rows' share of `loss_and_gradient`. It takes them in `train.accumulate` parts, in turn."""
        parts = self.config.train.accumulate
        context = self.config.data.context
        share_of_token = 1 / (self.config.train.batch * context)

        def share_of_objective(weights: Weights, part: _Part) -> tuple[Scalar, tuple[Scalar, list[Stats]]]:
            rows = constrain(part.rows, "batch")
            shares = jnp.full((len(rows), context), share_of_token)
            if part.is_real is not None:
                shares = shares * part.is_real[:, None]
            model = bind(self.model, weights)
            loss, stats = model.training_loss(rows, shares, schedule=self.schedule, is_real=part.is_real, fetch=fetch)
            scheme_loss = extras.collect(stats).loss
            objective = loss if scheme_loss is None else loss + scheme_loss * len(rows) / self.rows
            return objective, (loss, stats)

        gradient = jax.grad(share_of_objective, has_aux=True)
        if parts == 1:
            grads, (loss, stats) = gradient(weights, whole)
            return loss, grads, stats

        def add_part(total: Weights, part: _Part) -> tuple[Weights, tuple[Scalar, list[Stats]]]:
            grads, loss_and_stats = gradient(weights, part)
            with jax.named_scope("part_accumulation"):
                return optax.tree.add(total, grads), loss_and_stats

        # A part takes every n-th row, so that it stays spread over all devices.
        all_parts = jax.tree.map(lambda rows: rows.reshape(-1, parts, *rows.shape[1:]).swapaxes(0, 1), whole)
        no_grads = {path: widen(jnp.zeros_like(weight)) for path, weight in weights.items()}
        grads, by_part = jax.lax.scan(add_part, no_grads, all_parts)
        losses, stats_by_part = by_part
        stats = [_combine_stats(sublayer_stats) for sublayer_stats in stats_by_part]
        return losses.sum(), grads, stats

    def _adjust_without_gradients(self, weights: Weights, stats: list[Stats]) -> Weights:
        """Lets the sublayers and the scheme change their own weights from what they reported, as for QK-Clip."""
        model = bind(self.model, weights)
        model.after_update(stats, self.config.optimizer.qk_clip)
        return {path: param[...] for path, param in parameters(model).items()}

    def _abstract_state(self) -> TrainState:
        """Returns the shape, type and layout of every array in the state."""
        weights = {path: param.get_value() for path, param in self.params.items()}
        state = TrainState(weights, jax.eval_shape(self.optimizer.init, weights))

        def with_layout(keys: jax.tree_util.KeyPath, leaf: Any) -> jax.ShapeDtypeStruct:
            # An optimizer's moments are keyed by their parameter's path, and share its layout.
            param = self.params.get(getattr(keys[-1], "key", ""))
            axes = param.axes if param is not None and param.shape == leaf.shape else ()
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding(self.mesh, axes, leaf.shape))

        return jax.tree.map_with_path(with_layout, state)


def program_settings(config: RunConfig) -> str:
    """Returns the scheme and the settings that shape the compiled steps. Runs with equal ones can share those."""
    of_the_schedule = ("lr", "schedule", "warmup", "warmup_steps", "cooldown", "final_lr")
    not_in_the_program: dict[str, Any] = {
        "variant": True,
        "size": True,
        "seed": True,
        "checkpoint": True,
        "logging": True,
        "data": {"eval_tokens", "eval_corpora"},
        "train": {*BUDGET_KEYS, "init_from"},
        "optimizer": {**dict.fromkeys(of_the_schedule, True), "queries": {"lr_scale"}},
    }
    return f"{config.scheme} {config.model_dump_json(exclude=not_in_the_program)}"


def _combine_stats(stats_by_part: Stats) -> Stats:
    """Joins one sublayer's stats over the parts of a batch."""
    return {name: combine_parts(name, values) for name, values in stats_by_part.items()}


def _step_metrics(loss: Scalar, grads: Weights, stats: list[Stats]) -> Stats:
    metrics = {
        "loss": loss,
        "grad_norm": optax.tree.norm(grads),
        dynamics.GRADIENT: dynamics.gradient_norms(grads, sublayers=len(stats)),
    }
    loads = [sublayer_stats["load"] for sublayer_stats in stats if "load" in sublayer_stats]
    if loads:
        imbalances = [load.max() / load.mean() for load in loads]
        metrics["expert_imbalance"] = jnp.mean(jnp.stack(imbalances))
    from_scheme = extras.collect(stats)
    if from_scheme.loss is not None:
        metrics["scheme_loss"] = from_scheme.loss
    return metrics | {LOGGED + name: value for name, value in from_scheme.logged.items()}
