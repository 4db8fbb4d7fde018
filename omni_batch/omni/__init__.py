"""Thin layers over vLLM's renderer and input processor that carry omni payloads to the engine."""

from omni_batch.omni.payload import additional_information
from omni_batch.omni.processor import OmniProcessor
from omni_batch.omni.renderer import OmniRenderer, omni_renderer

__all__ = ["OmniProcessor", "OmniRenderer", "additional_information", "omni_renderer"]
