"""What must be settled before the worker's interpreter starts."""

import getpass
import os
import tempfile

from omni_batch.hardware import engine_runs_on_cpu, granted_cores
from omni_batch.media.allowance import Allowance

# glibc gives each large block back to the kernel when it is freed, so every image and every activation
# pays for its page faults again. Keep the blocks, on huge pages.
ALLOCATOR = "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=1073741824"

RENDER_SHARE_OF_MEMORY = 1 / 3
RENDER_PROCESS_BYTES = 1 << 30  # half its own pages, half its cache of processed media
DECODED_BYTES = 1 << 29  # the least that each gets for decoded media


def render_processes(memory_bytes: int) -> int:
    cores = granted_cores()
    # On a GPU, the runner, the worker and vLLM's engine core each keep about one core busy.
    by_cores = min(cores, 4) if engine_runs_on_cpu() else min(max(cores - 3, 2), 32)
    by_memory = int(memory_bytes * RENDER_SHARE_OF_MEMORY) // (RENDER_PROCESS_BYTES + DECODED_BYTES)
    return max(min(by_cores, by_memory), 1)


def decoding_allowance(memory_bytes: int, processes: int) -> Allowance:
    """What the render processes do not need themselves. One row that runs alone may take more."""
    share = int(memory_bytes * RENDER_SHARE_OF_MEMORY) // processes - RENDER_PROCESS_BYTES
    return Allowance(processes, max(share, DECODED_BYTES), memory_bytes // 2)


def gathering_s() -> float:
    """How long an idle engine lets requests gather.

    A step costs a CPU nearly as much for one row as for ten, and rendering could use those cycles.
    """
    return 1.0 if engine_runs_on_cpu() else 0.0


def worker_environment(scratch: str, has_media: bool = False) -> dict[str, str]:
    defaults = {
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "VLLM_MAX_STOP_STRINGS": "1024",  # its default, 4, guards a server against strangers
        # A forked engine would inherit locks and OpenMP's pool without their threads, and could hang.
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "GLIBC_TUNABLES": ALLOCATOR,
        # Where torch keeps compiled kernels between runs, were TMPDIR not changed below.
        "TORCHINDUCTOR_CACHE_DIR": f"{tempfile.gettempdir()}/torchinductor_{getpass.getuser()}",
    }
    if engine_runs_on_cpu():
        # In a process of its own, vLLM's CPU engine leaves a core idle and starts a minute later.
        defaults |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": str(granted_cores())}
        # OpenMP's threads spin for milliseconds between operations, on cores that rendering could use.
        defaults["GOMP_SPINCOUNT"] = "1000" if has_media else "10000"
    return defaults | dict(os.environ) | {"TMPDIR": scratch}
