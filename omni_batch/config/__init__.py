"""Hydra in, one typed and validated job out."""

from omni_batch.config.schema import (
    ClusterConfig,
    Embedding,
    Job,
    Limits,
    ModelConfig,
    OutputConfig,
    PromptConfig,
    RunConfig,
    SourceConfig,
    Stage,
)

__all__ = [
    "ClusterConfig",
    "Embedding",
    "Job",
    "Limits",
    "ModelConfig",
    "OutputConfig",
    "PromptConfig",
    "RunConfig",
    "SourceConfig",
    "Stage",
]
