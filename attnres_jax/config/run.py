"""All the sections together, and the checks that concern several of them."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic
from pydantic import Field

from attnres_jax.base.arithmetic import round_up
from attnres_jax.base.settings import Mark, Seed, Settings, validate, with_former_defaults
from attnres_jax.config.data import DataConfig, TrainConfig
from attnres_jax.config.execution import CheckpointConfig, Label, LoggingConfig, MeshConfig, PipelineConfig
from attnres_jax.config.model import FEED_FORWARDS, MIXERS, SOFTMAX, ModelConfig
from attnres_jax.config.optimizer import OPTIMIZERS, OptimizerConfig
from attnres_jax.residuals import registry
from attnres_jax.residuals.scheme import Scheme


class RunConfig(Settings):
    """Everything that can be set for one run."""

    variant: Annotated[Label, Mark.RESOLVED_IN_IDENTITY] = "prenorm"
    """The name of the run's variant, which is also its scheme unless `residual.scheme` is set. A study sets it."""

    size: Annotated[Label | None, Mark.OUTSIDE_IDENTITY] = None
    """The name of the run's size, by default blocks x width. A study sets it."""

    seed: Seed = 0
    """Decides the initial weights and the order of the batches. A study sets it."""

    plugins: Annotated[list[str], Mark.RESOLVED_IN_IDENTITY] = Field(default_factory=list)
    """Python files that register [schemes](schemes.md), [sublayers or optimizers](../guides/backbones.md)."""

    residual: Annotated[dict[str, Any], Mark.RESOLVED_IN_IDENTITY] = Field(default_factory=dict)
    """`scheme`, and that [scheme's settings](schemes.md)."""

    model: ModelConfig
    """The backbone."""

    data: DataConfig = DataConfig()
    """The corpus."""

    train: TrainConfig
    """The batch and the length."""

    optimizer: OptimizerConfig = OptimizerConfig()
    """The optimizer and its schedule."""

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
        return f"{self.size_name} {self.variant} seed {self.seed}"

    @property
    def microbatches(self) -> int:
        """`pipeline.microbatches`, with its default resolved."""
        return self.pipeline.microbatches or self.mesh.stage

    @property
    def scheme(self) -> str:
        return self.residual.get("scheme", self.variant)

    @property
    def scheme_class(self) -> type[Scheme]:
        return registry.find(self.scheme, self.plugins)

    def own_sublayer(self, kind: str) -> tuple[Any, Settings]:
        """Returns the class of one of `model.own_kinds`, and its settings."""
        sublayer = registry.look_up("sublayer", kind, self.plugins, dict.fromkeys(MIXERS + FEED_FORWARDS))
        values = self.model.settings.get(kind, {})
        return sublayer, validate(sublayer.settings_class, values, prefix=("model", "settings", kind))

    @property
    def own_optimizer(self) -> tuple[Any, Settings] | None:
        """What `register_optimizer` was given and its settings, or None for a built-in optimizer."""
        recipe = registry.look_up("optimizer", self.optimizer.name, self.plugins, dict.fromkeys(OPTIMIZERS))
        if recipe is None:
            return None
        return recipe, validate(recipe.settings_class, self.optimizer.settings, prefix=("optimizer", "settings"))

    @property
    def own_settings(self) -> dict[str, Settings]:
        """The settings of the scheme, and of the sublayers and the optimizer that are not built in, by dotted key."""
        found = {"residual": self.scheme_settings}
        found |= {f"model.settings.{kind}": self.own_sublayer(kind)[1] for kind in self.model.own_kinds}
        if self.own_optimizer is not None:
            found["optimizer.settings"] = self.own_optimizer[1]
        return found

    @property
    def own_parts(self) -> list[tuple[registry.Kind, str]]:
        """The kind and the name of all that the run uses and that is not built in."""
        parts: list[tuple[registry.Kind, str]] = []
        if self.scheme_class is not registry.BUILT_IN.get(self.scheme):
            parts.append(("scheme", self.scheme))
        parts += [("sublayer", kind) for kind in self.model.own_kinds]
        if self.optimizer.name not in OPTIMIZERS:
            parts.append(("optimizer", self.optimizer.name))
        return parts

    @property
    def active_plugins(self) -> list[str]:
        """The plugins that the run computes with. A run of built-in parts has none, whatever its study lists."""
        return self.plugins if self.own_parts else []

    @property
    def has_patches(self) -> bool:
        """Whether one of those plugins changes the library's own code."""
        return any(registry.loaded(plugin).patches for plugin in self.active_plugins)

    @property
    def embedding_factor(self) -> float:
        """What the rows of the embedding are multiplied by. A tied table starts as small as a head does."""
        model = self.model
        if not model.tie_embeddings:
            return 1.0
        return model.embedding_scale * model.width / math.sqrt(self.optimizer.base_width or model.width)

    @property
    def scheme_settings(self) -> Settings:
        """`residual`, as an instance of the scheme's own settings class."""
        values = {key: value for key, value in self.residual.items() if key != "scheme"}
        return validate(self.scheme_class.settings_class, values, prefix=("residual",))

    def to_record(self) -> dict[str, Any]:
        """Returns the settings as a run's records hold them, which state every setting that has a `FormerDefault`."""
        settings = self.scheme_settings
        changed = set(with_former_defaults(type(settings), {}))
        residual = self.residual | settings.model_dump(mode="json", include=changed)
        return self.model_dump(mode="json") | {"residual": residual}

    @classmethod
    def from_record(cls, stored: Mapping[str, Any]) -> Self:
        """Returns the settings that a stored run had, whatever the defaults are now. It runs the run's plugins."""
        config = validate(cls, with_former_defaults(cls, stored))
        residual = with_former_defaults(config.scheme_class.settings_class, config.residual)
        return config.model_copy(update={"residual": residual})

    def padded_batch(self, data_axis: int) -> int:
        """Returns the rows of a step, once masked ones have been added so that the batch splits evenly."""
        splits = [data_axis, self.mesh.fsdp, self.mesh.expert, self.microbatches, self.train.accumulate]
        return round_up(self.train.batch, math.prod(splits))

    @pydantic.model_validator(mode="after")
    def _check_scheme(self) -> Self:
        for plugin in self.plugins:
            registry.load_plugin(Path(plugin))
        _ = self.own_settings  # Building them checks them.
        return self

    @pydantic.model_validator(mode="after")
    def _check_qk_clip(self) -> Self:
        if self.optimizer.qk_clip is not None and self.model.qk_norm:
            raise ValueError("optimizer.qk_clip would do nothing under model.qk_norm, which undoes any rescaling.")
        if self.optimizer.qk_clip is not None and not (self.model.has(*SOFTMAX) or self.model.own_kinds):
            raise ValueError("optimizer.qk_clip needs softmax attention among model.mixers.")
        return self

    @pydantic.model_validator(mode="after")
    def _check_trunk(self) -> Self:
        optimizer = self.optimizer
        if self.checkpoint.share_trunk and (optimizer.schedule != "wsd" or optimizer.warmup_steps is None):
            raise ValueError("checkpoint.share_trunk needs `optimizer.schedule: wsd` and optimizer.warmup_steps.")
        return self

    @pydantic.model_validator(mode="after")
    def _check_parallelism(self) -> Self:
        self._check_mesh()
        self._check_pipeline()
        return self

    def _check_mesh(self) -> None:
        model = self.model
        if self.mesh.expert > 1 and "moe" not in model.kinds:
            raise ValueError("mesh.expert needs a model with experts, such as kimi_linear with 2 blocks or more.")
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
