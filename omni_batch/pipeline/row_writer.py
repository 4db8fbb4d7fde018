"""Answered branches to committed rows. An input row reaches the store only when all its branches are in."""

import threading

import numpy as np
import pyarrow as pa

from omni_batch.columns.schema import all_stage_fields, identity_fields, output_schema, stored_names
from omni_batch.pipeline.branches import BRANCH, BRANCHES
from omni_batch.pipeline.grading import GRADED, Grader
from omni_batch.pipeline.postprocess import Arrays, with_derived
from omni_batch.plan import Plan
from omni_batch.store.ledger import Writer
from omni_batch.store.tables import INDEX, indices, run_positions


class RowWriter:
    """Thread-safe."""

    def __init__(self, plan: Plan, number: int, writer: Writer) -> None:
        self._plan, self._number, self._writer = plan, number, writer
        job, stage = plan.job, plan.job.stages[number]
        self.table_bytes = writer.table_bytes
        self._sample = identity_fields(job)[2]
        self._pieces = plan.store(number).columns.pieces
        self._grader = Grader(job, number, plan.source.schema) if stage.function or stage.retry else None
        self._retries = bool(stage.retry)
        self._lock = threading.Lock()
        self._held: dict[int, tuple[int, list[pa.Table]]] = {}  # by index: how many branches, and their rows

    def add(self, carried: pa.Table, draws: np.ndarray, own: Arrays, is_copy: bool = False) -> None:
        """For each sample of some requests: its branch's carried columns, its number, and the stage's own."""
        if self._grader and (is_copy or not self._retries):  # a try was graded as it came
            own = self._grader.graded(carried, own)
        columns = {name: carried[name] for name in carried.column_names if not name.startswith(GRADED)}
        table = pa.table(columns | {self._sample.name: pa.array(draws, self._sample.type), **own})
        if BRANCH in columns:
            table = self._whole_rows(table)
        if len(table):
            self._writer.add(self._as_stored(table))

    def _whole_rows(self, table: pa.Table) -> pa.Table:
        table = table.take(np.argsort(indices(table), kind="stable"))
        index, totals = indices(table), table[BRANCHES].to_numpy()
        starts = np.flatnonzero(run_positions(index) == 0)
        stops = np.append(starts[1:], len(table))
        counts = np.add.reduceat((table[self._sample.name].to_numpy() == 0).astype(int), starts)
        is_whole = counts == totals[starts]
        ready = [table.filter(np.repeat(is_whole, stops - starts))]
        with self._lock:
            for start, stop, count in zip(
                *(each[~is_whole] for each in (starts, stops, counts)), strict=True
            ):
                held, tables = self._held.pop(index[start], (0, []))
                tables.append(table.take(np.arange(start, stop)))  # a slice would keep the others alive
                if held + count == totals[start]:
                    ready += tables
                else:
                    self._held[index[start]] = held + count, tables
        return self._numbered(pa.concat_tables(each.cast(table.schema) for each in ready))

    def _numbered(self, table: pa.Table) -> pa.Table:
        """`sample` counts the output rows of each piece, over all the stages that drew several."""
        table = table.sort_by([(name, "ascending") for name in (INDEX, BRANCH, self._sample.name)])
        pieces = (table[name].fill_null(0).to_numpy() for name in self._pieces)
        samples = pa.array(run_positions(indices(table), *pieces), self._sample.type)
        return table.set_column(table.column_names.index(self._sample.name), self._sample, samples)

    def _as_stored(self, table: pa.Table) -> pa.Table:
        job = self._plan.job
        if self._number < len(job.stages) - 1:
            return table.select([INDEX, self._sample.name, *stored_names(job, self._number)])
        added = [field.with_type(table[field.name].type) for field in all_stage_fields(job)]
        schema = output_schema(job, self._plan.source.schema, added)
        columns = with_derived(job, schema, dict(zip(table.column_names, table.columns, strict=True)))
        schema = schema.append(pa.field(INDEX, pa.int64()))
        return pa.Table.from_arrays([columns[name] for name in schema.names], schema=schema)
