"""From input rows to their branches: one for each earlier sample, and for each piece of a split cell.

Each branch goes its own way to the engine, and `RowWriter` commits a row once all of its branches are in.
"""

import uuid
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from omni_batch.columns.schema import piece_fields, stage_view
from omni_batch.config import Job
from omni_batch.errors import RowError
from omni_batch.pipeline.earlier import Earlier
from omni_batch.pipeline.splitters import splitter_for
from omni_batch.prompts.templates import Expression
from omni_batch.records import Media, Prompt, Skipped
from omni_batch.sources.reader import BATCH_BYTES, BATCH_ROWS

BRANCH, BRANCHES = "__branch", "__branches"  # its number within its input row, and how many that row has
WHOLE = "__whole_"  # before the name of a split column, for the cell as it was
MAX_BRANCHES = 1 << 23  # of one input row, so that a branch's id fits in 63 bits beside its row's index


class Branches(NamedTuple):
    """All the branches of some input rows, each row's together."""

    table: pa.Table
    refused: dict[int, RowError]  # by position: those that get no request
    excerpts: dict[str, Media]  # by the names that stand for them in the cells of a split media column

    def with_excerpts(self, prompt: Prompt | RowError) -> Prompt | RowError:
        if not self.excerpts or isinstance(prompt, RowError):
            return prompt
        return replace(prompt, media=tuple(self.excerpts.get(m.location or "", m) for m in prompt.media))


@dataclass(frozen=True, slots=True)
class _Branch:
    row: int  # position in the table of input rows
    earlier: int  # position in the table of the earlier stages' columns
    refused: RowError | None
    pieces: dict[str, pa.Array]  # by column: one cell, in the place of the whole
    span: tuple[Any, ...] = (None, None, None)  # this stage's `piece`, `piece_start` and `piece_end`


class Brancher:
    def __init__(
        self, job: Job, number: int, source: pa.Schema, fetch: Callable[[Media], Media], used: Collection[str]
    ) -> None:
        """`used` are the columns whose pieces the stage needs."""
        stage, self._number, self._max_pieces = job.stages[number], number, job.limits.max_pieces
        self._has_branches = job.branching(number).has_branches
        self._view = stage_view(job, number, source)
        before_split = stage_view(job, number, source, is_split=False)
        self._when = Expression(stage.when, "when", before_split) if stage.when else None
        self.columns = [column.name for column in self._when.columns] if self._when else []
        self.columns += [stage.split.column] if stage.split else []
        splitters = {n: splitter_for(job, job.stages[n], fetch) for n in job.branching(number).split_stages}
        self._splitters = {n: each for n, each in splitters.items() if each.column in {*used, *self.columns}}
        self._fields = {n: piece_fields(job, job.stages[n]) for n in self._splitters}
        self.columns += [field.name for n, fields in self._fields.items() if n < number for field in fields]
        self._earlier_pieces = [job.branching(n).prefix + "piece" for n in splitters if n < number]
        self.cut_columns = {each.column for each in self._splitters.values()}

    def __call__(self, rows: pa.Table, earlier: Earlier, keeps_whole: Collection[str]) -> Iterator[Branches]:
        """In tables of bounded size, or of one input row."""
        if not self._has_branches and not self._when:
            yield Branches(_beside(rows, earlier.table), earlier.refused, {})
            return
        work = _Work(rows, earlier.table)
        copied = [
            each for name, each in work.columns.items() if name in keeps_whole or name not in self.cut_columns
        ]
        branch_bytes = sum(column.nbytes / max(len(column), 1) for column in copied)
        found: list[list[_Branch]] = []
        count = 0
        for row in range(len(rows)):
            places = range(*earlier.starts[row : row + 2])
            found.append(self._of_row(work, [_Branch(row, at, earlier.refused.get(at), {}) for at in places]))
            count += len(found[-1])
            is_full = count >= BATCH_ROWS or count * branch_bytes + work.num_bytes >= BATCH_BYTES
            if is_full or row == len(rows) - 1:
                yield self._assembled(work, found, keeps_whole)
                work, found, count = _Work(rows, earlier.table), [], 0

    def _of_row(self, work: _Work, branches: list[_Branch]) -> list[_Branch]:
        work.opened.clear()
        for number in sorted(self._splitters.keys() - {self._number}):
            branches = [self._cut_again(work, number, branch) for branch in branches]
        if self._when:
            branches = [self._chosen(work, self._when, branch) for branch in branches]
        if self._number in self._splitters:
            pieces = (piece for branch in branches for piece in self._split(work, branch))
            if len(split := list(islice(pieces, self._max_pieces + 1))) <= self._max_pieces:
                return sorted(split, key=lambda branch: self._order(work, branch))
            error = self._error(
                self._number, f"it has more pieces than limits.max_pieces ({self._max_pieces})."
            )
            return [replace(branches[0], refused=error)]
        return branches

    def _order(self, work: _Work, branch: _Branch) -> list[int]:
        """That of the output, where each piece's samples are together."""
        earlier = (work.cell(branch, name)[0].as_py() for name in self._earlier_pieces)
        return [piece or 0 for piece in (*earlier, branch.span[0])]

    def _chosen(self, work: _Work, when: Expression, branch: _Branch) -> _Branch:
        try:
            if branch.refused or when(
                ({each.name: work.cell(branch, each.name) for each in when.columns}, 0)
            ):
                return branch
            return replace(branch, refused=Skipped("template", "`when` is false"))
        except RowError as error:
            return replace(branch, refused=error)

    def _split(self, work: _Work, branch: _Branch) -> Iterator[_Branch]:
        splitter = self._splitters[self._number]
        whole = branch.refused or self._opened(work, self._number, branch)
        number = -1
        if not isinstance(whole, RowError):
            for number, span in enumerate(splitter.spans(whole)):
                yield replace(self._cut(work, self._number, branch, whole, span), span=(number, *span))
            whole = self._error(self._number, "it is empty.")
        if number < 0:
            yield replace(branch, refused=whole)

    def _cut_again(self, work: _Work, number: int, branch: _Branch) -> _Branch:
        """An earlier stage's columns say where its piece lies."""
        span = [work.cell(branch, field.name)[0].as_py() for field in self._fields[number][1:]]
        if span[0] is None:
            return branch
        if isinstance(whole := self._opened(work, number, branch), RowError):
            return replace(branch, refused=branch.refused or whole)
        return self._cut(work, number, branch, whole, span)

    def _opened(self, work: _Work, number: int, branch: _Branch) -> Any:
        """What the splitter makes of the branch's cell, or an error. A row's own cell is opened once."""
        splitter = self._splitters[number]
        is_rows_own = splitter.column in work.rows.column_names and splitter.column not in branch.pieces
        if is_rows_own and number in work.opened:
            return work.opened[number]
        cell = work.cell(branch, splitter.column)[0]
        try:
            work.opened[number] = splitter.open(cell) if cell.is_valid else self._error(number, "it is null.")
        except RowError as error:
            work.opened[number] = self._error(number, error.message, error.stage)
        except (ValueError, SyntaxError, TypeError) as error:  # cells come in more shapes than can be listed
            work.opened[number] = self._error(number, f"{error}.")
        return work.opened[number]

    def _cut(self, work: _Work, number: int, branch: _Branch, whole: Any, span: Any) -> _Branch:
        splitter = self._splitters[number]
        piece = splitter.piece(whole, *span)
        if isinstance(piece, list):  # of `Media`, which Arrow cannot hold
            names = {uuid.uuid4().hex + ".piece": media for media in piece}
            work.excerpts |= names
            work.num_bytes += sum(media.num_bytes for media in piece)
            piece = pa.array([list(names)])
        work.num_bytes += piece.nbytes
        return replace(branch, pieces=branch.pieces | {splitter.column: piece})

    def _error(self, number: int, message: str, stage: Any = "read") -> RowError:
        return RowError(stage, f"split: column {self._splitters[number].column!r}: {message}")

    def _assembled(self, work: _Work, rows: list[list[_Branch]], keeps_whole: Collection[str]) -> Branches:
        branches = [branch for row in rows for branch in row]
        columns = {}
        for table, at in (
            (work.rows, [b.row for b in branches]),
            (work.earlier, [b.earlier for b in branches]),
        ):
            for name in table.column_names:
                if name not in self.cut_columns:
                    columns[name] = table[name].take(at)
                elif name in keeps_whole:
                    columns[WHOLE + name] = table[name].take(at)
        for name in self.cut_columns:
            kind, cells = self._view.field(name).type, (work.cell(branch, name) for branch in branches)
            # A branch that was not split has no piece of a list, nor of a file.
            columns[name] = pa.concat_arrays([c if c.type == kind else pa.nulls(1, kind) for c in cells])
        for place, field in enumerate(self._fields.get(self._number, ())):
            columns[field.name] = pa.array([branch.span[place] for branch in branches], field.type)
        if self._has_branches:
            columns[BRANCH] = pa.array(np.concatenate([np.arange(len(row)) for row in rows]))
            columns[BRANCHES] = pa.array([len(row) for row in rows for _ in row], pa.int64())
        refused = {place: branch.refused for place, branch in enumerate(branches) if branch.refused}
        return Branches(pa.table(columns), refused, work.excerpts)


class _Work:
    """The tables that branches point into, and what has been made for one table of branches."""

    def __init__(self, rows: pa.Table, earlier: pa.Table) -> None:
        self.rows, self.earlier = rows, earlier
        self.excerpts: dict[str, Media] = {}
        self.columns = {name: table[name] for table in (rows, earlier) for name in table.column_names}
        self._of_rows = set(rows.column_names)
        self.opened: dict[int, Any] = {}  # by stage, for the current row
        self.num_bytes = 0

    def cell(self, branch: _Branch, name: str) -> pa.Array:
        if name in branch.pieces:
            return branch.pieces[name]
        place = branch.row if name in self._of_rows else branch.earlier
        return next(filter(len, self.columns[name].slice(place, 1).chunks))


def _beside(rows: pa.Table, earlier: pa.Table) -> pa.Table:
    for field, column in zip(earlier.schema, earlier.columns, strict=True):
        rows = rows.append_column(field, column)
    return rows


def last_branches(carried: pa.Table, positions: list[int]) -> list[int]:
    """Those of the positions that stand for their input rows when rows are counted."""
    if carried is None or carried.schema.get_field_index(BRANCH) < 0:
        return positions
    return [at for at in positions if carried[BRANCH][at].as_py() + 1 == carried[BRANCHES][at].as_py()]


def branch_numbers(carried: pa.Table) -> np.ndarray:
    return carried[BRANCH].to_numpy() if BRANCH in carried.column_names else np.zeros(len(carried), np.int64)
