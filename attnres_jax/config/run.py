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
from attnres_jax.config.model import ModelConfig
from attnres_jax.config.optimizer import OptimizerConfig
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
    """Python files that [register schemes](schemes.md)."""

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

    @property
    def uses_plugin_scheme(self) -> bool:
        """Whether the scheme comes from one of `plugins`."""
        return self.scheme_class is not registry.BUILT_IN.get(self.scheme)

    @property
    def active_plugins(self) -> list[str]:
        """The plugins that the run computes with. A built-in scheme has none, whatever its study lists."""
        return self.plugins if self.uses_plugin_scheme else []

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
        _ = self.scheme_settings  # Building them checks them.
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
