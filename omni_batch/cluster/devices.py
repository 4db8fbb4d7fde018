"""What an engine needs, and how a machine is divided between several. Nothing here imports torch."""

import os
import socket
import subprocess
from dataclasses import dataclass
from itertools import takewhile

from omni_batch.config import Job
from omni_batch.config.engine import names_devices, num_ranks
from omni_batch.errors import JobError
from omni_batch.hardware import engine_runs_on_cpu, granted_cores


@dataclass(frozen=True)
class Share:
    """One replica's part of a machine."""

    index: int
    cores: int
    sharers: int  # replicas that the machine's memory is divided between
    pinned: tuple[int, ...] = ()
    gpus: tuple[str, ...] = ()  # none where the environment says it already
    per_gpu: int = 1  # replicas that a GPU's memory is divided between


def gpus_per_replica(job: Job) -> int:
    """What the widest stage needs."""
    ranks = (num_ranks(stage.engine) for stage in job.stages if not stage.model.endpoint)
    return 0 if engine_runs_on_cpu() else max(ranks, default=0)


def visible_gpus() -> list[str]:
    """As they are written in CUDA_VISIBLE_DEVICES."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        # CUDA ignores all from the first invalid entry on, which is how -1 hides every GPU.
        names = (name.strip() for name in listed.split(","))
        return list(takewhile(lambda name: name and not name.startswith("-"), names))
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout.split()
    except OSError, subprocess.SubprocessError:
        return []


def local_shares(job: Job, most: int) -> list[Share]:
    """This machine divided between at most that many replicas; none if one engine is to have it all."""
    asked = job.cluster.replicas
    if asked == 1:
        return []
    width = gpus_per_replica(job)
    gpus = visible_gpus() if width else []
    if asked and width > len(gpus):
        raise JobError(f"cluster.replicas: each replica needs {width} GPUs, and {len(gpus)} are visible.")
    groups = len(gpus) // width if width else 0
    placed_by_hand = any(names_devices(stage.engine) for stage in job.stages)
    if asked and placed_by_hand:
        raise JobError("engine.device_ids: replicas choose their own. Set CUDA_VISIBLE_DEVICES instead.")
    count = min(asked or (1 if placed_by_hand else groups), most)
    if count < 2:
        return []
    # GPU replicas stay unpinned, since the cores that are near a GPU are not known here.
    cores = [] if width else sorted(os.sched_getaffinity(0))
    return [
        Share(
            index,
            cores=max(granted_cores() // count, 1),
            sharers=count,
            pinned=tuple(cores[index * len(cores) // count : (index + 1) * len(cores) // count]),
            gpus=tuple(gpus[index % groups * width :][:width]) if groups else (),
            # The same on every GPU, or engines would fit different context lengths.
            per_gpu=-(-count // groups) if groups else 1,
        )
        for index in range(count)
    ]


def replica_environment(share: Share) -> dict[str, str]:
    environment = dict(os.environ, OMNI_BATCH_CORES=str(share.cores), OMNI_BATCH_PER_GPU=str(share.per_gpu))
    if share.gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(share.gpus)
    # vLLM meets its own processes through files and free ports, unless it is told where to start looking.
    environment.pop("VLLM_PORT", None)
    if share.pinned:  # these were meant for the whole machine
        environment.pop("OMP_NUM_THREADS", None)
        environment.pop("VLLM_CPU_OMP_THREADS_BIND", None)
    # Home folders are shared between nodes, and a lock on the compile cache may hold on one node only.
    own = f"node-{socket.gethostname()}"
    default = os.path.join(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "vllm")
    root = os.path.join(os.path.expanduser(os.environ.get("VLLM_CACHE_ROOT", default)), own)
    environment["VLLM_CACHE_ROOT"] = root
    for name, folder in (("TORCHINDUCTOR_CACHE_DIR", "inductor"), ("TRITON_CACHE_DIR", "triton")):
        environment[name] = os.path.join(*([os.environ[name], own] if name in os.environ else [root, folder]))
    return environment
