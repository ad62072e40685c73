"""The settings of one run. docs/studies.md explains each key."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from attnres_jax.base.errors import UserError
from attnres_jax.base.settings import Count, NonNegative, Positive, Seed, Settings, Share, validate
from attnres_jax.residuals import registry

Label = Annotated[str, Field(min_length=1, max_length=100, pattern=r"^[^\x00-\x1f]+$")]
Decay = Annotated[float, Field(ge=0, lt=1)]

STDLIB = "stdlib"
BUDGET_KEYS = ("steps", "tokens", "tokens_per_param", "flops")


class KimiConfig(Settings):
    """What only the Kimi Linear backbone has."""

    experts: Count = 256
    active_experts: Count = 8
    route_scale: Positive = 2.446
    balance_rate: NonNegative = 1e-3
    chunk: Literal[8, 16, 32, 64, 128] = 64

    @pydantic.model_validator(mode="after")
    def _check_experts(self) -> Self:
        if self.active_experts > self.experts:
            raise ValueError(f"active_experts ({self.active_experts}) exceeds experts ({self.experts}).")
        return self


class ModelConfig(Settings):
    backbone: Literal["dense", "kimi_linear"] = "dense"
    blocks: Count
    width: Count
    heads: Count
    kv_heads: Count | None = None
    head_dim: Count | None = None
    mlp_width: Count | None = None
    vocab_size: Count | None = None  # None takes the corpus's.
    dtype: Literal["float32", "bfloat16"] = "float32"
    remat: bool = False
    depth_backend: Literal["auto", "direct", "xla", "pallas_tpu", "pallas_gpu"] = "auto"
    # Averaging n sources multiplies the effect of eps by n^2, which small embeddings would feel.
    embedding_scale: Positive = 1.0
    norm_eps: Positive = 1e-6
    rope_base: Positive = 10_000.0
    kimi: KimiConfig = KimiConfig()

    @property
    def sublayers(self) -> int:
        return 2 * self.blocks

    @property
    def head_size(self) -> int:
        return self.head_dim or (self.width // self.heads if self.backbone == "dense" else 128)

    @property
    def hidden_width(self) -> int:
        """By default 8/3 of the width, rounded up to a multiple of 8."""
        return self.mlp_width or -(-self.width // 3) * 8

    @pydantic.model_validator(mode="after")
    def _check_backbone(self) -> Self:
        foreign = {"kimi"} if self.backbone == "dense" else {"kv_heads", "rope_base"}
        for key in self.model_dump(exclude_defaults=True, include=foreign):
            raise ValueError(f"the backbone {self.backbone} has no use for '{key}'.")
        if self.backbone == "kimi_linear" and self.mlp_width is None:
            raise ValueError("the backbone kimi_linear needs mlp_width, the width of one expert.")
        return self

    @pydantic.model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.backbone == "dense" and self.head_dim is None and self.width % self.heads:
            raise ValueError(f"heads ({self.heads}) must divide width ({self.width}), or set head_dim.")
        if self.heads % (self.kv_heads or 1):
            raise ValueError(f"kv_heads ({self.kv_heads}) must divide heads ({self.heads}).")
        if self.depth_backend == "pallas_gpu" and self.width % 128:
            raise ValueError(f"depth_backend pallas_gpu needs a width that is a multiple of 128, got {self.width}.")
        if self.head_size % 2:
            raise ValueError(f"the head size must be even, got {self.head_size}. Change heads or head_dim.")
        return self


class DataConfig(Settings):
    corpus: Annotated[str, Field(min_length=1)] = STDLIB
    context: Count = 64
    eval_tokens: Count = 131_072

    @pydantic.model_validator(mode="after")
    def _check_evaluation(self) -> Self:
        if self.eval_tokens < self.context:
            raise ValueError(f"eval_tokens ({self.eval_tokens}) must be at least context ({self.context}).")
        return self


class TrainConfig(Settings):
    batch: Count = 16
    steps: Count | None = None
    tokens: Count | None = None
    tokens_per_param: Positive | None = None
    flops: Positive | None = None
    accumulate: Count = 1
    init_from: Annotated[str, Field(min_length=1)] | None = None

    @property
    def rows_per_pass(self) -> int:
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
    """For the depth queries of AttnRes. The paper does not say how it trains them."""

    name: Literal["adamw", "muon"] = "adamw"
    lr_scale: NonNegative = 1.0
    weight_decay: NonNegative = 0.0


class OptimizerConfig(Settings):
    name: Literal["adamw", "muon"] = "adamw"
    lr: Positive = 3e-3
    b1: Decay = 0.9
    b2: Decay = 0.95
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.1
    clip: Positive = 1.0
    schedule: Literal["cosine", "wsd"] = "cosine"
    warmup: Decay = 0.1
    cooldown: Share = 0.2
    final_lr: Share = 0.1
    qk_clip: Positive | None = None
    queries: QueryOptimizerConfig = QueryOptimizerConfig()

    @pydantic.model_validator(mode="after")
    def _check_schedule(self) -> Self:
        if self.schedule == "cosine" and self.model_dump(exclude_defaults=True, include={"cooldown"}):
            raise ValueError("cooldown needs `schedule: wsd`.")
        if self.schedule == "wsd" and self.warmup + self.cooldown > 1:
            raise ValueError(f"warmup ({self.warmup}) and cooldown ({self.cooldown}) add up to more than 1.")
        return self


class MeshConfig(Settings):
    data: Count | None = None  # None takes the devices that the other axes leave.
    fsdp: Count = 1
    tensor: Count = 1
    expert: Count = 1
    stage: Count = 1


class PipelineConfig(Settings):
    virtual_stages: Count = 1
    microbatches: Count | None = None  # None: one per stage.
    cache: bool = True


class CheckpointConfig(Settings):
    every: Count = 1000
    keep: Count = 1


class LoggingConfig(Settings):
    every: Count = 10
    eval_every: Count | None = None
    diagnostics_every: Count | None = 200
    tensorboard: bool = False
    wandb_project: Label | None = None
    profile_step: Count | None = None  # Traces the steps from this one to the next line of metrics.
    peak_flops: Positive | None = None  # Of one device, for utilisation. Known chips need none.


class RunConfig(Settings):
    variant: Label = "prenorm"
    size: Label | None = None
    seed: Seed = 0
    plugins: list[str] = Field(default_factory=list)
    residual: dict[str, Any] = Field(default_factory=dict)
    model: ModelConfig
    data: DataConfig = DataConfig()
    train: TrainConfig
    optimizer: OptimizerConfig = OptimizerConfig()
    mesh: MeshConfig = MeshConfig()
    pipeline: PipelineConfig = PipelineConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    logging: LoggingConfig = LoggingConfig()

    @property
    def size_name(self) -> str:
        return self.size or f"{self.model.blocks}x{self.model.width}"

    @property
    def name(self) -> str:
        return f"{self.size_name} {self.variant} seed {self.seed}"

    @property
    def microbatches(self) -> int:
        return self.pipeline.microbatches or self.mesh.stage

    @property
    def scheme(self) -> str:
        return self.residual.get("scheme", self.variant)

    @property
    def uses_plugin_scheme(self) -> bool:
        return self.scheme not in registry.BUILT_IN

    @property
    def scheme_settings(self) -> Settings:
        values = {key: value for key, value in self.residual.items() if key != "scheme"}
        return validate(registry.find(self.scheme).settings_class, values, prefix=("residual",))

    @pydantic.model_validator(mode="after")
    def _check_scheme(self) -> Self:
        for plugin in self.plugins:
            registry.load_plugin(Path(plugin))
        _ = self.scheme_settings
        return self

    @pydantic.model_validator(mode="after")
    def _check_mesh(self) -> Self:
        model, mesh = self.model, self.mesh
        must_divide = [
            ("fsdp", "width", model.width),
            ("tensor", "heads", model.heads),
            ("tensor", "kv_heads", model.kv_heads or model.heads),
            ("tensor", "mlp_width", model.hidden_width),
            ("expert", "kimi.experts", model.kimi.experts),
        ]
        if mesh.expert > 1 and (model.backbone == "dense" or model.blocks == 1):
            raise ValueError("mesh.expert needs a model with experts: kimi_linear, with 2 blocks or more.")
        for axis, key, size in must_divide:
            if size % getattr(mesh, axis):
                raise ValueError(f"mesh.{axis} ({getattr(mesh, axis)}) must divide model.{key} ({size}).")
        if self.data.context % mesh.tensor:
            raise ValueError(f"mesh.tensor ({mesh.tensor}) must divide data.context ({self.data.context}).")
        self._check_pipeline()
        self.check_batch(mesh.data or 1)
        return self

    def _check_pipeline(self) -> None:
        stages, chunks = self.mesh.stage, self.mesh.stage * self.pipeline.virtual_stages
        if stages == 1 and self.pipeline != PipelineConfig():
            raise ValueError("the pipeline settings need mesh.stage above 1. Without stages, see train.accumulate.")
        if stages > 1 and self.mesh.tensor * self.mesh.expert > 1:
            raise ValueError("mesh.stage combines with data and fsdp, but not with tensor or expert.")
        if chunks > self.model.blocks:
            raise ValueError(
                f"mesh.stage x pipeline.virtual_stages ({chunks}) exceeds model.blocks ({self.model.blocks})."
            )
        if self.microbatches % stages:
            raise ValueError(
                f"pipeline.microbatches ({self.microbatches}) must be a multiple of mesh.stage ({stages})."
            )

    def check_batch(self, data: int) -> None:
        """`data` is the size of that mesh axis, which may depend on the machine."""
        factors = {"mesh.data": data, "mesh.fsdp": self.mesh.fsdp, "mesh.expert": self.mesh.expert}
        factors |= {"pipeline.microbatches": self.microbatches, "train.accumulate": self.train.accumulate}
        if self.train.batch % math.prod(factors.values()):
            product = " x ".join(f"{key} ({size})" for key, size in factors.items() if size > 1)
            raise UserError(f"train.batch ({self.train.batch}) must be a multiple of {product}.")
