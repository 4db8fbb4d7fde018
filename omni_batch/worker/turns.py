"""Replicas on one node load their engines in turn, where loading at once would waste work or memory."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from blake3 import blake3

# The rest is for each process's CUDA context, which vLLM does not count.
SHARED_GPU_UTILIZATION = 0.9


@contextmanager
def turn_to_load(config: Any) -> Iterator[None]:
    """Around the making of an engine from this `VllmConfig`, which is given its share of the GPU's memory."""
    with ExitStack() as held:
        compiled = None
        if per_gpu := int(os.environ.get("OMNI_BATCH_PER_GPU", 0)):  # set for replicas alone
            # Inside vLLM's compile cache, so that whoever deletes that deletes our record of it too.
            folder = Path(os.environ["VLLM_CACHE_ROOT"], "torch_compile_cache", "omni_batch")
            folder.mkdir(parents=True, exist_ok=True)
            if config.compilation_config.mode:
                compiled = folder / f"{_compilation_key(config)}.compiled"
                # The first engine compiles. The others then load from its cache, all at once.
                held.enter_context(_locked(compiled.with_suffix(".lock")))
                if compiled.exists():
                    held.close()
        if per_gpu > 1:
            cache = config.cache_config
            cache.gpu_memory_utilization = (cache.gpu_memory_utilization or SHARED_GPU_UTILIZATION) / per_gpu
            # vLLM takes whatever leaves the GPU's free memory while it loads to be its own.
            gpus = blake3(os.environ["CUDA_VISIBLE_DEVICES"].encode()).hexdigest(8)
            held.enter_context(_locked(folder / f"gpus-{gpus}.lock"))
        yield
        if compiled:
            compiled.touch()


def _compilation_key(config: Any) -> str:
    """From what vLLM keys its own cache by, which leaves out the seed, the device and the memory."""
    from vllm import envs

    own = config.compile_factors() if hasattr(config, "compile_factors") else config.compute_hash()  # 0.32
    return blake3(repr((own, envs.compile_factors())).encode()).hexdigest(8)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The kernel releases it when its process dies."""
    with path.open("a") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX)
        except OSError as error:
            print(f"Cannot lock {path} ({error.strerror}), so this engine does not wait for the others.")
        yield
