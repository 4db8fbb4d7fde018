"""Telling a model that is still being downloaded from an engine that hangs."""

from contextlib import suppress
from pathlib import Path

from omni_batch.backend.messages import EngineSpec


def downloaded_bytes(engine: EngineSpec) -> int:
    """Whichever process or node is downloading, this grows as it goes."""
    from huggingface_hub import constants

    name = "models--" + engine.model.name.replace("/", "--")
    total = 0
    for cache in {constants.HF_HUB_CACHE, engine.arguments.get("download_dir") or constants.HF_HUB_CACHE}:
        with suppress(OSError):  # a file is renamed once it is whole
            # Blocks, since a file may be given its full length first.
            total += sum(512 * file.stat().st_blocks for file in Path(cache, name, "blobs").iterdir())
    return total
