"""The settings of one run.

The string under each field is its documentation: `make docs` writes docs/reference/settings.md from it. A `Mark`
says how the field bears on the run's identity. A new setting needs a default that keeps today's behaviour.
"""

from attnres_jax.config.data import BUDGET_KEYS, STDLIB, DataConfig, Location, TrainConfig
from attnres_jax.config.execution import CheckpointConfig, Label, LoggingConfig, MeshConfig, PipelineConfig
from attnres_jax.config.model import KimiConfig, ModelConfig
from attnres_jax.config.optimizer import OptimizerConfig, QueryOptimizerConfig
from attnres_jax.config.run import RunConfig

__all__ = [
    "BUDGET_KEYS",
    "STDLIB",
    "CheckpointConfig",
    "DataConfig",
    "KimiConfig",
    "Label",
    "Location",
    "LoggingConfig",
    "MeshConfig",
    "ModelConfig",
    "OptimizerConfig",
    "PipelineConfig",
    "QueryOptimizerConfig",
    "RunConfig",
    "TrainConfig",
]
