"""Where a job's workers run."""

import os
from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from omni_batch.config.section import Names, Section
from omni_batch.errors import JobError


class ClusterConfig(Section):
    """Keys for another kind of cluster are ignored, so that one job file can hold them all."""

    kind: Literal["local", "ray", "slurm"] = "local"
    """Set by choosing `cluster=local`, `cluster=ray` or `cluster=slurm`."""
    replicas: PositiveInt | None = None
    """Engines to run side by side; by default one a GPU, and on Slurm one a task. More share the GPUs."""
    unit_rows: PositiveInt | None = None
    """Rows that a replica takes at a time; by default about ten minutes' worth, and fewer near the end."""
    silence_timeout_s: PositiveFloat = 60
    """Time without a word from a replica after which it is replaced."""
    cpus_per_replica: PositiveInt | None = None
    """Cores to ask for. By default, on Ray a node's share; on Slurm 8 for each GPU."""
    address: str | None = None
    """Ray: the cluster. By default `RAY_ADDRESS`, or the one this machine is in, or a new local one."""
    tasks: PositiveInt = 1
    """Slurm: tasks in the array, each with a shard of its own."""
    time_min: PositiveInt = 240
    """Slurm: a task's time limit, at which it is requeued."""
    mem_gb: PositiveFloat | None = None
    """Slurm: a task's memory; by default the partition's."""
    partition: str | None = None
    """Slurm: the partition."""
    sbatch: dict[str, str | Literal[True]] = {}
    """Slurm: any other option of sbatch, such as `{account: lab, constraint: h100}`."""
    setup: Names = []
    """Slurm: shell commands to run before a task, such as `module load cuda`."""
    max_requeues: NonNegativeInt = 100
    """Slurm: how often a task may reach its time limit."""
    wait: bool = True
    """Slurm: follow the tasks to their end. Otherwise return once they are submitted."""
    folder: str | None = None
    """Slurm: a shared folder for scripts and task logs; by default within a local output folder."""
    launcher: Literal["slurm", "local"] = "slurm"
    """Slurm: `local` tries the tasks out on this machine."""


def scheduled_shard(shard: str) -> str:
    """`auto` or `auto/n` as `i/n`, from the variables of a Slurm array or a Kubernetes indexed job."""
    _, _, count = shard.partition("/")
    index = os.environ.get("SLURM_ARRAY_TASK_ID") or os.environ.get("JOB_COMPLETION_INDEX")
    if index is None:
        raise JobError(
            f"run.shard: {shard} needs SLURM_ARRAY_TASK_ID or JOB_COMPLETION_INDEX, and neither is set. "
            "Use sbatch --array or `completionMode: Indexed`, or write i/n."
        )
    if count:
        return f"{index}/{count}"
    first, last, size = (int(os.environ.get(f"SLURM_ARRAY_TASK_{key}", 0)) for key in ("MIN", "MAX", "COUNT"))
    if last - first + 1 != size:
        raise JobError(
            "run.shard: only a Slurm array with no gaps tells how many shards there are. Write auto/n."
        )
    return f"{int(index) - first}/{size}"
