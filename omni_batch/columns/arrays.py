"""Answers to Arrow arrays."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa

from omni_batch.arrow.python import to_arrow
from omni_batch.arrow.types import nested_types
from omni_batch.columns.schema import graded_fields
from omni_batch.columns.table import COLUMNS, Answer, Widths, column_types
from omni_batch.config import Job, Stage


def result_columns(job: Job, stage: Stage, widths: Widths, answers: Sequence[Answer]) -> dict[str, pa.Array]:
    def array(name: str, kind: pa.DataType) -> pa.Array:
        if name in stage.embeddings:
            return _vectors([each.embeddings and each.embeddings[name] for each in answers], kind)
        if derive := COLUMNS[name].derive:
            return derive(answers, kind)
        values = list(map(attrgetter(name), answers))
        has_vectors = any(map(pa.types.is_fixed_size_list, nested_types(kind)))
        return _vectors(values, kind) if has_vectors else pa.array(values, kind)

    return {job.prefix(stage) + name: array(name, kind) for name, kind in column_types(job, stage, widths)}


def graded_columns(job: Job, stage: Stage, answers: Sequence[Answer]) -> dict[str, pa.Array]:
    """The columns of the stage's function under `retry`, where it has already run on each answer."""
    return {
        field.name: to_arrow([each.graded and each.graded[field.name] for each in answers], field.type)[0]
        for field in (graded_fields(job, stage) if stage.retry else ())
    }


def _vectors(values: Sequence[Any] | np.ndarray, kind: pa.DataType) -> pa.Array:
    """NumPy arrays, lists of them or None, as Arrow lists whose numbers are never Python objects."""
    if isinstance(values, np.ndarray):
        return pa.FixedSizeListArray.from_arrays(pa.array(values.reshape(-1), kind.value_type), type=kind)
    missing = pa.array([value is None for value in values], pa.bool_())
    if pa.types.is_fixed_size_list(kind):
        blank = np.zeros(kind.list_size, kind.value_type.to_pandas_dtype())
        numbers = np.concatenate([blank[:0], *(blank if value is None else value for value in values)])
        return pa.FixedSizeListArray.from_arrays(pa.array(numbers, kind.value_type), type=kind, mask=missing)
    lists = [() if value is None else value for value in values]
    offsets = pa.array(np.cumsum([0, *map(len, lists)]), pa.int32())
    matrices = [each for each in lists if isinstance(each, np.ndarray)]
    items = np.concatenate(matrices) if matrices else [item for each in lists for item in each]
    return pa.ListArray.from_arrays(offsets, _vectors(items, kind.value_type), type=kind, mask=missing)
