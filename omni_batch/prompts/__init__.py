"""A row to a `Prompt`. Nothing here needs a model, torch or the network."""

from omni_batch.prompts.builder import PromptBuilder, shaped_schema
from omni_batch.prompts.heavy_columns import heavy_columns

__all__ = ["PromptBuilder", "heavy_columns", "shaped_schema"]
