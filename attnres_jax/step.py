"""The training state, and the sharded programs that update and evaluate it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from attnres_jax.config import RunConfig
from attnres_jax.model import Decoder
from attnres_jax.optim import make_optimizer
from attnres_jax.parallel.mesh import sharding
from attnres_jax.params import Weights, bind, initial_value, parameters

type Scalar = Float[Array, ""]
type Batch = Int[Array, "batch time+1"]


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
        self.batch_sharding = sharding(mesh, ["batch"])
        self.abstract_state = self._abstract_state()
        self._state_shardings = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)
        self._abstract_batch = jax.ShapeDtypeStruct(
            (config.train.batch, config.data.context + 1), jnp.int32, sharding=self.batch_sharding
        )

    def initial_weights(self) -> Weights:
        return {
            path: initial_value(path, param, self.config.seed, self._state_shardings.weights[path])
            for path, param in self.params.items()
        }

    def initial_state(self, weights: Weights) -> State:
        init = jax.jit(self.optimizer.init, out_shardings=self._state_shardings.optimizer)
        return State(weights, init(weights))

    def loss_and_gradient(self, weights: Weights, batch: Batch) -> tuple[Scalar, Weights]:
        return jax.value_and_grad(lambda weights: bind(self.model, weights).losses(batch)[0].mean())(weights)

    def lower_train_step(self) -> jax.stages.Lowered:
        """(state, batch, learning rate) -> (state, metrics). The state is donated."""

        def train_step(state: State, batch: Batch, lr: Scalar) -> tuple[State, dict[str, Scalar]]:
            loss, grads = self.loss_and_gradient(state.weights, batch)
            updates, optimizer = self.optimizer.update(grads, state.optimizer, state.weights)
            weights = {path: weight + lr * updates[path] for path, weight in state.weights.items()}
            return State(weights, optimizer), {"loss": loss, "grad_norm": optax.tree.norm(grads)}

        replicated = sharding(self.mesh)
        step = jax.jit(train_step, donate_argnums=0, out_shardings=(self._state_shardings, replicated))
        lr = jax.ShapeDtypeStruct((), jnp.float32, sharding=replicated)
        with jax.set_mesh(self.mesh):
            return step.lower(self.abstract_state, self._abstract_batch, lr)

    def lower_eval_step(self) -> jax.stages.Lowered:
        """(weights, batch, mask of real rows) -> the summed loss of their tokens."""

        def eval_step(weights: Weights, batch: Batch, real: Bool[Array, " batch"]) -> Scalar:
            return jnp.sum(bind(self.model, weights).losses(batch)[0], where=real[:, None])

        real = jax.ShapeDtypeStruct((self.config.train.batch,), bool, sharding=self.batch_sharding)
        with jax.set_mesh(self.mesh):
            step = jax.jit(eval_step, out_shardings=sharding(self.mesh))
            return step.lower(self.abstract_state.weights, self._abstract_batch, real)

    def _abstract_state(self) -> State:
        weights = {path: param.get_value() for path, param in self.params.items()}

        def place(keys: jax.tree_util.KeyPath, leaf: Any) -> jax.ShapeDtypeStruct:
            # An optimiser's moments are keyed by their parameter's path, and share its layout.
            param = self.params.get(getattr(keys[-1], "key", ""))
            layout = sharding(self.mesh, param.axes if param is not None else ())
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=layout)

        return jax.tree.map_with_path(place, State(weights, jax.eval_shape(self.optimizer.init, weights)))
