"""One stage over one range of rows: copy what can be reused, and put together the loop for the rest."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import chain

import numpy as np

from omni_batch.columns.table import Widths
from omni_batch.config import Stage
from omni_batch.functions.main_thread import serving
from omni_batch.io.budget import Budget
from omni_batch.pipeline.feed import Feed
from omni_batch.pipeline.groups import Groups
from omni_batch.pipeline.long_clips import piece_by_piece
from omni_batch.pipeline.multi_turn import turn_by_turn
from omni_batch.pipeline.order import Request
from omni_batch.pipeline.read import read_inputs
from omni_batch.pipeline.results import Finished, results_tables, row_identities
from omni_batch.plan import Plan
from omni_batch.reuse.copy import Copier
from omni_batch.reuse.sample_assignment import claimed_index
from omni_batch.runner.fail_fast import FailFast
from omni_batch.runner.loop import Loop
from omni_batch.runner.progress import Meter
from omni_batch.runner.recovery import Recovery, harmless_prompt
from omni_batch.runner.workers import Workers
from omni_batch.worker.process import Worker


def run_stage(
    plan: Plan, number: int, rows: range, workers: Workers, meter: Meter, log: Callable[[str], None]
) -> None:
    job, stage = plan.job, plan.job.stages[number]
    ledger, retry = plan.ledger(number), job.run.retry_errors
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
        fail_fast = FailFast(job.run, rows)
        identities = _seed_identities(plan, number, copier)

        def commit(widths: Widths, finished: Finished) -> None:
            started = time.monotonic()
            for table in results_tables(plan, number, widths, finished, writer.table_bytes):
                writer.add(table)
            meter.note_write(time.monotonic() - started)
            if not meter.successes:
                fail_fast.note(finished)

        def start_worker() -> Worker:
            worker = workers.for_stage(job, number, meter.remaining, log)
            meter.show(worker.loaded)
            return worker

        recovery = Recovery(job.run.max_restarts, harmless_prompt(stage) if meter.successes else None)
        loop = Loop(start_worker, identities, commit, _groups(stage), recovery, meter)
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


def _groups(stage: Stage) -> Groups:
    if stage.prompt.transcribes:
        return Groups(stage, piece_by_piece)
    return Groups(stage, turn_by_turn if stage.prompt.regenerate == "all" else None)


def _seed_identities(plan: Plan, number: int, copier: Copier | None) -> Callable[[list[Request]], list[str]]:
    """The text that each request's seeds are made from, which no other answer's seeds share."""
    common = f":stage {number}" if number else ""
    if (claimed := claimed_index(plan, number)) not in (None, copier and copier.index.digest):
        common += f":{plan.digest}:{claimed}"  # an earlier run copied answers that this one cannot see

    def identities(batch: list[Request]) -> list[str]:
        own = copier.seed_suffixes([request.digest for request in batch]) if copier else [""] * len(batch)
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
