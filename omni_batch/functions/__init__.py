"""The user's own functions, which filter or reshape rows before the prompt and after the answer."""

from omni_batch.functions.apply import RowFunction
from omni_batch.functions.digest import describe, pinned

__all__ = ["RowFunction", "describe", "pinned"]
