"""Parameters, FLOPs and token budgets, from shapes alone. docs/models.md states the convention."""

import dataclasses
import math
from collections.abc import Sequence

from flax import nnx

from attnres_jax.config import RunConfig
from attnres_jax.model.decoder import Decoder
from attnres_jax.nn.params import parameters

PASSES = 3.0  # The backward pass costs twice the forward pass. Recomputation is not counted.


@dataclasses.dataclass(frozen=True)
class Account:
    """`params_by_part` counts what one token uses; `flops_per_token` counts training FLOPs."""

    params_by_part: dict[str, int]
    total_params: int
    vocab_size: int
    flops_per_token: dict[str, float]
    steps: int
    tokens: int
    sublayers_per_block: int | None  # Of an AttnRes scheme, with its default resolved.

    @property
    def params(self) -> int:
        """Activated parameters, without the embedding and the head."""
        return self.params_by_part["backbone"] + self.params_by_part["residual"]

    @property
    def flops(self) -> float:
        return sum(self.flops_per_token.values()) * self.tokens


def account(config: RunConfig, vocab_size: int) -> Account:
    model = Decoder(config, vocab_size)
    backbone = list(parameters(model.sublayers).values())
    params = {
        "backbone": _activated(backbone),
        "residual": _activated(list(parameters(model.residual).values())),
        "embedding": _activated([model.embedding]),
        "head": _activated([model.head.weight]),
    }
    forward = {
        "matmuls": 2.0 * _activated([param for param in backbone if param.role in ("matrix", "filter")]),
        "attention_scores": sum(sublayer.score_flops(config.data.context) for sublayer in model.sublayers),
        "head": 2.0 * params["head"],
        "depth_mixing": float(model.residual.mixing_flops()),
    }
    flops = {part: PASSES * count for part, count in forward.items()}
    steps = _steps(config, params["backbone"], sum(flops.values()) - flops["depth_mixing"])
    total = sum(math.prod(param.shape) for param in parameters(model).values())
    tokens = steps * config.train.batch * config.data.context
    return Account(params, total, vocab_size, flops, steps, tokens, getattr(model.residual, "block_size", None))


def _activated(params: Sequence[nnx.Param]) -> int:
    return round(sum(math.prod(param.shape) * param.active for param in params))


def _steps(config: RunConfig, backbone_params: int, backbone_flops_per_token: float) -> int:
    """The budget ignores the scheme, so that every variant of a size trains on the same tokens."""
    train = config.train
    if train.steps is not None:
        return train.steps
    if train.tokens_per_param is not None:
        tokens = train.tokens_per_param * backbone_params
    elif train.flops is not None:
        tokens = train.flops / backbone_flops_per_token
    else:
        assert train.tokens is not None
        tokens = train.tokens
    return max(round(tokens / (train.batch * config.data.context)), 1)
