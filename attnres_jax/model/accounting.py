"""Counting a run's parameters, FLOPs and tokens, from shapes alone. See docs/explanations/models.md."""

import dataclasses
import math
from collections.abc import Iterable

from flax import nnx

from attnres_jax.base.errors import UserError
from attnres_jax.config import RunConfig
from attnres_jax.model.decoder import Decoder
from attnres_jax.model.pattern import score_flops
from attnres_jax.nn.params import parameters
from attnres_jax.residuals.clock import MAX_STEPS, clocks_of
from attnres_jax.residuals.tracing import (
    FLOPS_PER_MULTIPLY_ADD,
    Count,
    mixing_cost,
    needs_whole_batch,
    split_sites,
    streams,
)

# Training costs this many forward passes, as the backward pass costs two. Recomputation is not counted.
PASSES = 3.0


@dataclasses.dataclass(frozen=True)
class Account:
    """How large a run's model is, and how much work its training takes."""

    params_by_part: dict[str, int]
    """The activated parameters, which are those that one token uses, of `backbone`, `residual`, `embedding` and
    `head`. Here `backbone` means the sublayers alone, and a tied head counts as none."""

    total_params: int
    """All parameters, with the experts that a token does not use."""

    vocab_size: int
    """The rows of the embedding and of the head."""

    flops_per_token: dict[str, float]
    """The training FLOPs per token of `matmuls`, `attention_scores`, `head` and `depth_mixing`."""

    mixing_count: Count
    """Whether `depth_mixing` is what the scheme declares, or was counted from its traced program."""

    steps: int
    """The run's length in updates, in whichever unit its settings give it."""

    tokens: int
    """The tokens that those steps train on."""

    sublayers_per_block: int | None
    """The block size of an AttnRes scheme, with its default resolved. Other schemes have None."""

    sublayer_params: tuple[int, ...]
    """All parameters of each sublayer."""

    activations: tuple[float, ...]
    """Each sublayer's estimate of the numbers that it holds for one token."""

    streams: float
    """The arrays of the model's width that the scheme holds for each sublayer."""

    needs_whole_batch: bool = False
    """Whether its scheme could learn something else from a batch that is padded or taken in parts."""

    @property
    def params(self) -> int:
        """The model's size in a scaling law: its activated parameters, without the embedding and the head."""
        return self.params_by_part["backbone"] + self.params_by_part["residual"]

    @property
    def flops(self) -> float:
        """The FLOPs of the whole training run, with those of the residual scheme."""
        return sum(self.flops_per_token.values()) * self.tokens


def account(config: RunConfig, vocab_size: int) -> Account:
    """Counts a run's parameters and FLOPs, and resolves its length. It allocates nothing and needs no device."""
    model = Decoder(config, vocab_size)
    model.check_trainable()
    params_by_part = {
        "backbone": _activated(parameters(model.sublayers).values()),
        "residual": _activated(parameters(model.residual).values()),
        "embedding": _activated([model.embedding]),
        "head": 0 if config.model.tie_embeddings else _activated([model.head.weight]),
    }
    scheme_flops, mixing_count = mixing_cost(model.residual, config.data.context)
    forward_flops = _forward_flops_per_token(model, config.data.context, scheme_flops)
    flops_per_token = {part: PASSES * flops for part, flops in forward_flops.items()}

    # The budget ignores the scheme, so that every variant of a size trains on the same tokens.
    flops_without_scheme = sum(flops_per_token.values()) - flops_per_token["depth_mixing"]
    steps = _steps(config, params_by_part["backbone"], flops_without_scheme)
    if steps > MAX_STEPS and clocks_of(model.residual):
        raise UserError(f"A scheme's Clock counts at most {MAX_STEPS:,} steps, but the run has {steps:,}.")

    return Account(
        params_by_part=params_by_part,
        total_params=_total(model),
        vocab_size=vocab_size,
        flops_per_token=flops_per_token,
        mixing_count=mixing_count,
        steps=steps,
        tokens=steps * config.train.batch * config.data.context,
        sublayers_per_block=getattr(model.residual, "block_size", None),
        sublayer_params=tuple(_total(sublayer) for sublayer in model.sublayers),
        activations=tuple(sublayer.activations(config.data.context) for sublayer in model.sublayers),
        streams=streams(model.residual, config.data.context),
        needs_whole_batch=needs_whole_batch(model.residual, config.data.context),
    )


def _total(module: nnx.Module) -> int:
    return sum(math.prod(param.shape) for param in parameters(module).values())


def _activated(params: Iterable[nnx.Param]) -> int:
    return round(sum(math.prod(param.shape) * param.active for param in params))


def _forward_flops_per_token(model: Decoder, context: int, scheme_flops: float) -> dict[str, float]:
    # A token takes one multiply-add with each activated weight of a matrix or a convolution.
    multiplied = [param for param in parameters(model.sublayers).values() if param.role in ("matrix", "filter")]
    return {
        "matmuls": FLOPS_PER_MULTIPLY_ADD * _activated(multiplied),
        "attention_scores": sum(score_flops(sublayer, context) for sublayer in model.sublayers),
        "head": FLOPS_PER_MULTIPLY_ADD * _activated([model.output.weight]),
        "depth_mixing": scheme_flops + _split_flops(model, context),
    }


def _split_flops(model: Decoder, context: int) -> float:
    """What three inputs add to attention is the scheme's doing, and so must not shorten a budget in FLOPs."""
    by_site = [sublayer.split_flops() for sublayer in model.sublayers]
    if not any(by_site):
        return 0.0  # This spares a trace.
    return sum(by_site[site] for site in split_sites(model.residual, context))


def _steps(config: RunConfig, params: int, flops_per_token: float) -> int:
    """Turns the run's budget into the nearest whole number of steps, and at least one."""
    train = config.train
    if train.steps is not None:
        return train.steps

    if train.tokens_per_param is not None:
        tokens = train.tokens_per_param * params
    elif train.flops is not None:
        tokens = train.flops / flops_per_token
    else:
        assert train.tokens is not None
        tokens = train.tokens
    tokens_per_step = train.batch * config.data.context
    return max(round(tokens / tokens_per_step), 1)
