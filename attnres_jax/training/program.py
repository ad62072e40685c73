"""The training state, and the sharded programs that update and evaluate it."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from attnres_jax.config import RunConfig
from attnres_jax.model.decoder import Decoder
from attnres_jax.model.pipeline import make_schedule
from attnres_jax.nn.params import Weights, bind, initial_value, parameters
from attnres_jax.nn.sharding import constrain, sharding
from attnres_jax.nn.stats import Stats
from attnres_jax.training import dynamics
from attnres_jax.training.optimizer import make_optimizer

type Scalar = Float[Array, ""]
type Batch = Int[Array, "batch time+1"]

_PROGRAMS_KEPT = 32
_compiled: dict[tuple[Any, ...], tuple[jax.stages.Compiled, jax.stages.Compiled]] = {}


class State(NamedTuple):
    weights: Weights
    optimizer: optax.OptState


class Program:
    """One run's model and optimiser on one mesh. Making it allocates and compiles nothing."""

    def __init__(self, config: RunConfig, vocab_size: int, mesh: Mesh) -> None:
        self.config, self.mesh = config, mesh
        self.model = Decoder(config, vocab_size)
        self.params = parameters(self.model)
        self.optimizer = make_optimizer(config.optimizer, self.params)
        self.schedule = make_schedule(config, self.model.residual) if config.mesh.stage > 1 else None
        self.batch_sharding = sharding(mesh, ["batch"])
        self.abstract_state = self._abstract_state()
        self._state_shardings = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)

    def initial_weights(self) -> Weights:
        return {
            path: initial_value(path, param, self.config.seed, self._state_shardings.weights[path])
            for path, param in self.params.items()
        }

    def initial_state(self, weights: Weights) -> State:
        init = jax.jit(self.optimizer.init, out_shardings=self._state_shardings.optimizer)
        return State(weights, init(weights))

    def loss_and_gradient(self, weights: Weights, batch: Batch) -> tuple[Scalar, Weights, list[Stats]]:
        """Of the mean loss over the whole batch, in `train.accumulate` parts."""
        parts = self.config.train.accumulate

        def one_part(rows: Batch) -> tuple[tuple[Scalar, list[Stats]], Weights]:
            def loss(weights: Weights) -> tuple[Scalar, list[Stats]]:
                losses, stats = bind(self.model, weights).losses(constrain(rows, "batch"), self.schedule)
                return losses.mean() / parts, stats

            return jax.value_and_grad(loss, has_aux=True)(weights)

        if parts == 1:
            (loss, stats), grads = one_part(batch)
            return loss, grads, stats

        def add_part(total: Weights, rows: Batch) -> tuple[Weights, Any]:
            measured, grads = one_part(rows)
            return optax.tree.add(total, grads), measured

        # A part takes every n-th row, so that it stays spread over all devices.
        microbatches = batch.reshape(-1, parts, batch.shape[1]).swapaxes(0, 1)
        grads, (losses, stacked) = jax.lax.scan(add_part, optax.tree.zeros_like(weights), microbatches)
        stats = [{k: v.max(0) if k.startswith("max_") else v.sum(0) for k, v in one.items()} for one in stacked]
        return losses.sum(), grads, stats

    def train_step(self, state: State, batch: Batch, lr: Scalar) -> tuple[State, dict[str, Scalar]]:
        loss, grads, stats = self.loss_and_gradient(state.weights, batch)
        updates, optimizer = self.optimizer.update(grads, state.optimizer, state.weights)
        model = bind(self.model, {path: weight + lr * updates[path] for path, weight in state.weights.items()})
        for sublayer, own in zip(model.sublayers, stats, strict=True):
            sublayer.after_update(own, self.config.optimizer.qk_clip)
        metrics = {"loss": loss, "grad_norm": optax.tree.norm(grads)}
        metrics[dynamics.GRADIENT] = dynamics.gradient_norms(grads, len(stats))
        if loads := [own["load"] for own in stats if "load" in own]:
            metrics["expert_imbalance"] = jnp.mean(jnp.stack([load.max() / load.mean() for load in loads]))
        return State({path: param[...] for path, param in parameters(model).items()}, optimizer), metrics

    def compile(self, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        # Without this option, v5e and v6e multiply every token by every expert.
        is_tpu = self.mesh.devices.flat[0].platform == "tpu"
        return lowered.compile({"xla_tpu_enable_ragged_dot_kernel": "true"} if is_tpu else None)

    def compiled_steps(self) -> tuple[jax.stages.Compiled, jax.stages.Compiled]:
        """The train and evaluation steps. A process that trains several seeds or rates traces them once."""
        unused: dict[str, Any] = dict.fromkeys(("variant", "size", "seed", "checkpoint", "logging"), True)
        settings = self.config.model_dump_json(exclude=unused | {"optimizer": {"lr"}})
        key = (type(self.model.residual), settings, self.params["embedding"].shape, self.mesh)
        if key not in _compiled:
            if len(_compiled) == _PROGRAMS_KEPT:
                del _compiled[next(iter(_compiled))]
            _compiled[key] = self.compile(self.lower_train_step()), self.compile(self.lower_eval_step())
        return _compiled[key]

    def lower_train_step(self) -> jax.stages.Lowered:
        """The state is donated."""
        replicated = sharding(self.mesh)
        step = jax.jit(self.train_step, donate_argnums=0, out_shardings=(self._state_shardings, replicated))
        lr = jax.ShapeDtypeStruct((), jnp.float32, sharding=replicated)
        with jax.set_mesh(self.mesh):
            return step.lower(self.abstract_state, self.abstract_batch(self.config.train.batch), lr)

    def lower_eval_step(self) -> jax.stages.Lowered:
        """(weights, batch, mask of real rows) -> the summed loss of their tokens, and magnitudes by sublayer."""

        def eval_step(weights: Weights, batch: Batch, real: Bool[Array, " batch"]) -> tuple[Scalar, Stats]:
            model = bind(self.model, weights)
            losses, stats = model.losses(batch, observe=functools.partial(dynamics.observe, model.residual))
            return jnp.sum(losses, where=real[:, None]), dynamics.by_sublayer(stats)

        rows = self.config.train.rows_per_pass
        real = jax.ShapeDtypeStruct((rows,), bool, sharding=self.batch_sharding)
        with jax.set_mesh(self.mesh):
            step = jax.jit(eval_step, out_shardings=sharding(self.mesh))
            return step.lower(self.abstract_state.weights, self.abstract_batch(rows), real)

    def abstract_batch(self, rows: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, self.config.data.context + 1), jnp.int32, sharding=self.batch_sharding)

    def _abstract_state(self) -> State:
        weights = {path: param.get_value() for path, param in self.params.items()}

        def place(keys: jax.tree_util.KeyPath, leaf: Any) -> jax.ShapeDtypeStruct:
            # An optimiser's moments are keyed by their parameter's path, and share its layout.
            param = self.params.get(getattr(keys[-1], "key", ""))
            layout = sharding(self.mesh, param.axes if param is not None else (), leaf.shape)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=layout)

        return jax.tree.map_with_path(place, State(weights, jax.eval_shape(self.optimizer.init, weights)))
