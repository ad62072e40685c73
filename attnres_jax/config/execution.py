"""The sections that say how a run is laid out, saved and watched. None of them changes its result."""

from typing import Annotated

from pydantic import Field

from attnres_jax.base.settings import Count, Positive, Settings

Label = Annotated[str, Field(min_length=1, max_length=100, pattern=r"^[^\x00-\x1f]+$")]


class MeshConfig(Settings):
    """How many devices lie along each axis of the mesh."""

    data: Count | None = None
    """Splits the batch. By default it takes the devices that the other axes leave. See
    [sharding](../guides/sharding.md)."""

    fsdp: Count = 1
    """Splits the batch, and also the weights and the optimizer's state. If no axis is set, an accelerator takes as
    many devices for it [as it needs](../guides/sharding.md#the-layout-of-a-run)."""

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

    minutes: Positive | None = 10
    """The most minutes between checkpoints, which is what a kill without notice costs. `null` saves by steps alone."""

    keep: Count = 1
    """How many of the newest checkpoints stay on disk."""

    share_trunk: bool = False
    """Whether the run keeps a [fork](../guides/studies.md#horizons) where its cooldown starts, and may start from
    that of a shorter run. A study's `horizons` sets it."""


class LoggingConfig(Settings):
    """What a run reports while it trains."""

    every: Count = 10
    """Steps between lines of metrics."""

    eval_every: Count | None = None
    """Steps between validation losses. By default there is one, at the end."""

    diagnostics_every: Count | None = 200
    """Steps between [diagnostics](../guides/diagnostics.md). `null` turns them off."""

    tensorboard: bool = False
    """Whether to write the metrics for [TensorBoard](../guides/sharding.md#monitoring) too."""

    wandb_project: Label | None = None
    """A project of Weights & Biases to send the metrics to."""

    profile_step: Count | None = None
    """Traces the steps from this one to the next line of metrics."""

    peak_flops: Positive | None = None
    """The peak FLOP/s of one device, from which utilisation follows. Known chips need none."""
