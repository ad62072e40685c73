"""The section `model`, which describes the backbone."""

from typing import Annotated, Literal, Self

import pydantic

from attnres_jax.base.arithmetic import ceil_div
from attnres_jax.base.settings import Count, Mark, NonNegative, Positive, Settings

KIMI_HEAD_SIZE = 128


class KimiConfig(Settings):
    """The settings that only the Kimi Linear backbone has."""

    experts: Count = 256
    """Routed experts in each mixture-of-experts sublayer. A shared expert comes on top."""

    active_experts: Count = 8
    """How many of the routed experts a token uses."""

    route_scale: Positive = 2.446
    """What the weights of a token's routed experts add up to."""

    balance_rate: NonNegative = 1e-3
    """The step by which each expert's routing bias moves after an update, to even out the load."""

    chunk: Literal[8, 16, 32, 64, 128] = 64
    """Tokens that KDA handles at a time."""

    decay_bound: Annotated[float, pydantic.Field(ge=-1000, lt=0)] | None = None
    """The lowest log decay of one token in KDA, which is -5 in Kimi K3. By default there is none, as in the paper."""

    @pydantic.model_validator(mode="after")
    def _check_experts(self) -> Self:
        if self.active_experts > self.experts:
            raise ValueError(f"active_experts ({self.active_experts}) exceeds experts ({self.experts}).")
        return self


class ModelConfig(Settings):
    """The backbone, which is everything in the model but the residual scheme."""

    backbone: Literal["dense", "kimi_linear"] = "dense"
    """A Llama-style Transformer, or the paper's mixture of experts. See [models](../explanations/models.md)."""

    blocks: Count
    """Transformer blocks. Each is two sublayers."""

    width: Count
    """The width of the residual stream."""

    heads: Count
    """Attention heads."""

    kv_heads: Count | None = None
    """Key and value heads, by default as many as `heads`. Dense only."""

    head_dim: Count | None = None
    """The size of a head. By default it is width / heads, and 128 in Kimi Linear."""

    mlp_width: Count | None = None
    """The hidden width of the MLP, by default 8/3 of the width, rounded up to a multiple of 8. Kimi Linear requires
    it, as the width of one expert."""

    vocab_size: Count | None = None
    """By default the corpus's; it may be larger. Setting it lets `plan` work without the corpus."""

    dtype: Annotated[Literal["float32", "bfloat16"], Mark.MAY_DIFFER_FROM_PARENT] = "float32"
    """The type of the activations. The master weights are always float32."""

    remat: Annotated[bool, Mark.MAY_DIFFER_FROM_PARENT] = False
    """Whether to recompute each sublayer in the backward pass, which saves memory."""

    depth_backend: Annotated[Literal["auto", "direct", "xla", "pallas_tpu", "pallas_gpu"], Mark.OUTSIDE_IDENTITY] = (
        "auto"
    )
    """How AttnRes is [evaluated](../explanations/attnres.md#back-ends)."""

    embedding_scale: Annotated[Positive, Mark.MAY_DIFFER_FROM_PARENT] = 1.0
    """The standard deviation of the initial embeddings. Averaging n sources multiplies the effect of `norm_eps` by
    n squared, which small embeddings would feel."""

    norm_eps: Positive = 1e-6
    """What every RMSNorm adds to the mean square."""

    rope_base: Annotated[Positive, Mark.MAY_DIFFER_FROM_PARENT] = 10_000.0
    """The base of the rotary position embedding's wavelengths. Dense only."""

    kimi: KimiConfig = KimiConfig()
    """Kimi Linear only."""

    @property
    def sublayers(self) -> int:
        """The depth of the model as a residual scheme sees it."""
        return 2 * self.blocks

    @property
    def head_size(self) -> int:
        """`head_dim`, with its default resolved."""
        if self.head_dim is not None:
            return self.head_dim
        return self.width // self.heads if self.backbone == "dense" else KIMI_HEAD_SIZE

    @property
    def hidden_width(self) -> int:
        """`mlp_width`, with its default resolved."""
        return self.mlp_width or 8 * ceil_div(self.width, 3)

    @pydantic.model_validator(mode="after")
    def _check_backbone(self) -> Self:
        of_the_other_backbone = {"kimi"} if self.backbone == "dense" else {"kv_heads", "rope_base"}
        useless = list(self.model_dump(exclude_defaults=True, include=of_the_other_backbone))
        if useless:
            raise ValueError(f"the backbone {self.backbone} has no use for '{useless[0]}'.")
        if self.backbone == "kimi_linear" and self.mlp_width is None:
            raise ValueError("the backbone kimi_linear needs mlp_width, the width of one expert.")
        return self

    @pydantic.model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.backbone == "dense" and self.head_dim is None and self.width % self.heads:
            raise ValueError(f"heads ({self.heads}) must divide width ({self.width}), or set head_dim.")
        if self.kv_heads is not None and self.heads % self.kv_heads:
            raise ValueError(f"kv_heads ({self.kv_heads}) must divide heads ({self.heads}).")
        if self.head_size % 2:
            raise ValueError(f"the head size must be even, got {self.head_size}. Change heads or head_dim.")
        return self
