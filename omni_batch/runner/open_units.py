"""The ranges of rows that a runner has open. A replica opens the next while the last drains."""

import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import numpy as np
import pyarrow as pa

from omni_batch.columns.table import Widths
from omni_batch.io.budget import Budget
from omni_batch.pipeline.feed import Reading
from omni_batch.pipeline.gather import claimed_tables, surveyed_tables
from omni_batch.pipeline.read import Inputs, StageReader
from omni_batch.pipeline.results import Finished, results_tables
from omni_batch.pipeline.row_writer import RowWriter
from omni_batch.pipeline.survey import Claim, Survey
from omni_batch.plan import Plan
from omni_batch.reuse.copy import Copier
from omni_batch.runner.progress import Meter
from omni_batch.store.ledger import Writer
from omni_batch.store.tables import indices

_UNIT = "__omni_batch_unit"
_CANCEL_TIMEOUT_S = 2.0


@dataclass(frozen=True)
class Unit:
    """All that is missing of `rows` or, with a claim, just its rows. Its followers may lie beyond `rows`."""

    stage: int
    rows: range
    claim: Claim | None = None


# Each is entered before its rows are touched, and left when they are committed.
HeldUnits = Iterator[AbstractContextManager[Unit]]


@dataclass
class _Open:
    cleanup: ExitStack
    writer: Writer
    rows: RowWriter
    copier: Copier | None
    uncommitted: int = 1  # the rows that were read, and one more until the next unit is open


class OpenUnits:
    """The feed's thread opens units, and the main loop commits to them. Each is sealed in a thread of its
    own, except the last, which is closed with this."""

    def __init__(self, plan: Plan, number: int, units: HeldUnits, budget: Budget, meter: Meter) -> None:
        self._plan, self._number, self._units = plan, number, units
        self._budget, self._meter = budget, meter
        self._reader, self._hashing = StageReader(plan, number), plan.hashing(number)
        self.first_rows = range(0)  # of the first unit that had any to compute
        self._lock = threading.Lock()
        self._open: dict[int, _Open] = {}
        self._sealing: dict[threading.Thread, Writer] = {}
        self._failure: BaseException | None = None
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        with self._lock:
            self._closed = True
        try:
            with ExitStack() as stack:
                for unit in self._open.values():
                    stack.push(unit.cleanup)
                if kind:
                    stack.__exit__(kind, *details)
                    return
            for thread in self._sealing.copy():
                thread.join()
            self._raise_failure()
        finally:
            self._cancel_sealing()

    @property
    def copiers(self) -> list[Copier]:
        with self._lock:
            return [unit.copier for unit in self._open.values() if unit.copier]

    def readings(self) -> Iterator[Reading]:
        """Opens the next unit that has rows to compute, once it has copied what it can reuse."""
        last = None
        for key, held in enumerate(self._units):
            # Until it has rows to compute, a unit is closed here, in the thread that opened it.
            with ExitStack() as cleanup:
                if not (opened := self._begin(key, cleanup.enter_context(held), cleanup)):
                    continue
            if last is not None:
                self._release(last, 1)
            last = key
            yield opened

    def commit(self, widths: Widths, finished: Finished) -> None:
        self._raise_failure()
        tables = {id(request.carried): request.carried for request, _ in finished}
        keys = {identity: table[_UNIT][0].as_py() for identity, table in tables.items()}
        for key in set(keys.values()):
            own = [each for each in finished if keys[id(each[0].carried)] == key]
            rows = self._open[key].rows
            for carried, draws, columns in results_tables(
                self._plan, self._number, widths, own, rows.table_bytes
            ):
                rows.add(carried.drop_columns(_UNIT), draws, columns)
            self._release(key, sum(len(request.positions) for request, _ in own))

    def _begin(self, key: int, unit: Unit, cleanup: ExitStack) -> Reading | None:
        plan, reader, run = self._plan, self._reader, self._plan.job.run
        rows, claim, ledger = unit.rows, unit.claim, plan.ledger(self._number)
        stop = int(indices(claim.followers).max()) + 1 if claim and claim.followers else rows.stop
        writer = cleanup.enter_context(ledger.writer(rows, run.retry_errors, self._budget, stop))
        if next(writer.pending(rows), None) is None:
            return None
        if not self.first_rows:
            committed = ledger.progress(rows)
            self._meter.begin(reader.stage.name, len(rows), committed, run.retry_errors, bool(run.reuse))
        row_writer = RowWriter(plan, self._number, writer)
        copier = Copier(plan, self._number, self._budget, row_writer) if run.reuse else None
        for copied in copier.copy(writer.pending(rows)) if copier else ():
            self._meter.count_reused(copied)
        if next(writer.pending(rows), None) is None:
            return None
        if claim:
            survey, tables = None, claimed_tables(reader, rows, claim)
        else:
            count = len(rows) if self.first_rows else self._meter.remaining
            survey = cleanup.enter_context(closing(Survey(reader, rows, writer.pending(rows), count)))
            tables = surveyed_tables(reader, rows, writer.pending(rows), survey)
        with self._lock:
            if self._closed:
                raise CancelledError
            self._open[key] = _Open(cleanup.pop_all(), writer, row_writer, copier)
        self.first_rows = self.first_rows or rows
        return Reading(self._inputs(key, tables, copier), survey)

    def _inputs(self, key: int, tables: Iterator[pa.Table], copier: Copier | None) -> Iterator[Inputs]:
        def counted(inputs: Inputs) -> Inputs:
            carried, prompts = inputs
            if copier:
                carried, prompts, copied = copier.copy_branches(carried, prompts)
                self._meter.count_reused(copied, show=False)
            self._release(key, -len(prompts))
            carried = carried.append_column(_UNIT, [np.full(len(prompts), key, np.int32)])
            return carried, list(map(self._hashing.prepared, prompts))

        return map(counted, chain.from_iterable(map(self._reader.inputs, tables)))

    def _release(self, key: int, rows: int) -> None:
        with self._lock:
            unit = self._open[key]
            unit.uncommitted -= rows
            if not unit.uncommitted and not self._closed:
                thread = threading.Thread(target=self._seal, args=[self._open.pop(key)], daemon=True)
                self._sealing[thread] = unit.writer
                thread.start()

    def _seal(self, unit: _Open) -> None:
        try:
            unit.cleanup.close()
        except BaseException as error:  # raised again in the main loop
            self._failure = self._failure or error
        finally:
            del self._sealing[threading.current_thread()]

    def _cancel_sealing(self) -> None:
        for thread, writer in self._sealing.copy().items():
            writer.cancel_sealing()
            thread.join(_CANCEL_TIMEOUT_S)

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure
