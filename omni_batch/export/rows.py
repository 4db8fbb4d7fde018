"""The rows that a job has committed so far, whether or not their parts are sealed."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from omni_batch.errors import JobError, RowError
from omni_batch.plan.stored import StoredJob
from omni_batch.prompts.templates import Expression
from omni_batch.store.stage import Extent
from omni_batch.store.tables import INDEX, one_copy, output_order

_ROWS_AT_ONCE = 256


def committed_tables(
    stored: StoredJob, stage: int, where: str | None = None, errors: bool = False
) -> Iterator[pa.Table]:
    """In input order, a few at a time. A row is there once, even while it moves into a part."""
    store = stored.store(stage)

    def read(extent: Extent) -> list[pa.Table]:
        if errors and extent.tally and not extent.tally.progress.errors:
            return []
        if extent.part:
            tables = [store.parts.read(extent.part), *store.journal.read(extent.corrections)]
        else:
            tables = store.journal.read(extent.segments)
        return [one_copy(tables, extent.rows, store.columns.error)] if tables else []

    for extent in store.extents(stored.rows):
        for table in (table for tables in store.examine(extent, read) for table in tables):
            order = output_order(table, store.columns.order(table))
            if errors:
                order = order[table[store.columns.error].is_valid().to_numpy()[order]]
            if where:
                order = _chosen(Expression(where, "where", table.schema), table, order)
            for start in range(0, len(order), _ROWS_AT_ONCE):
                yield table.take(order[start : start + _ROWS_AT_ONCE]).drop_columns(INDEX)


def _chosen(where: Expression, table: pa.Table, places: np.ndarray) -> np.ndarray:
    columns = {each.name: table[each.name] for each in where.columns}
    try:
        return places[[bool(where((columns, place))) for place in places.tolist()]]
    except RowError as error:
        raise JobError(error.message) from None
