"""The output rows that an export takes, in groups that are ranked against each other."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from omni_batch.config import Job
from omni_batch.config.building import Export
from omni_batch.errors import JobError, RowError
from omni_batch.prompts.templates import Expression
from omni_batch.store.tables import INDEX, indices, run_positions

_ROWS_AT_ONCE = 1024


class Candidate(NamedTuple):
    place: int  # in its table
    rank: Any  # the value of `best`


class Selection:
    def __init__(self, job: Job, name: str, export: Export, number: int, schema: pa.Schema) -> None:
        """`number` is the exported stage's, and `schema` is the output's."""
        self.key = key = f"export.{name}"
        self._where = Expression(export.where, f"{key}.where", schema) if export.where else None
        self._best = Expression(export.best, f"{key}.best", schema) if export.best else None
        last = job.branching(len(job.stages) - 1)
        # The pieces of a later stage only repeat this one's answers.
        splits = [each for each in last.split_stages if each <= number or export.layout == "rows"]
        self._pieces = [job.branching(each).prefix + "piece" for each in splits]
        # A failure, or a function's refusal, passes on to the last stage.
        flags = [last.prefix + "error", last.prefix + "filtered"]
        self._flags = [name for name in flags if name in schema.names and export.layout != "rows"]
        self._expressions = [
            column.name for each in (self._where, self._best) if each for column in each.columns
        ]
        # Rejected answers make no conversations, unless `where` itself decides on them.
        accepted = job.branching(number).prefix + "accepted"
        is_decided = self._where and any(column.name == accepted for column in self._where.columns)
        needs_accepted = export.layout == "messages" and job.stages[number].retry and not is_decided
        self._required = [accepted] if needs_accepted else []
        self.columns = [*self._pieces, *self._flags, *self._required, *self._expressions]

    def groups(self, table: pa.Table) -> Iterator[list[Candidate]]:
        """For each input row, or piece of one, its chosen rows. With `best`, the highest comes first."""
        columns = {name: table[name] for name in self._expressions}
        flags = [table[name].to_pylist() for name in self._flags]
        flags += [pc.invert(table[name]).to_pylist() for name in self._required]
        keys = [indices(table), *(table[name].fill_null(0).to_numpy() for name in self._pieces)]
        for start, stop in pairwise([*np.flatnonzero(run_positions(*keys) == 0).tolist(), len(table)]):
            places = [at for at in range(start, stop) if all(flag[at] in (None, False) for flag in flags)]
            try:
                found = [self._candidate((columns, at)) for at in places]
                chosen = [each for each in found if each]
            except RowError as error:
                raise JobError(f"{error} (in input row {table[INDEX][start]})") from None
            if chosen:
                yield sorted(chosen, key=lambda each: -each.rank)

    def _candidate(self, row: Any) -> Candidate | None:
        if self._where and not self._where(row):
            return None
        rank = self._best(row) if self._best else 0
        if rank is not None and not isinstance(rank, Real):
            raise RowError("template", f"{self.key}.best: expected a number, found {rank!r:.60}.")
        return None if rank is None or rank != rank else Candidate(row[1], rank)


def whole_rows(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """The same rows, in tables that are small as Python objects and that cut no input row in two."""
    rest: list[pa.Table] = []
    for table in tables:
        for start in range(0, len(table), _ROWS_AT_ONCE):
            joined = pa.concat_tables([*rest, table.slice(start, _ROWS_AT_ONCE)])
            cut = int(np.searchsorted(indices(joined), indices(joined)[-1]))
            rest = [joined.slice(cut)]
            if cut:
                yield joined.slice(0, cut)
    yield from rest
