"""The schemes whose carry is one hidden state, and which keep no history.

In their formulas h is that state, f a sublayer and Norm an RMSNorm. docs/explanations/rivals.md has our assumptions.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

import jax
from flax import nnx

from attnres_jax.base.arithmetic import ceil_div
from attnres_jax.base.settings import FormerDefault, Positive, Settings
from attnres_jax.nn.fusion import unfused
from attnres_jax.nn.linear import Linear
from attnres_jax.nn.norm import widen
from attnres_jax.nn.params import declare
from attnres_jax.residuals.scheme import Entry, Hidden, Scheme, StackShape


class PreNorm(Scheme):
    """The standard residual connection, h + f(Norm(h)), and the baseline of most studies.

    References:
        Xiong et al., "On Layer Normalization in the Transformer Architecture", arXiv 2002.04745.
    """

    def __init__(self, shape: StackShape, settings: Settings) -> None:
        super().__init__(shape, settings)
        self.norms = shape.norms(shape.sublayers + 1)

    def read(self, index: int, carry: Hidden, sources: Sequence[Entry]) -> tuple[Hidden, Hidden]:
        """Returns the normed state. It is the memo too, for subclasses that compute a gate from it."""
        normed = self.norms[index](carry)
        return normed, normed

    def write(self, index: int, carry: Hidden, output: Hidden, memo: Hidden) -> Hidden:
        return carry + output


class LayerScaleSettings(Settings):
    """The settings of LayerScale."""

    init: Positive = 0.1
    """The value at which every scale starts."""


class LayerScale(PreNorm):
    """PreNorm with a learned scale for each sublayer and channel: h + scale * f(Norm(h)).

    References:
        Touvron et al., "Going deeper with Image Transformers", arXiv 2103.17239.
    """

    settings_class = LayerScaleSettings
    tunable: ClassVar[Mapping[str, tuple[Any, ...]]] = {"residual.init": (0.01, 0.1, 1.0)}

    def __init__(self, shape: StackShape, settings: LayerScaleSettings) -> None:
        super().__init__(shape, settings)
        self.scales = declare((shape.sublayers, shape.width), settings.init, "scalar")

    def write(self, index: int, carry: Hidden, output: Hidden, memo: Hidden) -> Hidden:
        return (carry + self.scales[index] * output).astype(carry.dtype)


class HighwaySettings(Settings):
    """The settings of Highway."""

    total_gate: Annotated[Positive | None, FormerDefault(None)] = 0.5
    """How far the gates of all sublayers together are open at first. Their bias starts at ln(total_gate / sublayers),
    so the same share of the embedding reaches the head at every depth. With `null` it starts at -1 at every depth."""


class Highway(PreNorm):
    """A gate for each token and channel chooses between state and output: (1 - g) * h + g * f(Norm(h)).

    References:
        Srivastava, Greff and Schmidhuber, "Highway Networks", arXiv 1505.00387.
    """

    settings_class = HighwaySettings
    tunable: ClassVar[Mapping[str, tuple[Any, ...]]] = {"residual.total_gate": (0.125, 0.5, 2.0)}

    def __init__(self, shape: StackShape, settings: HighwaySettings) -> None:
        super().__init__(shape, settings)
        self.gates = nnx.List(Linear(shape.width, shape.width) for _ in range(shape.sublayers))
        # Every gate takes its share off the state, so a deeper model must start with gates that are further shut.
        bias = -1.0 if settings.total_gate is None else math.log(settings.total_gate / shape.sublayers)
        self.biases = declare((shape.sublayers, shape.width), bias, "scalar")

    def mixing_flops(self) -> float:
        """Counts the gates' matrices."""
        return 2.0 * self.shape.sublayers * self.shape.width**2

    def write(self, index: int, carry: Hidden, output: Hidden, memo: Hidden) -> Hidden:
        """Moves the state towards the output, as far as the gate says."""
        gate = self.gate(index, memo)
        return ((1 - gate) * carry + gate * unfused(output)).astype(carry.dtype)

    def gate(self, index: int, normed: Hidden) -> Hidden:
        """Returns g = sigmoid(Norm(h) W + b), given Norm(h)."""
        return jax.nn.sigmoid(unfused(self.gates[index](normed)) + self.biases[index])


class PostNorm(Scheme):
    """The original Transformer's connection, Norm(h + f(h)). The state is always normed, so there is no final norm.

    References:
        Vaswani et al., "Attention Is All You Need", arXiv 1706.03762.
    """

    def __init__(self, shape: StackShape, settings: Settings) -> None:
        super().__init__(shape, settings)
        self.norms = shape.norms(shape.sublayers)
        self.skip_scale = 1.0

    def read(self, index: int, carry: Hidden, sources: Sequence[Entry]) -> tuple[Hidden, None]:
        """Returns the state as it is."""
        return carry, None

    def write(self, index: int, carry: Hidden, output: Hidden, memo: None) -> Hidden:
        summed = self.skip_scale * widen(carry) + output
        return self.norms[index](summed).astype(carry.dtype)


class DeepNorm(PostNorm):
    """PostNorm with a stronger skip, Norm(a h + f(h)) for a = (2 blocks)^(1/4), and smaller initial sublayers.

    References:
        Wang et al., "DeepNet: Scaling Transformers to 1,000 Layers", arXiv 2203.00555.
    """

    def __init__(self, shape: StackShape, settings: Settings) -> None:
        super().__init__(shape, settings)
        self.skip_scale = shape.sublayers**0.25

    @classmethod
    def branch_init_scale(cls, shape: StackShape) -> float:
        """Returns (8 blocks)^(-1/4), where a transformer block is two sublayers."""
        return (4 * shape.sublayers) ** -0.25


class ReZero(Scheme):
    """The connection h + a f(h), with one a for each transformer block, which starts at 0.

    References:
        Bachlechner et al., "ReZero is All You Need", arXiv 2003.04887.
    """

    def __init__(self, shape: StackShape, settings: Settings) -> None:
        super().__init__(shape, settings)
        blocks = ceil_div(shape.sublayers, 2)
        self.scales = declare((blocks,), 0.0, "scalar")
        self.norms = shape.norms(1)

    def read(self, index: int, carry: Hidden, sources: Sequence[Entry]) -> tuple[Hidden, None]:
        """Returns the state as it is. Only the read-out is normed."""
        if index == self.shape.sublayers:
            return self.norms[0](carry), None
        return carry, None

    def write(self, index: int, carry: Hidden, output: Hidden, memo: None) -> Hidden:
        scale = self.scales[index // 2]
        return (carry + scale * output).astype(carry.dtype)


class Sandwich(PreNorm):
    """PreNorm with a second norm after each sublayer, h + Norm(f(Norm(h))).

    References:
        Kim et al., "Peri-LN", arXiv 2502.02732.
    """

    def __init__(self, shape: StackShape, settings: Settings) -> None:
        super().__init__(shape, settings)
        self.output_norms = shape.norms(shape.sublayers)

    def write(self, index: int, carry: Hidden, output: Hidden, memo: Hidden) -> Hidden:
        return carry + self.output_norms[index](output)


class NormScaling(PreNorm):
    """LayerNorm Scaling: h + f(Norm(h) / sqrt(l)) in transformer block l, which counts from 1.

    References:
        Sun et al., "The Curse of Depth in Large Language Models", arXiv 2502.05795.
    """

    def mixing_flops(self) -> float:
        """Counts one product per channel and sublayer."""
        return 2.0 * self.shape.sublayers * self.shape.width

    def read(self, index: int, carry: Hidden, sources: Sequence[Entry]) -> tuple[Hidden, Hidden]:
        """Returns the normed state, scaled down at every site but the read-out."""
        normed = self.norms[index](widen(carry))
        if index < self.shape.sublayers:
            block = index // 2 + 1
            normed = normed * block**-0.5
        normed = normed.astype(carry.dtype)
        return normed, normed


class DepthScaledSettings(Settings):
    """The settings of depth-scaled residuals."""

    base_blocks: Positive = 2.0
    """The number of transformer blocks at which the scheme equals PreNorm."""


class DepthScaled(PreNorm):
    """The residual rule of CompleteP: h + f(Norm(h)) / k, where k is the depth over a base depth.

    References:
        Dey et al., "Don't be lazy: CompleteP enables compute-efficient deep transformers", arXiv 2505.01618.
    """

    settings_class = DepthScaledSettings
    tunable: ClassVar[Mapping[str, tuple[Any, ...]]] = {"residual.base_blocks": (1.0, 2.0, 4.0, 8.0)}

    def mixing_flops(self) -> float:
        """Counts one product per channel and sublayer."""
        return 2.0 * self.shape.sublayers * self.shape.width

    def write(self, index: int, carry: Hidden, output: Hidden, memo: Hidden) -> Hidden:
        blocks = self.shape.sublayers / 2
        scale = self.settings.base_blocks / blocks
        return (carry + scale * widen(output)).astype(carry.dtype)
