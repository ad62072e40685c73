"""The setting `optimizer.base_width`: scaling by width, so that the best learning rate stays where it is (muP).

Let m be the width over the base width. An update of AdamW has entries of a fixed size, and they line up with the
input. A number that sums n of them therefore moves by n times the rate, and so the rate is divided by the growth of n,
the parameter's `fan_in` (Yang et al., arXiv 2203.03466).

Muon's update of an r x c matrix has the spectral norm 0.2 sqrt(max(r, c)), where one of AdamW's that lines up has
sqrt(r c). It is the weaker by the root of the shorter side, so its rate gets back the root of that side's growth. For a
matrix whose sides both grow, that makes 1 / sqrt(m).

No parameter says how it grows. We build the model again at twice the width, and see.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from flax import nnx

from attnres_jax.config import RunConfig
from attnres_jax.model.decoder import Decoder
from attnres_jax.nn.params import parameters


class Scaling(NamedTuple):
    """The factors for one parameter. All are exactly 1 at the base width."""

    adamw: float = 1.0
    """On its updates from AdamW. Its weight decay per step stays as it is."""

    muon: float = 1.0
    """The same for Muon."""

    init: float = 1.0
    """On its initial value."""


def width_scalings(config: RunConfig, params: Mapping[str, nnx.Param], vocab_size: int) -> dict[str, Scaling]:
    """Returns the factors for each of a run's declared parameters, by path."""
    base_width = config.optimizer.base_width
    if base_width in (None, config.model.width):
        return dict.fromkeys(params, Scaling())
    ratio = config.model.width / base_width
    doubled = parameters(Decoder(_at_twice_the_width(config), vocab_size))
    return {path: _scaling(param, doubled.get(path, param), ratio) for path, param in params.items()}


def _at_twice_the_width(config: RunConfig) -> RunConfig:
    """The MLP and the number of heads grow with the width. The size of a head and the number of experts do not."""
    model = config.model
    sizes = {
        "width": 2 * model.width,
        "heads": 2 * model.heads,
        "kv_heads": model.kv_heads and 2 * model.kv_heads,
        "mlp_width": 2 * model.hidden_width,
    }
    return config.model_copy(update={"model": model.model_copy(update=sizes)})


def _scaling(param: nnx.Param, doubled: nnx.Param, ratio: float) -> Scaling:
    def growth(size: float, doubled_size: float) -> float:
        """Returns a size over what it is at the base width."""
        return ratio ** math.log2(doubled_size / size) if size else 1.0

    adamw = 1 / growth(param.fan_in, doubled.fan_in)

    muon = adamw
    if len(param.shape) >= 2:
        sides = param.shape[-2:]
        doubled_sides = doubled.shape[-2:]
        base_sides = [side / growth(side, twice) for side, twice in zip(sides, doubled_sides, strict=True)]
        muon *= math.sqrt(min(sides) / min(base_sides))

    # The head is declared with a deviation that falls as the root of the width. It must fall as the width itself.
    init = math.sqrt(adamw) if param.role == "head" else 1.0
    return Scaling(adamw, muon, init)
