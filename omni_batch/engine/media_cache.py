"""Sending each media item to the engine once, however many rows use it."""

from typing import Any

from vllm import LLMEngine
from vllm.config import VllmConfig
from vllm.multimodal.cache import processor_cache_from_config

GIB = 1 << 30
# vLLM's own default. Rows that share an item arrive close together, so more would only hold stale items.
MAX_CACHE_BYTES = 4 * GIB
SHARE_OF_WINDOW = 1 / 8


def size_media_cache(config: VllmConfig, given: dict[str, Any], window_bytes: int) -> int:
    """Set the size of the engine's cache, and return it. Renderers that exist already keep their own."""
    if not (media := config.model_config.multimodal_config):
        return 0
    media.mm_processor_cache_type = "lru"  # the other kind needs the renderer to be the sender
    if given.get("mm_processor_cache_gb") is None:
        media.mm_processor_cache_gb = min(window_bytes * SHARE_OF_WINDOW, MAX_CACHE_BYTES) / GIB
    return int(media.mm_processor_cache_gb * GIB)


class MediaSender:
    """Mirrors the engine's media cache, and leaves out of a request whatever the engine holds already.

    vLLM updates its own mirror while rendering, which suits one renderer whose every prompt is accepted.
    This one is updated as a request leaves, in the order in which the engine will update its side.
    """

    def __init__(self, engine: LLMEngine) -> None:
        self._engine = engine
        self._mirror = processor_cache_from_config(engine.vllm_config)

    def strip(self, features: list[Any]) -> None:
        if self._mirror is None:
            return
        for feature in features:
            # vLLM 0.36 flags what was rendered past its mirror, and a processor may flag an item itself.
            if hasattr(feature, "skip_mm_cache"):
                feature.skip_mm_cache = any(each.skip_mm_cache for each in feature.data.values())
        cached = [feature for feature in features if not getattr(feature, "skip_mm_cache", False)]
        for feature in cached:
            self._mirror.touch_sender_cache_item(feature.mm_hash)
        for feature in cached:
            feature.data, _ = self._mirror.get_and_update_item((feature.data, ()), feature.mm_hash)

    def reset(self) -> None:
        """Empty both sides, after a request that only one may have seen. Running requests lose nothing."""
        if self._mirror is not None:
            self._mirror.clear_cache()
            self._engine.reset_mm_cache()
