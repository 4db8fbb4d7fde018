"""Computing a range of rows in this process."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

from omni_batch.columns.schema import all_stage_fields, output_schema
from omni_batch.errors import RunError
from omni_batch.plan import Plan
from omni_batch.runner.log import Log
from omni_batch.runner.open_units import Unit
from omni_batch.runner.shared_meter import SharedMeter
from omni_batch.runner.stage import run_stage
from omni_batch.runner.workers import Workers, workers


def run_rows(plan: Plan, shares: Sequence[range], meter: SharedMeter, log: Log) -> None:
    """Hold these rows, and compute what is missing of them."""
    with workers() as pool, ExitStack() as held, pointing_to(log):
        for rows in shares:
            held.enter_context(holding(plan, rows, meter))
        if not plan.source.num_rows:
            _write_empty(plan, pool, log)
            return
        for number in range(len(plan.job.stages)):
            for rows in shares:
                run_stage(plan, number, iter([nullcontext(Unit(number, rows))]), pool, meter, log.write)


@contextmanager
def holding(plan: Plan, rows: range, meter: SharedMeter) -> Iterator[None]:
    with plan.lease(rows) as held:
        meter.leases.append(held)
        try:
            yield
        finally:
            meter.leases.remove(held)


@contextmanager
def pointing_to(log: Log) -> Iterator[None]:
    try:
        yield
    except RunError as error:
        if log.location:
            error.args = (f"{error}\nThe engine's log is {log.location}",)
        raise


def _write_empty(plan: Plan, pool: Workers, log: Log) -> None:
    """With no rows to compute, a worker is still asked for the lengths of the model's vectors."""
    job, ledger = plan.job, plan.ledger(len(plan.job.stages) - 1)
    if plan.folder.sizes("data"):
        return
    widths = [
        pool.for_stage(job, number, 0, log.write).wait_for_widths() for number in range(len(job.stages))
    ]
    ledger.write_empty(output_schema(job, plan.source.schema, all_stage_fields(job, widths)))
