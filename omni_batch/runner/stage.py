"""The main loop: one stage over one range of rows."""

import json
import time
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain

import numpy as np
from blake3 import blake3

from omni_batch.errors import RowError, RunError
from omni_batch.plan import Plan, result_identity
from omni_batch.records import Filtered, Prompt, Result
from omni_batch.runner.copying import Copier
from omni_batch.runner.feed import Feed, rows_in_view, source_fetcher
from omni_batch.runner.inputs import read_inputs
from omni_batch.runner.progress import Meter
from omni_batch.runner.recovery import Recovery
from omni_batch.runner.results import results_table, row_identities
from omni_batch.runner.turns import Turns
from omni_batch.runner.workers import Workers
from omni_batch.schedule import Task, blocks
from omni_batch.sinks.ledger import INDEX, Ledger
from omni_batch.worker.process import WorkerLost

POLL_S = 0.02
WRITE_INTERVAL_S = 0.5
# Fewer failures than this say too little about the rest of a job.
FEWEST_HOPELESS_ROWS = 100


def run_stage(
    plan: Plan, number: int, rows: range, workers: Workers, meter: Meter, log: Callable[[str], None]
) -> None:
    ledger, retry = Ledger(plan, number), plan.job.run.retry_errors
    with ledger.writer(rows, retry) as writer:
        if not any(map(len, ledger.pending(rows, retry))):
            return
        meter.begin(
            plan.job.stages[number].name, len(rows), ledger.progress(rows), retry, bool(plan.job.run.reuse)
        )
        copier = Copier(plan, number, request_salt(plan, number)) if plan.job.run.reuse else None
        for count in copier.copy(ledger.pending(rows, retry), writer.add) if copier else ():
            meter.count_reused(count)
        pending = filter(len, ledger.pending(rows, retry))
        if (first := next(pending, None)) is None:
            return
        loop = _Loop(plan, number, rows, workers, meter, log, copier)
        feed = _feed(plan, number, rows, chain([first], pending))
        try:
            loop.run(feed, writer.add)
        except BaseException:
            loop.write(writer.add)
            workers.close()  # it still holds rows that nobody will collect
            raise
        finally:
            feed.close()


def request_salt(plan: Plan, number: int) -> bytes:
    """What a stage adds to the hash of each of its requests."""
    return blake3(
        json.dumps(result_identity(plan.job, plan.job.stages[number]), sort_keys=True).encode()
    ).digest()


def _feed(plan: Plan, number: int, rows: range, pending: Iterator[np.ndarray]) -> Feed:
    job, salt = plan.job, request_salt(plan, number)
    inputs = read_inputs(plan, number, rows, pending)
    in_order = blocks(inputs, job.stages[number], salt, rows_in_view(plan), job.run.lookahead_mb << 20)
    return Feed(in_order, source_fetcher(plan), salt)


class _Loop:
    def __init__(
        self,
        plan: Plan,
        number: int,
        rows: range,
        workers: Workers,
        meter: Meter,
        log: Callable[[str], None],
        copier: Copier | None,
    ) -> None:
        self._copier, self._turns = copier, Turns(plan.job.stages[number])
        self._plan, self._number, self._workers, self._meter, self._log = plan, number, workers, meter, log
        self._start_worker = lambda: workers.for_stage(plan.job, number, meter.remaining, log)
        self._worker = self._start_worker()
        self._recovery = Recovery(plan.job.run.max_restarts)
        self._isolating = False
        self._in_flight: dict[int, Task] = {}
        self._finished: list[tuple[Task, Result]] = []
        # If these all fail, the job is past its error rate whatever the other rows do.
        run = plan.job.run
        doomed = min(int(run.max_error_rate * len(rows)) + 1, run.lookahead_rows)
        self._opening = rows[: max(doomed, FEWEST_HOPELESS_ROWS)] if run.max_error_rate < 1 else rows
        self._may_stop_early = len(self._opening) < len(rows)
        self._opening_causes: Counter[str] = Counter()

    def run(self, feed: Feed, write: Callable[..., None]) -> None:
        recovery, written = self._recovery, time.monotonic()
        while not feed.exhausted or self._in_flight or recovery.again or recovery.waves or self._unwritable:
            self._dispatch(feed)
            try:
                self._collect()
            except WorkerLost as lost:
                self._recover(lost)
            if time.monotonic() - written > WRITE_INTERVAL_S:
                self.write(write)
                self._stop_if_hopeless()
                written = time.monotonic()
            self._meter.show(self._worker.loaded)
        if (cause := recovery.undecided_cause) and not self._meter.successes:
            raise RunError(f"{cause}, and no row has succeeded.")
        self._finish(recovery.note_success())
        self.write(write)

    def write(self, write: Callable[..., None]) -> None:
        if self._finished and self._worker.widths:
            finished, self._finished = self._finished, []
            started = time.monotonic()
            write(results_table(self._plan, self._number, self._worker.widths, finished))
            self._meter.note_write(time.monotonic() - started)

    @property
    def _unwritable(self) -> bool:
        """The output's schema is not known until the worker has seen the model's configuration."""
        return self._worker.widths is None

    def _dispatch(self, feed: Feed) -> None:
        recovery = self._recovery
        if self._unwritable:
            return
        if recovery.waves or self._isolating:
            if not self._in_flight:
                self._isolating = bool(recovery.waves)
                if recovery.waves:
                    self._submit(recovery.waves.popleft())
            return
        while self._worker.has_room and len(self._finished) < 10_000:
            if not (batch := recovery.again.popleft() if recovery.again else feed.get()):
                return
            self._submit(batch)

    def _submit(self, batch: list[Task]) -> None:
        works = []
        for task, identity in zip(batch, row_identities(self._plan.job, batch), strict=True):
            if isinstance(task.prompt, Prompt):
                self._in_flight[task.id] = task
                suffix = self._copier.seed_suffix(task.digest) if self._copier else ""
                works.append(self._turns.work(task, identity + suffix))
            else:
                self._finish([(task, Result(task.id, error=task.prompt))])
        if works:
            self._worker.submit(works)

    def _collect(self) -> None:
        for report in self._worker.poll(POLL_S, expecting=bool(self._in_flight)):
            self._meter.note_wait(report.waited_s, "render" if self._worker.is_rendering else "read")
            answered = [(self._in_flight.pop(result.task_id), result) for result in report.results]
            finished, next_turns = self._turns.advance(answered)
            self._recovery.again += next_turns
            self._finish(finished)
            if any(result.error is None for result in report.results):
                self._finish(self._recovery.note_success())

    def _finish(self, finished: list[tuple[Task, Result]]) -> None:
        self._finished += finished
        for task, result in finished:
            self._meter.count(result, len(task.positions))
            if result.error and not self._meter.successes and not isinstance(result.error, Filtered):
                indices = [task.carried[INDEX][position].as_py() for position in task.positions]
                self._opening_causes[_cause(result.error)] += sum(index in self._opening for index in indices)

    def _recover(self, lost: WorkerLost) -> None:
        in_flight, self._in_flight = list(self._in_flight.values()), {}
        loaded = self._worker.loaded
        if lost.rendering is None:
            suspects = in_flight if loaded else []
        else:
            ids = {work.task_id for work in lost.rendering}
            suspects = [task for task in in_flight if task.id in ids]
        self._workers.close()
        self._recovery.note_loss(str(lost), in_flight, suspects, loaded)
        self._meter.note_restart(str(lost))
        self._worker = self._start_worker()

    def _stop_if_hopeless(self) -> None:
        failed = self._opening_causes.total()
        if self._may_stop_early and failed >= len(self._opening) and not self._meter.successes:
            ((cause, count),) = self._opening_causes.most_common(1)
            raise RunError(
                f"the first {failed} rows all failed. The commonest cause, in {count} of them: {cause}\n"
                "Once that is mended, run again with run.retry_errors=true, "
                "or with run.overwrite=true if the job had to change."
            )


def _cause(error: RowError) -> str:
    return f"{error.stage}: {error.message}"
