"""What a stage does with its answers: its `function`, and then the test of `retry.until`."""

from collections.abc import Mapping

import msgspec
import numpy as np
import pyarrow as pa
from blake3 import blake3

from omni_batch.arrow.python import to_python
from omni_batch.columns.schema import answer_fields, graded_fields, stage_view
from omni_batch.columns.table import Widths
from omni_batch.config import Job
from omni_batch.config.function import FunctionConfig
from omni_batch.errors import RowError
from omni_batch.functions import RowFunction
from omni_batch.pipeline.postprocess import Arrays, marked
from omni_batch.prompts import heavy_columns
from omni_batch.prompts.templates import Expression
from omni_batch.records import Filtered

GRADED = "__graded_"  # before the name of an input column that is carried for the grader


class Grader:
    def __init__(self, job: Job, number: int, source: pa.Schema) -> None:
        self._job, self._stage = job, (stage := job.stages[number])
        self._prefix, self._fields = job.prefix(stage), graded_fields(job, stage)
        view = stage_view(job, number, source)
        # A try is graded before the lengths of its embeddings are known.
        self.answering = stage.model_copy(update={"embeddings": {}}) if stage.retry else stage
        own = answer_fields(job, self.answering, Widths())
        taken = {field.name for field in [*own, *self._fields]}
        inputs = [field for field in view if field.name not in taken]
        heavy = heavy_columns(view, stage.prompt)

        def function(config: FunctionConfig, key: str, more: list[pa.Field]) -> RowFunction:
            given = [field for field in inputs if config.reads is not None or field.name not in heavy]
            return RowFunction(config, key, pa.schema([*given, *own, *more]), False, job.run.stall_timeout_s)

        self._function = stage.function and function(stage.function, "function", [])
        self._until: RowFunction | Expression | None = None
        reads = set(self._function.reads if self._function else ())
        if stage.retry and isinstance(stage.retry.until, str):
            self._until = Expression(
                stage.retry.until, "retry.until", pa.schema([*inputs, *own, *self._fields])
            )
            reads |= {column.name for column in self._until.columns}
        elif stage.retry and isinstance(stage.retry.until, FunctionConfig):
            self._until = function(stage.retry.until, "retry.until", self._fields)
            reads |= set(self._until.reads)
        self.columns = [field.name for field in inputs if field.name in reads]

    def digests(self, table: pa.Table) -> list[str]:
        """Of what decides, besides a row's answer, whether that is accepted."""
        rows = zip(range(len(table)), *(to_python(table[name]) for name in self.columns), strict=True)
        return [blake3(msgspec.msgpack.encode(cells, enc_hook=repr)).hexdigest(16) for _, *cells in rows]

    def graded(self, carried: pa.Table, own: Arrays) -> Arrays:
        """The stage's `own` columns, with the function's and with `accepted`."""
        inputs = {name: carried[GRADED + name] for name in self.columns}
        if self._function and self._stage.function:
            table = pa.table(inputs | own)
            arrays, refused = self._function(table, self._stage.function.fields, self._unanswered(own))
            added = {field.name: array for field, array in zip(self._fields, arrays, strict=True)}
            own = marked(self._job, self._stage, own | added, refused, {*own, *added})
        if self._until:
            skipped = self._unanswered(own)
            rejected = self._rejected(self._until, pa.table(inputs | own), skipped)
            accepted = [None if place in skipped else place not in rejected for place in range(len(carried))]
            errors = {place: error for place, error in rejected.items() if not isinstance(error, Filtered)}
            own = own | {self._prefix + "accepted": pa.array(accepted, pa.bool_())}
            own = marked(self._job, self._stage, own, errors, own.keys())
        return own

    def _unanswered(self, own: Arrays) -> set[int]:
        return set(np.flatnonzero(own[self._prefix + "num_prompt_tokens"].is_null()).tolist())

    @staticmethod
    def _rejected(
        until: RowFunction | Expression, table: pa.Table, skipped: set[int]
    ) -> Mapping[int, RowError]:
        """`Filtered` for an answer that is rejected, and an error where the test itself failed."""
        if isinstance(until, RowFunction):
            return until(table, [], skipped)[1]
        columns = {each.name: table[each.name] for each in until.columns}
        rejected: dict[int, RowError] = {}
        for place in set(range(len(table))) - skipped:
            try:
                rejected |= {} if until((columns, place)) else {place: Filtered("function", "rejected")}
            except RowError as error:
                rejected[place] = error
        return rejected
