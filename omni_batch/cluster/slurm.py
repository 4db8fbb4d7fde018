"""A job as a Slurm array, through submitit. Each task is one shard, run as the command itself would."""

import base64
import os
import pickle
import signal
import subprocess
import sys
import time
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, UncompletedJobError

from omni_batch.cluster.devices import gpus_per_replica
from omni_batch.config import Job
from omni_batch.config.function import pickled_with_functions
from omni_batch.errors import JobError, RunError, Stopped
from omni_batch.functions import pinned
from omni_batch.hardware import granted_cores
from omni_batch.plan import Plan
from omni_batch.runner.log import LOGS
from omni_batch.runner.shared_meter import SharedMeter
from omni_batch.signals import Interrupt

# A job may hold credentials, and so may its shell commands. Both travel in the environment, and stay
# out of submitit's files.
JOB_VARIABLE = "OMNI_BATCH_JOB_SECRET"
SETUP_VARIABLE = "OMNI_BATCH_SETUP"
MAX_VARIABLE_BYTES = 127 << 10  # Linux starts no program with a variable of 128 KiB
CORES_PER_GPU = 8
WARNING_S = 60  # before the time limit; Slurm may send it up to a minute earlier
POLL_S = {"slurm": 10.0, "local": 1.0}

Outcome = tuple[dict[str, float], Exception | None]
RunJob = Callable[[Job, SharedMeter], object]


class ArrayTask:
    def __init__(self, index: int, run_job: RunJob) -> None:
        self.index, self._run_job = index, run_job
        self.counts: Counter[str] = Counter()  # over all its requeues

    def __call__(self) -> Outcome:
        job, meter, warned = self._job(), SharedMeter(), []
        # Not every Slurm confines a task to its cores, and the local launcher never does.
        share = str(max(granted_cores() // job.cluster.tasks, 1))
        os.environ["OMNI_BATCH_CORES"] = os.environ.get("SLURM_CPUS_ON_NODE", share)

        def stop(number: int, _: object) -> None:
            warned.append(number)
            signal.raise_signal(signal.SIGUSR1)

        # submitit's handler would requeue first, and Slurm then ends the task in the middle of its commit.
        requeue: Any = signal.signal(signal.SIGUSR2, stop)
        signal.signal(signal.SIGUSR1, lambda *_: None)
        error: Exception | None = None
        try:
            self._run_job(job, meter)
        except (JobError, RunError, Stopped) as caught:
            print(f"omni_batch: {caught}", file=sys.stderr)
            error = caught
        self.counts.update(meter.take())
        if isinstance(error, Stopped):
            time.sleep(0 if warned else 2)  # at a preemption, the warning may follow SIGTERM
            if warned:
                requeue(warned[0], None)
            sys.exit(75)  # with no result, for Slurm itself may requeue this task
        return dict(self.counts), error

    def checkpoint(self) -> Any:
        return submitit.helpers.DelayedSubmission(self)

    def _job(self) -> Job:
        job = unpacked(os.environ.pop(JOB_VARIABLE))
        index, count = map(int, job.run.shard.split("/"))
        shard = f"{index * job.cluster.tasks + self.index}/{count * job.cluster.tasks}"
        # The folder was cleared, if at all, before the array was submitted.
        run = job.run.model_copy(update={"shard": shard, "overwrite": False})
        cluster = job.cluster.model_copy(update={"kind": "local"})
        return job.model_copy(update={"run": run, "cluster": cluster})


def packed(job: Job) -> str:
    """The job with its functions, and the path that finds the modules which they use."""
    pickled = pickled_with_functions(job, pinned)
    text = base64.b64encode(zlib.compress(pickle.dumps((sys.path, pickled)))).decode()
    if len(text) > MAX_VARIABLE_BYTES:
        raise JobError(
            f"cluster: the job takes {len(text) >> 10:,} KiB with the values that its functions use, and "
            f"Slurm can carry {MAX_VARIABLE_BYTES >> 10}. Move those functions and their data to a module."
        )
    return text


def unpacked(text: str) -> Job:
    path, pickled = pickle.loads(zlib.decompress(base64.b64decode(text)))
    sys.path[:] = dict.fromkeys([*path, *sys.path])
    job: Job = pickle.loads(pickled)
    return job


def run_array(plan: Plan, rows: range, meter: SharedMeter, run_job: RunJob) -> None:
    tasks = _submit(plan, run_job)
    print(f"submitted {tasks[0].job_id.partition('_')[0]}; logs: {tasks[0].paths.folder}", file=sys.stderr)
    if not plan.job.cluster.wait:
        return
    try:
        _follow(plan, rows, tasks, meter)
    except Interrupt:
        for task in tasks[:1] if plan.job.cluster.launcher == "slurm" else tasks:
            _cancel(task)
        raise
    failures = [failure for task in tasks if (failure := _collect(task, meter, len(tasks)))]
    if failures:
        raise min(failures, key=lambda failure: isinstance(failure, Stopped))


def resources(job: Job) -> dict[str, Any]:
    """submitit's parameters for one task."""
    cluster, gpus = job.cluster, gpus_per_replica(job)
    replicas = cluster.replicas or 1
    options = {key.replace("-", "_"): value for key, value in cluster.sbatch.items()}
    names_gpus = any(key.startswith(("gpus", "gres")) for key in options)
    parameters = {
        "name": "omni_batch",
        "timeout_min": cluster.time_min,
        "mem_gb": cluster.mem_gb,
        "tasks_per_node": 1,
        "gpus_per_node": replicas * gpus if gpus and not names_gpus else None,
        "cpus_per_task": replicas * (cluster.cpus_per_replica or CORES_PER_GPU * max(gpus, 1)),
        "stderr_to_stdout": True,
        "slurm_partition": cluster.partition,
        "slurm_array_parallelism": cluster.tasks,
        "slurm_signal_delay_s": WARNING_S,
        # Slurm 22.05's srun does not inherit the cores that sbatch was asked for.
        "slurm_setup": ['export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"', f'eval "${SETUP_VARIABLE}"'],
        "slurm_additional_parameters": {"requeue": True, "export": "ALL", **options},
    }
    return {key: value for key, value in parameters.items() if value is not None}


def _submit(plan: Plan, run_job: RunJob) -> list[Any]:
    job, cluster = plan.job, plan.job.cluster
    beside = Path(plan.output.local_path, LOGS, "slurm") if plan.output.local_path else "omni_batch-slurm"
    os.environ[JOB_VARIABLE] = packed(plan.given_job)
    os.environ[SETUP_VARIABLE] = "\n".join(cluster.setup)
    try:
        executor = submitit.AutoExecutor(
            cluster.folder or beside,
            cluster.launcher,
            **{f"{cluster.launcher}_max_num_timeout": cluster.max_requeues},
        )
        executor.update_parameters(**resources(job))
        return list(executor.submit_array([ArrayTask(index, run_job) for index in range(cluster.tasks)]))
    except (RuntimeError, OSError) as error:
        raise RunError(f"cluster: cannot submit to Slurm: {error}") from None
    finally:
        del os.environ[JOB_VARIABLE], os.environ[SETUP_VARIABLE]


def _follow(plan: Plan, rows: range, tasks: Sequence[Any], meter: SharedMeter) -> None:
    """Show the last stage's progress, read from the output folder, until all tasks have ended."""
    ledger = plan.ledger(len(plan.job.stages) - 1)
    first = before = ledger.progress(rows)
    meter.begin(plan.job.stages[-1].name, len(rows), first, retrying=False)
    is_active = True
    while is_active:
        time.sleep(POLL_S[plan.job.cluster.launcher])
        is_active, now = _any_active(tasks), ledger.progress(rows)
        if now.rows < before.rows:  # the last task is moving an update into place
            continue
        tokens = now.prompt_tokens + now.output_tokens - before.prompt_tokens - before.output_tokens
        done = now.rows - before.rows
        meter.add({"done": done, "rows": done, "errors": now.errors - before.errors, "tokens": tokens})
        meter.show(loaded=now != first)
        before = now


def _any_active(tasks: Sequence[Any]) -> bool:
    if not isinstance(tasks[0], submitit.SlurmJob):
        return not all(task.done() for task in tasks)
    # submitit would ask sacct, which knows nothing on a cluster without accounting.
    query = ["squeue", "--noheader", "--format=%i", f"--jobs={tasks[0].job_id.partition('_')[0]}"]
    answer = subprocess.run(query, capture_output=True, text=True)
    return "Invalid job id" not in answer.stderr if answer.returncode else bool(answer.stdout.strip())


def _cancel(task: Any) -> None:
    if isinstance(task, submitit.SlurmJob):
        subprocess.run(["scancel", task.job_id.partition("_")[0]])  # the whole array at once
    else:
        task.cancel()


def _collect(task: Any, meter: SharedMeter, tasks: int) -> Exception | None:
    """Add an ended task's counts to the meter, and return what went wrong with it."""
    where = f"task {task.job_id}, whose log is {task.paths.stdout}"
    if not task.paths.result_pickle.exists():
        return Stopped(f"{where}, was cancelled or killed; the same command resumes the job")
    try:
        counts, error = task.result()
    except FailedJobError, UncompletedJobError:
        return RunError(f"{where}, crashed or ran out of cluster.max_requeues.")
    followed = ("done", "rows", "errors", "tokens")
    meter.add({key: count for key, count in counts.items() if key not in followed}, tasks)
    return type(error)(f"{error}\nThat was {where}") if error else None
