"""Batch offline inference on vLLM: multimodal datasets in, generations and embeddings out."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from omni_batch.errors import JobError, RunError, Stopped

if TYPE_CHECKING:
    from omni_batch.api import Summary, read, run
    from omni_batch.export.torch_dataset import torch_dataset
    from omni_batch.runner.workers import keep_engine
    from omni_batch.vectors import to_numpy, to_torch

__all__ = [
    "JobError",
    "RunError",
    "Stopped",
    "Summary",
    "keep_engine",
    "read",
    "run",
    "to_numpy",
    "to_torch",
    "torch_dataset",
]

# Imported on first use, because every worker process imports this package too.
_MODULES = {
    "Summary": "api",
    "read": "api",
    "run": "api",
    "keep_engine": "runner.workers",
    "to_numpy": "vectors",
    "to_torch": "vectors",
    "torch_dataset": "export.torch_dataset",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
