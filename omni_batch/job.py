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
from omni_batch.export.files import check_job
from omni_batch.export.publish import publish
from omni_batch.export.refresh import refresh_exports
from omni_batch.export.report import write_report
from omni_batch.export.responses import export_responses
from omni_batch.export.summary import record_run
from omni_batch.plan import Plan, make_plan
from omni_batch.plan.losses import check_rows_were_read
from omni_batch.plan.make import overwrites_alone
from omni_batch.plan.stored import StoredJob
from omni_batch.plan.update import apply_update, is_being_applied
from omni_batch.runner.log import Log
from omni_batch.runner.rows import run_rows
from omni_batch.runner.shared_meter import SharedMeter
from omni_batch.secrets import redacting
from omni_batch.signals import stoppable
from omni_batch.store.layout import EXPORTED, REPORT
from omni_batch.store.ownership import begin_overwriting, end_overwriting
from omni_batch.terminal import best_effort_output


def run_job(job: Job, meter: SharedMeter | None = None, is_planned: bool = False) -> dict[str, Any]:
    """Do this process's shard, and return the summary. Raises JobError, RunError or Stopped.

    With `is_planned`, as for a Slurm task, rows that the source has gained since are left for the next run.
    """
    with redacting(job):
        if job.run.dry_run:
            with stoppable():
                return dry_run(job)
        with best_effort_output():
            return _run(_overwriting_once(job), meter or SharedMeter(), is_planned)


def _run(job: Job, meter: SharedMeter, is_planned: bool) -> dict[str, Any]:
    check_cluster(job)
    with stoppable():
        plan = make_plan(job, partial(check_job, job), is_planned)
        if overwrites_alone(job):
            begin_overwriting(plan.folder)
    if plan.job.run.retry_errors:  # so that a run killed just before `_conclude` leaves no stale exports
        plan.folder.delete([REPORT])
    shares = plan.shares()
    _run_shard(plan, shares, meter)
    with stoppable():
        record = partial(record_run, rows=shares[-1], run={"status": "complete", **meter.figures()})
        if plan.is_update:
            if not is_being_applied(plan.output, plan.edition):
                if (summary := record(plan))["status"] == "failed":
                    raise _too_many_errors(plan, summary)
                if summary["status"] != "complete":
                    return summary
                check_rows_were_read(plan)
            if not apply_update(plan.output, plan.edition, plan.source.num_rows):
                return record(plan) | {"status": "incomplete"}  # the shard that is in the way will apply it
            plan = plan.applied()
        if (summary := record(plan))["status"] in ("complete", "failed"):
            _conclude(plan, summary)
    return summary


def _run_shard(plan: Plan, shares: list[range], meter: SharedMeter) -> None:
    try:
        with stoppable(), closing(meter):
            here = []
            for rows in shares:
                if not spread(plan, rows, meter, partial(run_job, is_planned=True)):
                    here.append(rows)
                elif plan.job.cluster.kind == "slurm":  # one array does all the shares
                    return
            if here:
                with closing(Log(plan)) as log:
                    run_rows(plan, here, meter, log)
    except JobError:
        raise
    except Exception as error:
        status = "stopped" if isinstance(error, Stopped) else "failed"
        with suppress(RunError):  # the storage may be what failed
            record_run(plan, shares[-1], {"status": status, "message": str(error), **meter.figures()})
        raise


def _conclude(plan: Plan, summary: dict[str, Any]) -> None:
    """Every row of the job is in a part. Of several shards, the last to finish gets here."""
    is_new = bool(
        summary["timings"].get("rows_per_s") or summary["rows_reused"] or REPORT not in plan.folder.entries()
    )
    if plan.job.export or (is_new and plan.folder.sizes(EXPORTED)):
        stored = StoredJob.open("export", plan.job.output.path, plan.job.output.storage_options)
        summary["exports"] = refresh_exports(stored, plan.job, is_new)
    if is_new:
        export_responses(plan)
        write_report(plan, summary)
    if summary["status"] == "failed":
        end_overwriting(plan.folder)
        raise _too_many_errors(plan, summary)
    publish(plan)
    end_overwriting(plan.folder)


def _too_many_errors(plan: Plan, summary: dict[str, Any]) -> RunError:
    cause = summary["error_causes"][0]
    kept = f" It has not replaced the answers in {plan.output}." if plan.is_update else ""
    return RunError(
        f"{summary['errors']:,} of {summary['rows']:,} rows failed, more than run.max_error_rate="
        f"{plan.job.run.max_error_rate:g} allows. The commonest cause: {cause['stage']}: "
        f"{cause['message']}\nThe output, error rows included, is in {plan.folder}.{kept}"
    )


def _overwriting_once(job: Job) -> Job:
    """A requeue repeats the command, and must not delete what its first attempt computed."""
    if not job.run.overwrite or os.environ.get("SLURM_RESTART_COUNT", "0") == "0":
        return job
    logging.getLogger(__name__).warning("run.overwrite: ignored, since Slurm has requeued this job.")
    return job.model_copy(update={"run": job.run.model_copy(update={"overwrite": False})})
