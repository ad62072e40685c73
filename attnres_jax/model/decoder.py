"""The language model: an embedding, sublayers that a residual scheme joins, and a head.

The design, in brief:

- The model is a flat list of sublayers, two per transformer block: one that mixes tokens, then a feed-forward one.
  They, the embedding and the head are the *backbone*, which is the same whatever the scheme.
- There is no `x + f(norm(x))` in this file. The residual scheme decides what each sublayer reads and what becomes of
  its output, and it owns the norms around the sublayers, the last one included. See residuals/scheme.py.
- The settings give the sublayers as a pattern, and `dense` and `kimi_linear` name two such. See pattern.py.
- No matmul has a bias, and there is no dropout.
- A matrix starts with standard deviation 1 / sqrt(fan-in). Each weight is drawn from the seed and its own path, so
  with one seed all schemes start from the same random numbers in the backbone. See nn/params.py.
- Weights are float32. Activations have `model.dtype`, but norms, softmaxes and the loss use at least float32.
- Training, generation and the pipeline all run the same depth loop, so a scheme is written once.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from attnres_jax.config import RunConfig
from attnres_jax.layers.head import Head, Tokens
from attnres_jax.layers.kernels.visibility import Documents
from attnres_jax.layers.sublayer import Cache, RealRows, Rows, Span, Sublayer
from attnres_jax.model.pattern import build_sublayers, check_can_decode, check_declared, check_inputs
from attnres_jax.model.pipeline import run_pipeline
from attnres_jax.model.pipeline_schedule import PipelineSchedule
from attnres_jax.nn.norm import true_to
from attnres_jax.nn.params import Normal, bind, declare, parameters
from attnres_jax.nn.sharding import constrain, platform
from attnres_jax.nn.stats import Stats
from attnres_jax.residuals import extras, registry
from attnres_jax.residuals.clock import clocks_of
from attnres_jax.residuals.dispatch import run_depth
from attnres_jax.residuals.faults import blaming
from attnres_jax.residuals.scheme import Hidden, Scheme, StackShape, SublayerInput
from attnres_jax.residuals.stack import Branch, Observer
from attnres_jax.residuals.tracing import check_trainable, split_sites

# Is given a sublayer's index and the sublayer, whose weights are shards. Returns it with its whole weights.
type Fetch = Callable[[int, Sublayer], Sublayer]


class Decoder(nnx.Module):
    """A decoder-only Transformer with any residual scheme.

    A new one only declares its parameters. `initialize` or `bind` of nn/params.py returns a copy that can compute.

    Args:
        config: The run's settings, of which it uses the backbone's and the scheme's.
        vocab_size: The number of rows in the embedding and in the head.
        separator: The token between documents. Only a pass under `data.mask_documents` needs it.
    """

    def __init__(self, config: RunConfig, vocab_size: int, separator: int | None = None) -> None:
        model = config.model
        shape = StackShape(model.width, model.sublayers, model.norm_eps)
        scheme_class = config.scheme_class
        self.plugins = tuple(config.active_plugins)
        self.activate_plugins()

        self.config = model
        self.context = config.data.context
        self.takes_batch_in_parts = config.train.accumulate > 1 or config.mesh.stage > 1
        self.masks_documents = config.data.mask_documents
        self.separator = separator
        self.embedding_factor = config.embedding_factor

        table = functools.partial(declare, (vocab_size, model.width), axes=("vocab", "width"))
        if model.tie_embeddings:
            self.embedding = table(Normal(model.width**-0.5), "head")
        else:
            self.embedding = table(Normal(model.embedding_scale), "embedding")
            self.head = Head(table(Normal(model.width**-0.5), "head"))
        with blaming(scheme_class):
            self.residual = scheme_class(shape, config.scheme_settings)
            init_scale = scheme_class.branch_init_scale(shape)
        check_declared(self.residual, f"scheme '{config.scheme}'")
        self.sublayers = nnx.List(build_sublayers(config, init_scale))

    @property
    def output(self) -> Head:
        """The head, be it tied to the embedding or not."""
        return Head(self.embedding) if self.config.tie_embeddings else self.head

    def __call__(self, tokens: Tokens) -> Float[Array, "batch time vocab"]:
        """Returns, at each position, the logits of the token that comes next."""
        hidden, _ = self.hidden(tokens)
        return self.output(hidden)

    def losses(
        self, batch: Int[Array | np.ndarray, "batch tokens"], **options: Any
    ) -> tuple[Float[Array, "batch tokens-1"], list[Stats]]:
        """Predicts every token but the first from those before it.

        Args:
            batch: Token ids, with one more in each row than the context.
            **options: As for `hidden`.

        Returns:
            The cross-entropy of each prediction in nats, without any term of the scheme's, and each sublayer's stats.
        """
        hidden, stats = self.hidden(batch[:, :-1], **options)
        with jax.named_scope("part_head"):
            return self.output.cross_entropy(hidden, batch[:, 1:]), stats

    def training_loss(
        self, batch: Int[Array, "batch tokens"], shares: Float[Array, "batch tokens-1"], **options: Any
    ) -> tuple[Float[Array, ""], list[Stats]]:
        """Returns the sum of `shares` times `losses` in a training pass, and each sublayer's stats."""
        hidden, stats = self.hidden(batch[:, :-1], training=True, **options)
        with jax.named_scope("part_head"):
            return self.output.training_loss(hidden, batch[:, 1:], shares), stats

    def hidden(
        self,
        tokens: Tokens,
        schedule: PipelineSchedule | None = None,
        observe: Observer | None = None,
        training: bool = False,
        is_real: RealRows | None = None,
        fetch: Fetch | None = None,
    ) -> tuple[Hidden, list[Stats]]:
        """Runs everything before the head.

        Args:
            tokens: Token ids.
            schedule: If given, the sublayers run as a pipeline over the mesh's `stage` axis.
            observe: Is shown what happens at each sublayer, and adds to its stats. A pipeline does not call it.
            training: Whether the pass will be trained on. `extras.collect` then finds the scheme's logged values and
                its term of the loss in the stats.
            is_real: For a padded batch, the rows that the sublayers' stats count.
            fetch: Completes the weights of sublayers that hold only a shard. A pipeline does not call it.

        Returns:
            The head's input, and each sublayer's stats.
        """
        embedded = self.embed(tokens)
        remat = self.config.remat
        backend = self.config.depth_backend
        scheme = self.residual
        if training:
            self.check_trainable()
            scheme = _without_gradient_of_state(scheme)
        with true_to(self.config.dtype):
            if schedule is None:
                branch = self.branch_for(tokens, is_real, fetch)
                hidden, stats = run_depth(scheme, branch, embedded, remat, backend, observe, training)
            else:
                sublayers = list(self.sublayers)
                rows = Rows(is_real, self._documents(tokens))
                hidden, stats = run_pipeline(schedule, scheme, sublayers, embedded, remat, backend, training, rows)
        return self._to_backbone(hidden), stats

    def activate_plugins(self) -> None:
        """Puts the patches of this model's plugins in force, and takes back any others. `bind` calls it."""
        registry.activate(self.plugins)

    def check_trainable(self) -> None:
        """Refuses a scheme that this run could not train as it is written. It needs no weights and no device."""
        check_trainable(self.residual, self.context, self.takes_batch_in_parts)
        check_inputs(self.sublayers, self.residual, self.context)

    def after_update(self, stats: list[Stats], max_logit: float | None) -> None:
        """Lets the sublayers and the scheme change their own weights in place, after a step of the optimizer.

        Args:
            stats: Those of that step's training pass, over its whole batch.
            max_logit: The largest attention logit that QK-Clip allows, or None if the run does not use QK-Clip.
        """
        for sublayer, sublayer_stats in zip(self.sublayers, stats, strict=True):
            sublayer.after_update(sublayer_stats, max_logit)
        self.residual.after_update(extras.collect(stats).logged)
        for clock in clocks_of(self.residual):
            clock.updates[...] += 1

    def embed(self, tokens: Tokens) -> Hidden:
        """Returns the tokens' rows of the embedding, from which the residual scheme starts."""
        with jax.named_scope("part_embedding"):
            return self._to_backbone(self.embedding[...][tokens] * self.embedding_factor)

    def branch_for(self, tokens: Tokens, is_real: RealRows | None = None, fetch: Fetch | None = None) -> Branch:
        """Returns what runs one sublayer of a pass over `tokens`, on the input that the scheme made for it."""
        rows = Rows(is_real, self._documents(tokens))

        def branch(index: int, x: SublayerInput) -> tuple[Hidden, Stats]:
            sublayer = self.sublayers[index]
            with jax.named_scope(f"part_{sublayer.shape.kind}"):
                if fetch is not None or platform() == "gpu":
                    sublayer, x = _in_turn(sublayer, x)
                if fetch is not None:
                    sublayer = fetch(index, sublayer)
                output, stats = sublayer.on_rows(self._sublayer_input(x), rows)
            return _split_by_token(output), stats

        return branch

    def new_caches(self, batch: int, slots: int) -> list[Cache]:
        """Returns each sublayer's empty cache, for generating `batch` texts of up to `slots` tokens."""
        check_can_decode(self.sublayers)
        is_split = split_sites(self.residual, self.context)
        caches = []
        for index, sublayer in enumerate(self.sublayers):
            new_cache = sublayer.new_split_cache if index in is_split else sublayer.new_cache
            caches.append(new_cache(batch, slots, self.config.dtype))
        return caches

    def decode(self, tokens: Tokens, caches: list[Cache], span: Span) -> tuple[Hidden, list[Cache]]:
        """Does what `hidden` does, for tokens that follow those in the caches.

        The residual scheme needs no cache, because it only ever mixes the states of one and the same token.

        Args:
            tokens: The ids of the new tokens.
            caches: What `new_caches` or the last call returned.
            span: Where the new tokens lie in the caches.

        Returns:
            The head's input for the new tokens, and the caches with them added.
        """
        new_tokens = tokens.shape[1]
        is_text = span.positions(new_tokens)[..., None] >= 0
        updated_caches = list(caches)

        def cached_branch(index: int, x: SublayerInput) -> tuple[Hidden, Stats]:
            x = jax.tree.map(lambda way: jnp.where(is_text, way, 0), x)  # Sublayers count on zeros in the padding.
            output, cache = self.sublayers[index].decode(self._sublayer_input(x), caches[index], span)
            updated_caches[index] = cache
            return _split_by_token(output), {}

        backend: str = self.config.depth_backend
        if new_tokens == 1 and backend != "direct":
            backend = "one_token"
        with true_to(self.config.dtype):
            hidden, _ = run_depth(self.residual, cached_branch, self.embed(tokens), backend=backend)
        return self._to_backbone(hidden), updated_caches

    def _documents(self, tokens: Tokens) -> Documents | None:
        """A separator begins a document, as it does a prompt, so a text's first token is predicted from it alone."""
        if not self.masks_documents:
            return None
        assert self.separator is not None, "A model that masks documents must be told their separator."
        return jnp.cumsum(jnp.asarray(tokens) == self.separator, axis=1, dtype=jnp.int32)

    def _to_backbone(self, x: Hidden) -> Hidden:
        """A scheme may compute in float32, which must not turn the backbone's matmuls into float32 too."""
        return _split_by_token(x.astype(self.config.dtype))

    def _sublayer_input(self, x: SublayerInput) -> SublayerInput:
        """Gathers whole sequences on each device, as attention needs them."""
        # It is pinned as split first. Otherwise the compiler would gather all that the scheme made it from.
        return jax.tree.map(lambda way: constrain(self._to_backbone(way), "batch"), x)


def _without_gradient_of_state(scheme: Scheme) -> Scheme:
    """State is not trained, so its gradient must not count towards the norm by which all gradients are clipped."""
    if type(scheme).after_update is Scheme.after_update:
        return scheme
    weights = {}
    for path, param in parameters(scheme).items():
        weights[path] = jax.lax.stop_gradient(param[...]) if param.role == "state" else param[...]
    return bind(scheme, weights)


def _in_turn(sublayer: Sublayer, x: SublayerInput) -> tuple[Sublayer, SublayerInput]:
    """Ties a sublayer's weights to its input, and so their gradients to the input's.

    The compiler would otherwise gather the weights of all layers before the first. On a GPU it would also put their
    gradients off until the last, and hold every layer's activations for them.
    """
    weights = {path: param[...] for path, param in parameters(sublayer).items()}
    weights, x = jax.lax.optimization_barrier((weights, x))
    return bind(sublayer, weights), x


def _split_by_token(x: Hidden) -> Hidden:
    """Pins the layout that activations have between sublayers, where no token needs any other."""
    return constrain(x, "batch", "sequence")
