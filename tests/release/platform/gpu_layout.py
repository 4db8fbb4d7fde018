"""A vLLM platform that computes on the CPU, in the processes and with the scheduling of a GPU.

vLLM takes it as a plugin wherever this folder is on the path.
"""

import os

import torch
from vllm.platforms.cpu import CpuPlatform

START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"


class GpuLayoutPlatform(CpuPlatform):
    @property
    def supported_dtypes(self):
        """What `dtype: auto` may choose. Triton's interpreter does no arithmetic in 16 bits."""
        return [torch.float32] if os.environ.get("TRITON_INTERPRET") else super().supported_dtypes

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """Undo what the CPU platform forces: a process for a lone rank, synchronous scheduling, and spawn."""
        parallel, scheduler = vllm_config.parallel_config, vllm_config.scheduler_config
        chosen = parallel.distributed_executor_backend, scheduler.async_scheduling
        method = os.environ.get(START_METHOD, "spawn")
        super().check_and_update_config(vllm_config)
        os.environ[START_METHOD] = method
        parallel.distributed_executor_backend, scheduler.async_scheduling = chosen
        # The warm-up tries top-p sampling, whose CPU kernel in vLLM 0.36 is newer than those linked in.
        if os.environ.get("TRITON_INTERPRET"):
            vllm_config.kernel_config.enable_jit_warmup = False


def register():
    return f"{__name__}.GpuLayoutPlatform"
