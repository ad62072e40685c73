"""The section `model`, which describes the backbone: a pattern of sublayers, and their sizes."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from attnres_jax.base.arithmetic import ceil_div
from attnres_jax.base.settings import Count, Mark, NonNegative, Positive, Settings

KIMI_HEAD_SIZE = 128
# In Kimi Linear, one block in this many has softmax attention.
MLA_EVERY = 4

MIXERS = ("attention", "window", "mla", "kda")
FEED_FORWARDS = ("mlp", "moe")
ROTARY = ("attention", "window")
SOFTMAX = (*ROTARY, "mla")
# The settings that only some kinds of sublayer have a use for.
USED_BY = {
    **dict.fromkeys(("kv_heads", "rope_base", "rope_scaling"), ROTARY),
    **dict.fromkeys(("qk_norm", "attention_gate", "sliding_window"), SOFTMAX),
    **dict.fromkeys(("kimi.chunk", "kimi.decay_bound"), ("kda",)),
    **dict.fromkeys(("kimi.experts", "kimi.active_experts", "kimi.route_scale", "kimi.balance_rate"), ("moe",)),
    "activation": FEED_FORWARDS,
}

type Activation = Literal["swiglu", "geglu", "gelu", "relu2"]
Pattern = Annotated[list[str], Field(min_length=1)]


class KimiConfig(Settings):
    """The settings of the experts and of KDA, which come from Kimi Linear."""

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

    decay_bound: Annotated[float, Field(ge=-1000, lt=0)] | None = None
    """The lowest log decay of one token in KDA, which is -5 in Kimi K3. By default there is none, as in the paper."""

    @pydantic.model_validator(mode="after")
    def _check_experts(self) -> Self:
        if self.active_experts > self.experts:
            raise ValueError(f"active_experts ({self.active_experts}) exceeds experts ({self.experts}).")
        return self


class RopeScaling(Settings):
    """How Llama 3 slows the rotary embedding's long waves down, to reach a longer context."""

    factor: Positive = 1.0
    """What the slow frequencies are divided by."""

    original_context: Count | None = None
    """The context in which a wave's turns are counted. Without it all frequencies are slow, which is linear scaling."""

    slow_turns: Positive = 1.0
    """A wave with fewer turns than this is slow."""

    fast_turns: Positive = 4.0
    """A wave with more turns than this stays as it is. Those in between are blended."""

    @pydantic.model_validator(mode="after")
    def _check_turns(self) -> Self:
        if self.slow_turns >= self.fast_turns:
            raise ValueError(f"slow_turns ({self.slow_turns}) must be below fast_turns ({self.fast_turns}).")
        return self


class ModelConfig(Settings):
    """The backbone, which is everything in the model but the residual scheme."""

    backbone: Literal["dense", "kimi_linear"] = "dense"
    """The pattern of sublayers: a Llama-style Transformer, or the paper's mixture of experts. See
    [models](../explanations/models.md)."""

    mixers: Pattern | None = None
    """The first sublayer of each block, in place of the backbone's: `attention`, `window`, `mla`, `kda` or a
    [plugin's](../guides/backbones.md#a-sublayer-of-your-own). The list repeats over the blocks."""

    feed_forwards: Pattern | None = None
    """Likewise the second sublayer: `mlp`, `moe` or a plugin's."""

    blocks: Count
    """Transformer blocks. Each is two sublayers."""

    width: Count
    """The width of the residual stream."""

    heads: Count
    """Attention heads."""

    kv_heads: Count | None = None
    """Key and value heads of `attention` and `window`, by default as many as `heads`."""

    head_dim: Count | None = None
    """The size of a head. By default it is width / heads, and 128 in Kimi Linear."""

    mlp_width: Count | None = None
    """The hidden width of the MLP. By default it is 8/3 of the width, rounded up to a multiple of 8, or 4 times the
    width for an activation without a gate. A model with experts requires it, as the width of one expert."""

    activation: Activation = "swiglu"
    """That of the MLPs and the experts. `gelu` and `relu2`, a squared ReLU, have no gate and so one matrix less."""

    qk_norm: bool = False
    """Whether softmax attention passes each head's queries and keys through an RMSNorm, before their rotation."""

    attention_gate: bool = False
    """Whether softmax attention's result is multiplied by a sigmoid of its input, channel by channel."""

    sliding_window: Annotated[Count | None, Mark.MAY_DIFFER_FROM_PARENT] = None
    """The tokens that a `window` sees, with its own. If no mixer is a `window`, it limits all softmax attention."""

    tie_embeddings: bool = False
    """Whether the embedding and the head share one table."""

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
    """The base of the rotary position embedding's wavelengths, in `attention` and `window`."""

    rope_scaling: Annotated[RopeScaling, Mark.MAY_DIFFER_FROM_PARENT] = RopeScaling()
    """By default nothing is scaled."""

    kimi: KimiConfig = KimiConfig()
    """For `moe` and `kda`."""

    settings: Annotated[dict[str, dict[str, Any]], Mark.RESOLVED_IN_IDENTITY] = Field(default_factory=dict)
    """The settings of each sublayer from a plugin, under its name."""

    @property
    def sublayers(self) -> int:
        """The depth of the model as a residual scheme sees it."""
        return 2 * self.blocks

    @property
    def kinds(self) -> list[str]:
        """The kind of each sublayer, in the order of depth."""
        return [self.kind_at(site) for site in range(self.sublayers)]

    def kind_at(self, site: int) -> str:
        """Returns the kind of one sublayer."""
        block, is_second = divmod(site, 2)
        return self._feed_forward(block) if is_second else self._mixer(block)

    def has(self, *kinds: str) -> bool:
        """Tells whether the pattern has one of these kinds, even if the model is too shallow to reach it."""
        is_dense = self.backbone == "dense"
        mixers = self.mixers or (["attention"] if is_dense else ["kda", "mla"])
        feed_forwards = self.feed_forwards or (["mlp"] if is_dense else ["mlp", "moe"])
        return any(kind in mixers or kind in feed_forwards for kind in kinds)

    @property
    def own_kinds(self) -> list[str]:
        """The kinds in the pattern that are not built in."""
        named = dict.fromkeys([*(self.mixers or ()), *(self.feed_forwards or ())])
        return [kind for kind in named if kind not in MIXERS + FEED_FORWARDS]

    @property
    def head_size(self) -> int:
        """`head_dim`, with its default resolved."""
        if self.head_dim is not None:
            return self.head_dim
        return self.width // self.heads if self.backbone == "dense" else KIMI_HEAD_SIZE

    @property
    def is_gated(self) -> bool:
        """Whether the activation has a gate."""
        return self.activation.endswith("glu")

    @property
    def hidden_width(self) -> int:
        """`mlp_width`, with its default resolved."""
        return self.mlp_width or (8 * ceil_div(self.width, 3) if self.is_gated else 4 * self.width)

    def window_of(self, kind: str) -> int | None:
        """Returns how many tokens a kind of softmax attention sees, or None if it sees all."""
        return self.sliding_window if kind == "window" or not self.has("window") else None

    def _mixer(self, block: int) -> str:
        if self.mixers is not None:
            return self.mixers[block % len(self.mixers)]
        if self.backbone == "dense":
            return "attention"
        return "mla" if (block + 1) % MLA_EVERY == 0 or block + 1 == self.blocks else "kda"

    def _feed_forward(self, block: int) -> str:
        if self.feed_forwards is not None:
            return self.feed_forwards[block % len(self.feed_forwards)]
        return "mlp" if self.backbone == "dense" or block == 0 else "moe"

    @pydantic.model_validator(mode="after")
    def _check_pattern(self) -> Self:
        for key, pattern, others in (
            ("mixers", self.mixers or [], FEED_FORWARDS),
            ("feed_forwards", self.feed_forwards or [], MIXERS),
        ):
            if len(pattern) > self.blocks:
                raise ValueError(f"{key} has {len(pattern)} entries, but there are only {self.blocks} blocks.")
            for kind in set(pattern) & set(others):
                raise ValueError(f"'{kind}' cannot be among the {key}.")
        if self.has("window") and self.sliding_window is None:
            raise ValueError("the mixer `window` needs sliding_window, the number of tokens that it sees.")
        if self.has("moe") and self.mlp_width is None:
            raise ValueError("a model with experts needs mlp_width, the width of one expert.")
        return self

    @pydantic.model_validator(mode="after")
    def _check_that_all_is_used(self) -> Self:
        for name in self.settings.keys() - set(self.own_kinds):
            raise ValueError(f"settings.{name} is for no sublayer among the mixers and feed_forwards.")
        changed = self.model_dump(exclude_defaults=True)
        changed |= {f"kimi.{key}": value for key, value in changed.get("kimi", {}).items()}
        for key, kinds in USED_BY.items():
            # A plugin's sublayer may read any setting.
            if key in changed and not self.has(*kinds) and not self.own_kinds:
                raise ValueError(f"this pattern of sublayers has no use for '{key}', which is for {', '.join(kinds)}.")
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
