"""The settings of one run.

The string under each field is its documentation: `make docs` writes the table in docs/settings.md from it. A `Mark`
says how the field bears on the run's identity. A new setting needs a default that keeps today's behaviour.
"""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from attnres_jax.base.arithmetic import ceil_div
from attnres_jax.base.errors import UserError
from attnres_jax.base.settings import Count, Mark, NonNegative, Positive, Seed, Settings, Share, validate
from attnres_jax.residuals import registry

Label = Annotated[str, Field(min_length=1, max_length=100, pattern=r"^[^\x00-\x1f]+$")]
Location = Annotated[str, Field(min_length=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]

# The name of the built-in corpus.
STDLIB = "stdlib"
# The ways to give a run's length. Exactly one of them is set.
BUDGET_KEYS = ("steps", "tokens", "tokens_per_param", "flops")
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

    @pydantic.model_validator(mode="after")
    def _check_experts(self) -> Self:
        if self.active_experts > self.experts:
            raise ValueError(f"active_experts ({self.active_experts}) exceeds experts ({self.experts}).")
        return self


class ModelConfig(Settings):
    """The backbone, which is everything in the model but the residual scheme."""

    backbone: Literal["dense", "kimi_linear"] = "dense"
    """A Llama-style Transformer, or the paper's mixture of experts. See [models](models.md)."""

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
    """How AttnRes is [evaluated](depth_attention.md#back-ends)."""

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
        if self.depth_backend == "pallas_gpu" and self.width % 128:
            raise ValueError(f"depth_backend pallas_gpu needs a width that is a multiple of 128, got {self.width}.")
        if self.head_size % 2:
            raise ValueError(f"the head size must be even, got {self.head_size}. Change heads or head_dim.")
        return self


class DataConfig(Settings):
    """The text that a run trains and is evaluated on."""

    corpus: Annotated[Location, Mark.RESOLVED_IN_IDENTITY] = STDLIB
    """`stdlib` (the source of Python's standard library), a text file, a folder of them, or a token store. See
    [data](data.md)."""

    context: Count = 64
    """Tokens in a sequence."""

    eval_tokens: Count = 131_072
    """The most validation tokens that a validation loss is taken over."""

    @pydantic.model_validator(mode="after")
    def _check_evaluation(self) -> Self:
        if self.eval_tokens < self.context:
            raise ValueError(f"eval_tokens ({self.eval_tokens}) must be at least context ({self.context}).")
        return self


class TrainConfig(Settings):
    """How much a run trains, and from where it starts."""

    batch: Count = 16
    """Sequences in a step, over all devices."""

    steps: Annotated[Count | None, Mark.RESOLVED_IN_IDENTITY] = None
    """The run's length in updates. Set exactly one of `steps`, `tokens`, `tokens_per_param` and `flops`. A later
    layer's choice replaces an earlier one's."""

    tokens: Annotated[Count | None, Mark.RESOLVED_IN_IDENTITY] = None
    """The run's length in tokens."""

    tokens_per_param: Annotated[Positive | None, Mark.RESOLVED_IN_IDENTITY] = None
    """The run's length in tokens per activated parameter of the backbone."""

    flops: Annotated[Positive | None, Mark.RESOLVED_IN_IDENTITY] = None
    """The run's length in FLOPs, without those of the residual scheme."""

    accumulate: Annotated[Count, Mark.OUTSIDE_IDENTITY] = 1
    """A step takes its batch in this many parts, which saves memory."""

    init_from: Annotated[Location | None, Mark.RESOLVED_IN_IDENTITY] = None
    """The folder of a finished run or study whose weights to start from. See
    [mid-training](studies.md#mid-training)."""

    @property
    def rows_per_pass(self) -> int:
        """The sequences in one of the `accumulate` parts."""
        return self.batch // self.accumulate

    @pydantic.model_validator(mode="after")
    def _check_budget(self) -> Self:
        given = [key for key in BUDGET_KEYS if getattr(self, key) is not None]
        if len(given) != 1:
            raise ValueError(f"set exactly one of {', '.join(BUDGET_KEYS)}; got {given or 'none'}.")
        if self.batch % self.accumulate:
            raise ValueError(f"accumulate ({self.accumulate}) must divide batch ({self.batch}).")
        return self


class QueryOptimizerConfig(Settings):
    """How the depth queries of AttnRes are trained. The paper does not say how it trains them."""

    name: Literal["adamw", "muon"] = "adamw"
    """The optimiser of the depth queries."""

    lr_scale: NonNegative = 1.0
    """Their learning rate, as a multiple of `optimizer.lr`."""

    weight_decay: NonNegative = 0.0
    """Their weight decay."""


class OptimizerConfig(Settings):
    """The optimiser and its schedule. `training/optimizer.py` builds them from these settings."""

    name: Literal["adamw", "muon"] = "adamw"
    """Muon takes the matrices of the sublayers and leaves the rest to AdamW."""

    lr: Positive = 3e-3
    """The peak learning rate."""

    b1: BelowOne = 0.9
    """The decay of AdamW's first moment."""

    b2: BelowOne = 0.95
    """The decay of AdamW's second moment."""

    eps: Positive = 1e-8
    """What AdamW adds to its denominator."""

    weight_decay: NonNegative = 0.1
    """Decoupled weight decay, which is multiplied by the learning rate."""

    clip: Positive = 1.0
    """The bound on the global norm of the gradient."""

    schedule: Literal["cosine", "wsd"] = "cosine"
    """How the rate falls after the warm-up. `wsd` is warmup-stable-decay: it stays at the peak until the cooldown."""

    warmup: BelowOne = 0.1
    """The share of the steps over which the rate rises linearly to its peak."""

    cooldown: Share = 0.2
    """Under `wsd`, the share of the steps over which the rate falls linearly."""

    final_lr: Share = 0.1
    """The rate of the last step, as a share of the peak."""

    qk_clip: Positive | None = None
    """The largest attention logit that QK-Clip allows. By default there is no QK-Clip."""

    queries: QueryOptimizerConfig = QueryOptimizerConfig()
    """For the depth queries of AttnRes."""

    @pydantic.model_validator(mode="after")
    def _check_schedule(self) -> Self:
        sets_cooldown = self.cooldown != OptimizerConfig.model_fields["cooldown"].default
        if self.schedule == "cosine" and sets_cooldown:
            raise ValueError("cooldown needs `schedule: wsd`.")
        if self.schedule == "wsd" and self.warmup + self.cooldown > 1:
            raise ValueError(f"warmup ({self.warmup}) and cooldown ({self.cooldown}) add up to more than 1.")
        return self


class MeshConfig(Settings):
    """How many devices lie along each axis of the mesh."""

    data: Count | None = None
    """Splits the batch. By default it takes the devices that the other axes leave. See [pods](pods.md)."""

    fsdp: Count = 1
    """Splits the batch, and also the weights and the optimiser's state."""

    tensor: Count = 1
    """Splits heads and hidden widths inside a sublayer, and the sequence between sublayers."""

    expert: Count = 1
    """Splits the experts."""

    stage: Count = 1
    """Splits the depth into the stages of a pipeline."""


class PipelineConfig(Settings):
    """The schedule of the pipeline, when `mesh.stage` is above 1."""

    virtual_stages: Count = 1
    """How many separate chunks of the depth each stage holds."""

    microbatches: Count | None = None
    """The parts of a batch that pass through the pipeline, by default one per stage."""

    cache: bool = True
    """Whether a stage keeps the history that it has seen, so that only newer entries are sent to it."""


class CheckpointConfig(Settings):
    """When a run is saved."""

    every: Count = 1000
    """Steps between checkpoints. The last step is always saved."""

    keep: Count = 1
    """How many of the newest checkpoints stay on disk."""


class LoggingConfig(Settings):
    """What a run reports while it trains."""

    every: Count = 10
    """Steps between lines of metrics."""

    eval_every: Count | None = None
    """Steps between validation losses. By default there is one, at the end."""

    diagnostics_every: Count | None = 200
    """Steps between [diagnostics](diagnostics.md). `null` turns them off."""

    tensorboard: bool = False
    """Whether to write the metrics for [TensorBoard](pods.md#monitoring) too."""

    wandb_project: Label | None = None
    """A project of Weights & Biases to send the metrics to."""

    profile_step: Count | None = None
    """Traces the steps from this one to the next line of metrics."""

    peak_flops: Positive | None = None
    """The peak FLOP/s of one device, from which utilisation follows. Known chips need none."""


class RunConfig(Settings):
    """Everything that can be set for one run."""

    variant: Annotated[Label, Mark.RESOLVED_IN_IDENTITY] = "prenorm"
    """The name of the run's arm, which is also its scheme unless `residual.scheme` is set. A study sets it."""

    size: Annotated[Label | None, Mark.OUTSIDE_IDENTITY] = None
    """The name of the run's size, by default blocks x width. A study sets it."""

    seed: Seed = 0
    """Decides the initial weights and the order of the batches. A study sets it."""

    plugins: Annotated[list[str], Mark.RESOLVED_IN_IDENTITY] = Field(default_factory=list)
    """Python files that [register schemes](schemes.md#a-scheme-of-your-own)."""

    residual: Annotated[dict[str, Any], Mark.RESOLVED_IN_IDENTITY] = Field(default_factory=dict)
    """`scheme`, and that [scheme's settings](schemes.md)."""

    model: ModelConfig
    """The backbone."""

    data: DataConfig = DataConfig()
    """The corpus."""

    train: TrainConfig
    """The batch and the length."""

    optimizer: OptimizerConfig = OptimizerConfig()
    """The optimiser and its schedule."""

    mesh: Annotated[MeshConfig, Mark.OUTSIDE_IDENTITY] = MeshConfig()
    """The layout of the devices."""

    pipeline: Annotated[PipelineConfig, Mark.OUTSIDE_IDENTITY] = PipelineConfig()
    """The schedule of the pipeline."""

    checkpoint: Annotated[CheckpointConfig, Mark.OUTSIDE_IDENTITY] = CheckpointConfig()
    """Saving."""

    logging: Annotated[LoggingConfig, Mark.OUTSIDE_IDENTITY] = LoggingConfig()
    """Metrics and profiles."""

    @property
    def size_name(self) -> str:
        """`size`, with its default resolved."""
        return self.size or f"{self.model.blocks}x{self.model.width}"

    @property
    def name(self) -> str:
        """How messages refer to the run."""
        return f"{self.size_name} {self.variant} seed {self.seed}"

    @property
    def microbatches(self) -> int:
        """`pipeline.microbatches`, with its default resolved."""
        return self.pipeline.microbatches or self.mesh.stage

    @property
    def scheme(self) -> str:
        """The name of the residual scheme."""
        return self.residual.get("scheme", self.variant)

    @property
    def uses_plugin_scheme(self) -> bool:
        """Whether the scheme comes from one of `plugins`."""
        return self.scheme not in registry.BUILT_IN

    @property
    def scheme_settings(self) -> Settings:
        """`residual`, as an instance of the scheme's own settings class."""
        values = {key: value for key, value in self.residual.items() if key != "scheme"}
        return validate(registry.find(self.scheme).settings_class, values, prefix=("residual",))

    def check_batch(self, data_axis: int) -> None:
        """Refuses a batch that cannot be split evenly. The size of the data axis may depend on the machine."""
        splits = {
            "mesh.data": data_axis,
            "mesh.fsdp": self.mesh.fsdp,
            "mesh.expert": self.mesh.expert,
            "pipeline.microbatches": self.microbatches,
            "train.accumulate": self.train.accumulate,
        }
        if self.train.batch % math.prod(splits.values()):
            product = " x ".join(f"{key} ({size})" for key, size in splits.items() if size > 1)
            raise UserError(f"train.batch ({self.train.batch}) must be a multiple of {product}.")

    @pydantic.model_validator(mode="after")
    def _check_scheme(self) -> Self:
        for plugin in self.plugins:
            registry.load_plugin(Path(plugin))
        _ = self.scheme_settings  # Building them checks them.
        return self

    @pydantic.model_validator(mode="after")
    def _check_parallelism(self) -> Self:
        self._check_mesh()
        self._check_pipeline()
        self.check_batch(self.mesh.data or 1)
        return self

    def _check_mesh(self) -> None:
        model = self.model
        if self.mesh.expert > 1 and (model.backbone == "dense" or model.blocks == 1):
            raise ValueError("mesh.expert needs a model with experts: kimi_linear, with 2 blocks or more.")
        must_divide = [
            ("fsdp", "model.width", model.width),
            ("tensor", "model.heads", model.heads),
            ("tensor", "model.kv_heads", model.kv_heads or model.heads),
            ("tensor", "model.mlp_width", model.hidden_width),
            ("expert", "model.kimi.experts", model.kimi.experts),
            ("tensor", "data.context", self.data.context),
        ]
        for axis, key, size in must_divide:
            devices = getattr(self.mesh, axis)
            if size % devices:
                raise ValueError(f"mesh.{axis} ({devices}) must divide {key} ({size}).")

    def _check_pipeline(self) -> None:
        stages = self.mesh.stage
        chunks = stages * self.pipeline.virtual_stages
        if stages == 1 and self.pipeline != PipelineConfig():
            raise ValueError("the pipeline settings need mesh.stage above 1. Without stages, see train.accumulate.")
        if stages > 1 and (self.mesh.tensor > 1 or self.mesh.expert > 1):
            raise ValueError("mesh.stage combines with data and fsdp, but not with tensor or expert.")
        if chunks > self.model.blocks:
            raise ValueError(
                f"mesh.stage x pipeline.virtual_stages ({chunks}) exceeds model.blocks ({self.model.blocks})."
            )
        if self.microbatches % stages:
            raise ValueError(
                f"pipeline.microbatches ({self.microbatches}) must be a multiple of mesh.stage ({stages})."
            )
