"""Hand a shard to the kind of cluster that its job names."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

from omni_batch.cluster.devices import local_shares
from omni_batch.cluster.fleet import Fleet, Launcher
from omni_batch.cluster.replica import ReplicaProcess
from omni_batch.cluster.units import rows_to_compute
from omni_batch.config import Job
from omni_batch.config.function import FunctionConfig, pickled_with_functions
from omni_batch.errors import JobError
from omni_batch.plan import Plan
from omni_batch.remote.checks import check_endpoints
from omni_batch.runner.shared_meter import SharedMeter
from omni_batch.runner.workers import workers

_PACKAGES = {"ray": "ray", "slurm": "submitit"}


def check_cluster(job: Job) -> None:
    """Refuse what cannot run, before the output folder is touched."""
    check_endpoints(job)
    kind = job.cluster.kind
    if kind in _PACKAGES and find_spec(_PACKAGES[kind]) is None:
        raise JobError(f'cluster: {kind} needs an extra. In the checkout, run: pip install ".[{kind}]"')
    if kind == "slurm" and job.source.data is not None:
        raise JobError("source.data: Slurm tasks cannot see it. Save it to files, and give source.path.")
    if kind == "local" and job.cluster.replicas:
        local_shares(job, job.cluster.replicas)
    for function in job.functions:
        if not isinstance(function.call, str) and (kind != "local" or local_shares(job, 2)):
            _check_can_travel(function)
    if kind == "slurm":
        from omni_batch.cluster.slurm import packed

        packed(job)


def spread(
    plan: Plan, rows: range, meter: SharedMeter, run_job: Callable[[Job, SharedMeter], object]
) -> bool:
    """Have other processes compute the rows. False if this one is enough, as it is for a finished job.

    Each Slurm task calls `run_job` on its shard.
    """
    job = plan.job
    left = max(rows_to_compute(plan, stage, rows) for stage in range(len(job.stages)))
    shares = local_shares(job, left) if left and job.cluster.kind == "local" else []
    if not left or (job.cluster.kind == "local" and not shares):
        return False
    with plan.lease(rows):  # refuses a second runner; the rows are then held by those who compute them
        pass
    with workers() as kept:
        kept.close()  # its device is needed
    if job.cluster.kind == "slurm":
        from omni_batch.cluster.slurm import run_array

        run_array(plan, rows, meter, run_job)
    elif job.cluster.kind == "ray":
        from omni_batch.cluster.ray import ray_launchers

        with ray_launchers(job, left) as remote:
            Fleet(plan, remote, left, meter).run(rows)
    else:
        local: list[Launcher] = [partial(ReplicaProcess, share=share) for share in shares]
        Fleet(plan, local, left, meter).run(rows)
    return True


def _check_can_travel(function: FunctionConfig) -> None:
    try:
        pickled_with_functions(function)
    except Exception as error:  # whatever it refers to may refuse
        raise JobError(
            f"function: {function.name} cannot be sent to other processes ({error}). Make it a top-level "
            "function of a module, or run with cluster=local and cluster.replicas=1."
        ) from None
