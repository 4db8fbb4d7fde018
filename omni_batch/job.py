"""One invocation: plan the job, have its rows computed here or by a cluster, record the outcome."""

import logging
import os
from contextlib import closing, suppress
from functools import partial
from typing import Any

from omni_batch.cluster.spread import check_cluster, spread
from omni_batch.config import Job
from omni_batch.dry_run import dry_run
from omni_batch.errors import JobError, RunError, Stopped
from omni_batch.export.files import check_job, write_exports
from omni_batch.export.publish import publish
from omni_batch.export.report import write_report
from omni_batch.export.responses import export_responses
from omni_batch.export.summary import record_run
from omni_batch.plan import Plan, make_plan
from omni_batch.plan.make import overwrites_alone
from omni_batch.plan.stored import StoredJob
from omni_batch.runner.log import Log
from omni_batch.runner.rows import run_rows
from omni_batch.runner.shared_meter import SharedMeter
from omni_batch.secrets import redacting
from omni_batch.signals import stoppable
from omni_batch.store.layout import REPORT
from omni_batch.store.ownership import begin_overwriting, end_overwriting
from omni_batch.terminal import best_effort_output


def run_job(job: Job, meter: SharedMeter | None = None) -> dict[str, Any]:
    """Do this process's shard, and return the summary. Raises JobError, RunError or Stopped."""
    with redacting(job):
        if job.run.dry_run:
            with stoppable():
                return dry_run(job)
        with best_effort_output():
            return _run(_overwriting_once(job), meter or SharedMeter())


def _run(job: Job, meter: SharedMeter) -> dict[str, Any]:
    check_cluster(job)
    with stoppable():
        plan = make_plan(job, partial(check_job, job))
        if overwrites_alone(job):
            begin_overwriting(plan.folder)
    if plan.job.run.retry_errors:  # so that a run killed just before `_conclude` leaves no stale exports
        plan.folder.delete([REPORT])
    summary = _run_shard(plan, meter)
    if summary["status"] in ("complete", "failed"):
        with stoppable():
            _conclude(plan, summary)
    return summary


def _run_shard(plan: Plan, meter: SharedMeter) -> dict[str, Any]:
    rows = plan.job.run.rows_of(plan.source.num_rows)
    try:
        with stoppable(), closing(meter):
            if not spread(plan, rows, meter, run_job):
                with closing(Log(plan)) as log:
                    run_rows(plan, rows, meter, log)
    except JobError:
        raise
    except Exception as error:
        status = "stopped" if isinstance(error, Stopped) else "failed"
        with suppress(RunError):  # the storage may be what failed
            record_run(plan, rows, {"status": status, "message": str(error), **meter.figures()})
        raise
    with stoppable():
        return record_run(plan, rows, {"status": "complete", **meter.figures()})


def _conclude(plan: Plan, summary: dict[str, Any]) -> None:
    """Every row of the job is in a part. Of several shards, the last to finish gets here."""
    is_new = (
        summary["timings"].get("rows_per_s") or summary["rows_reused"] or REPORT not in plan.folder.entries()
    )
    if plan.job.export:
        stored = StoredJob.open("export", plan.job.output.path, plan.job.output.storage_options)
        summary["exports"] = write_exports(stored, plan.job, only_missing=not is_new)
    if is_new:
        export_responses(plan)
        write_report(plan, summary)
    if summary["status"] == "failed":
        end_overwriting(plan.folder)
        cause = summary["error_causes"][0]
        raise RunError(
            f"{summary['errors']:,} of {summary['rows']:,} rows failed, more than run.max_error_rate="
            f"{plan.job.run.max_error_rate:g} allows. The commonest cause: {cause['stage']}: "
            f"{cause['message']}\nThe output, error rows included, is in {plan.folder}."
        )
    publish(plan)
    end_overwriting(plan.folder)


def _overwriting_once(job: Job) -> Job:
    """A requeue repeats the command, and must not delete what its first attempt computed."""
    if not job.run.overwrite or os.environ.get("SLURM_RESTART_COUNT", "0") == "0":
        return job
    logging.getLogger(__name__).warning("run.overwrite: ignored, since Slurm has requeued this job.")
    return job.model_copy(update={"run": job.run.model_copy(update={"overwrite": False})})
