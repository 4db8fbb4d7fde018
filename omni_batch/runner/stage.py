"""One stage over one range of rows: copy what can be reused, and put together the loop for the rest."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import chain

import numpy as np

from omni_batch.budget import Budget
from omni_batch.functions.main_thread import serving
from omni_batch.plan import Plan
from omni_batch.reuse.claims import claimed_index
from omni_batch.runner.copying import Copier
from omni_batch.runner.feed import Feed
from omni_batch.runner.inputs import read_inputs
from omni_batch.runner.loop import Loop
from omni_batch.runner.opening import Opening
from omni_batch.runner.progress import Meter
from omni_batch.runner.recovery import Recovery, harmless_prompt
from omni_batch.runner.results import Finished, results_tables, row_identities
from omni_batch.runner.turns import Turns
from omni_batch.runner.workers import Workers
from omni_batch.schedule import Task
from omni_batch.sinks.ledger import Ledger
from omni_batch.worker.messages import Widths
from omni_batch.worker.process import Worker


def run_stage(
    plan: Plan, number: int, rows: range, workers: Workers, meter: Meter, log: Callable[[str], None]
) -> None:
    job, stage = plan.job, plan.job.stages[number]
    ledger, retry = Ledger(plan, number), job.run.retry_errors
    budget = Budget(job.run, workers.sharers)
    with ledger.writer(rows, retry, budget) as writer:
        if not any(map(len, ledger.pending(rows, retry))):
            return
        meter.begin(stage.name, len(rows), ledger.progress(rows), retry, bool(job.run.reuse))
        copier = Copier(plan, number, budget) if job.run.reuse else None
        for count in copier.copy(ledger.pending(rows, retry), writer.add) if copier else ():
            meter.count_reused(count)
        pending = filter(len, ledger.pending(rows, retry))
        if (first := next(pending, None)) is None:
            return
        opening = Opening(job.run, rows)
        identities = _seed_identities(plan, number, copier)

        def commit(widths: Widths, finished: Finished) -> None:
            started = time.monotonic()
            for table in results_tables(plan, number, widths, finished, writer.table_bytes):
                writer.add(table)
            meter.note_write(time.monotonic() - started)
            if not meter.successes:
                opening.note(finished)

        def start_worker() -> Worker:
            worker = workers.for_stage(job, number, meter.remaining, log)
            meter.show(worker.loaded)
            return worker

        recovery = Recovery(job.run.max_restarts, harmless_prompt(stage) if meter.successes else None)
        loop = Loop(start_worker, identities, commit, Turns(stage), recovery, meter)
        with (
            serving() as run_functions,
            closing(_feed(plan, number, rows, chain([first], pending), budget)) as feed,
        ):
            try:
                loop.run(feed, run_functions)
            except BaseException:
                workers.close()  # it still holds rows that nobody will collect
                raise
            finally:
                loop.commit()


def request_salt(plan: Plan, number: int) -> bytes:
    """What a stage adds to the hash of each of its requests."""
    return plan.hashing(number).salt


def _seed_identities(plan: Plan, number: int, copier: Copier | None) -> Callable[[list[Task]], list[str]]:
    """The text that each task's seeds are made from. It differs from that of every other answer at hand."""
    common = f":stage {number}" if number else ""
    if (claimed := claimed_index(plan, number)) not in (None, copier and copier.index.digest):
        common += f":{plan.digest}:{claimed}"  # an earlier run copied answers that this one cannot see

    def identities(batch: list[Task]) -> list[str]:
        own = copier.seed_suffixes([task.digest for task in batch]) if copier else [""] * len(batch)
        return [
            row + common + suffix for row, suffix in zip(row_identities(plan.job, batch), own, strict=True)
        ]

    return identities


def _feed(plan: Plan, number: int, rows: range, pending: Iterator[np.ndarray], budget: Budget) -> Feed:
    hashing = plan.hashing(number)
    inputs = (
        (carried, list(map(hashing.prepared, prompts)))
        for carried, prompts in read_inputs(plan, number, rows, pending)
    )
    return Feed(plan, number, inputs, hashing.salt, budget)
