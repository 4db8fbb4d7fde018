"""Calling a user's function on each row of a table."""

import asyncio
import math
import reprlib
import traceback
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from omni_batch.arrow.python import to_arrow, to_python_with_errors, would_change
from omni_batch.config.function import FunctionConfig
from omni_batch.errors import JobError, RowError, suggest
from omni_batch.functions.code import load
from omni_batch.functions.guard import each_row, row_error
from omni_batch.records import Filtered


class RowFunction:
    """`schema` is that of the rows. Only a function that `may_replace` can give their columns new values."""

    def __init__(
        self,
        config: FunctionConfig,
        key: str,
        schema: pa.Schema,
        may_replace: bool,
        timeout_s: float = math.inf,
    ) -> None:
        self._call, self._key, self._timeout_s = load(config, key), key, timeout_s
        self._settable = {
            field.name: field.type for field in [*(schema if may_replace else ()), *config.fields]
        }
        self.reads = schema.names if config.reads is None else config.reads
        for name in self.reads:
            if name not in schema.names:
                raise JobError(
                    f"{key}.reads names the column {name!r}, and the rows have {', '.join(schema.names)}."
                    + suggest(name, schema.names)
                )

    def __call__(
        self, table: pa.Table, wanted: Sequence[pa.Field], skipped: Collection[int]
    ) -> tuple[list[pa.Array], dict[int, RowError]]:
        """The `wanted` columns as the function leaves them, and the rows it filtered out or failed on."""
        given: dict[str, list[Any]] = {}
        refused: dict[int, RowError] = {}
        for name in self.reads:
            given[name], unreadable = to_python_with_errors(table[name])
            refused |= self._column_errors(name, unreadable)
        places = [place for place in range(len(table)) if place not in skipped and place not in refused]
        outcomes = each_row(
            lambda place: self._outcome({name: values[place] for name, values in given.items()}),
            places,
            self._timeout_s,
            "function",
            self._key,
            needs_signals=True,
        )
        changes: dict[int, Mapping[str, Any]] = {}
        for place, outcome in zip(places, outcomes, strict=True):
            if isinstance(outcome, RowError):
                refused[place] = outcome
            elif outcome:
                changes[place] = outcome

        arrays = []
        for field in wanted:
            new = {place: change[field.name] for place, change in changes.items() if field.name in change}
            is_there = field in list(table.schema)
            if is_there and not new:
                arrays.append(table[field.name])
                continue
            old, unreadable = to_python_with_errors(table[field.name] if is_there else pa.nulls(len(table)))
            array, misfits = to_arrow([new.get(place, value) for place, value in enumerate(old)], field.type)
            arrays.append(array)
            lost = {place: why for place, why in unreadable.items() if place not in new}
            refused |= self._column_errors(field.name, lost | misfits)
        return arrays, {place: error for place, error in refused.items() if place not in skipped}

    def _outcome(self, row: dict[str, Any]) -> Mapping[str, Any] | RowError:
        try:
            returned = self._call(dict(row))
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            return self._error(
                f"{type(error).__name__}: {error} ({Path(frame.filename).name}:{frame.lineno})"
            )
        if isinstance(returned, bool | np.bool_):
            return {} if returned else Filtered("function", f"filtered out by {self._key}")
        if not isinstance(returned, Mapping):
            return self._error(f"it returned {returned!r:.60}; expected True, False or a dict of columns.")
        for name, value in returned.items():
            if name in self._settable:
                if would_change(value, kind := self._settable[name]):
                    return self._error(f"column {name!r}: {reprlib.repr(value)} is not of type {kind}.")
            elif name not in row:
                return self._error(f"it returned {name!r}; give that column's type in {self._key}.columns.")
            elif value is not row[name]:
                return self._error(f"it changed {name!r}; put the new value in a column of its own.")
        return {name: value for name, value in returned.items() if name in self._settable}

    def _column_errors(self, name: str, causes: Mapping[int, str]) -> dict[int, RowError]:
        return {place: self._error(f"column {name!r}: {why}") for place, why in causes.items()}

    def _error(self, message: str) -> RowError:
        return row_error("function", f"{self._key}: {message}")
