"""A row to a `Prompt`. Nothing here needs a model, torch or the network."""

from omni_batch.prompts.builder import PromptBuilder, shaped_schema
from omni_batch.prompts.bulky import bulky_columns

__all__ = ["PromptBuilder", "bulky_columns", "shaped_schema"]
