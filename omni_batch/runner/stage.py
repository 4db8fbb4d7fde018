"""One stage over one or more ranges of rows: put together the loop for what cannot be reused."""

import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import chain

from omni_batch.backend.protocol import Backend
from omni_batch.columns.table import Widths
from omni_batch.config import Stage
from omni_batch.functions.main_thread import serving
from omni_batch.io.budget import Budget
from omni_batch.pipeline.feed import Feed
from omni_batch.pipeline.grading import Grader
from omni_batch.pipeline.groups import Groups, Steps, single
from omni_batch.pipeline.long_clips import piece_by_piece
from omni_batch.pipeline.multi_turn import turn_by_turn
from omni_batch.pipeline.order import Request
from omni_batch.pipeline.results import Finished, row_identities
from omni_batch.pipeline.retries import Retries
from omni_batch.pipeline.several_inputs import input_by_input
from omni_batch.plan import Plan
from omni_batch.records import Prompt
from omni_batch.reuse.sample_assignment import claimed_index
from omni_batch.runner.fail_fast import FailFast
from omni_batch.runner.loop import Loop
from omni_batch.runner.open_units import HeldUnits, OpenUnits
from omni_batch.runner.progress import Meter
from omni_batch.runner.recovery import Recovery, harmless_prompt
from omni_batch.runner.workers import Workers


def run_stage(
    plan: Plan, number: int, units: HeldUnits, workers: Workers, meter: Meter, log: Callable[[str], None]
) -> None:
    job, stage = plan.job, plan.job.stages[number]
    budget = Budget(job.run, workers.sharers)
    with OpenUnits(plan, number, units, budget, meter) as opened:
        readings = opened.readings()
        if (first := next(readings, None)) is None:
            return
        # Only the shard's own first rows may show it to be hopeless; later ones could be one bad file.
        is_first = opened.first_rows.start == job.run.rows_of(plan.source.num_rows).start
        fail_fast = FailFast(job.run, opened.first_rows if is_first else range(0))

        def commit(widths: Widths, finished: Finished) -> None:
            started = time.monotonic()
            opened.commit(widths, finished)
            meter.note_write(time.monotonic() - started)
            if not meter.successes:
                fail_fast.note(finished)

        def start_worker() -> Backend:
            worker = workers.for_stage(job, number, meter.remaining, log)
            meter.show(worker.loaded)
            return worker

        recovery = Recovery(job.run.max_restarts, harmless_prompt(stage) if meter.successes else None)
        identities = _seed_identities(plan, number, opened)
        loop = Loop(start_worker, identities, commit, _groups(plan, number), recovery, meter)
        with (
            serving() as run_functions,
            closing(Feed(plan, number, chain([first], readings), budget)) as feed,
        ):
            try:
                loop.run(feed, run_functions)
            except BaseException:
                workers.close()  # it still holds rows that nobody will collect
                raise
            finally:
                workers.end_stage()
                loop.commit()


def _groups(plan: Plan, number: int) -> Groups:
    job, stage = plan.job, plan.job.stages[number]
    one_try: Callable[[Prompt, str], Steps] = turn_by_turn if stage.prompt.regenerate == "all" else single
    if stage.prompt.transcribes:
        one_try = partial(piece_by_piece, stage)
    if stage.prompt.request:
        one_try = partial(_as_requested, stage)
    if stage.retry:
        return Groups(Retries(job, number, Grader(job, number, plan.source.schema), one_try))
    return Groups(None if one_try is single else lambda row: one_try(row.valid_prompt, ""))


def _as_requested(stage: Stage, prompt: Prompt, seed_suffix: str) -> Steps:
    if prompt.speech:
        return piece_by_piece(stage, prompt, seed_suffix)
    return (input_by_input if prompt.inputs else single)(prompt, seed_suffix)


def _seed_identities(plan: Plan, number: int, opened: OpenUnits) -> Callable[[list[Request]], list[str]]:
    """The text that each request's seeds are made from, which no other answer's seeds share."""
    common = f":stage {number}" if number else ""
    if (claimed := claimed_index(plan, number)) not in (
        None,
        *(each.index.digest for each in opened.copiers),
    ):
        common += f":{plan.digest}:{claimed}"  # an earlier run copied answers that this one cannot see

    def identities(batch: list[Request]) -> list[str]:
        digests = [request.digest for request in batch]
        own = [copier.seed_suffixes(digests) for copier in opened.copiers] or [[""] * len(batch)]
        rows = row_identities(plan.job, batch)
        return [row + common + max(suffixes) for row, *suffixes in zip(rows, *own, strict=True)]

    return identities
