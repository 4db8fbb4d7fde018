"""One invocation: plan the job, hold its rows, run each stage, record the outcome."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any

from omni_batch.config import Job
from omni_batch.errors import JobError, RunError, Stopped
from omni_batch.plan import Plan, make_plan
from omni_batch.runner.inputs import check_columns
from omni_batch.runner.log import Log
from omni_batch.runner.progress import Meter
from omni_batch.runner.stage import run_stage
from omni_batch.runner.workers import Workers, workers
from omni_batch.secrets import redactor
from omni_batch.signals import stoppable
from omni_batch.sinks.columns import output_schema, stage_fields
from omni_batch.sinks.lease import lease
from omni_batch.sinks.ledger import Ledger
from omni_batch.sinks.summary import record_run


def run_job(job: Job) -> dict[str, Any]:
    """Do this process's shard, and return the summary. Raises JobError, RunError or Stopped."""
    with _redacting(job):
        with stoppable():
            plan = make_plan(job, partial(check_columns, job))
        summary = run_rows(plan, job.run.rows_of(plan.source.num_rows))
        if summary["status"] == "failed":
            cause = summary["error_causes"][0]
            raise RunError(
                f"{summary['errors']:,} of {summary['rows']:,} rows failed, more than run.max_error_rate="
                f"{job.run.max_error_rate:g} allows. The commonest cause: {cause['stage']}: {cause['message']}\n"
                f"The output, error rows included, is in {plan.folder}."
            )
        return summary


def run_rows(plan: Plan, rows: range) -> dict[str, Any]:
    with workers() as pool, closing(Log(plan, rows)) as log, lease(plan, rows) as held:
        meter = Meter(held.report)
        try:
            with stoppable(), closing(meter):
                if not plan.source.num_rows:
                    _write_empty(plan, pool, log)
                for number in range(len(plan.job.stages)):
                    run_stage(plan, number, rows, pool, meter, log.write)
        except (RunError, Stopped) as error:
            if isinstance(error, RunError) and log.location:
                error.args = (f"{error}\nThe engine's log is {log.location}",)
            status = "stopped" if isinstance(error, Stopped) else "failed"
            with suppress(RunError):  # the storage may be what failed
                record_run(plan, rows, {"status": status, "message": str(error), **meter.figures()})
            raise
        return record_run(plan, rows, {"status": "complete", **meter.figures()})


def _write_empty(plan: Plan, pool: Workers, log: Log) -> None:
    """With no rows to compute, a worker is still asked for the lengths of the model's vectors."""
    job, ledger = plan.job, Ledger(plan, len(plan.job.stages) - 1)
    if plan.folder.sizes("data"):
        return
    added = []
    for number, stage in enumerate(job.stages):
        added += stage_fields(job, stage, pool.for_stage(job, number, 0, log.write).wait_for_widths())
    ledger.write_empty(output_schema(job, plan.source.schema, added))


@contextmanager
def _redacting(job: Job) -> Iterator[None]:
    try:
        yield
    except (JobError, RunError) as error:
        error.args = (redactor(job)(str(error)),)
        raise
