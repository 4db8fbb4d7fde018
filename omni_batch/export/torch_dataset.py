"""An output folder as a stream of training examples. Only those who ask for it import this, and torch."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as distributed
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset, get_worker_info

from omni_batch.arrow.tensors import LISTS
from omni_batch.arrow.types import nested_types
from omni_batch.config.branching import stage_prefix
from omni_batch.errors import JobError, suggest
from omni_batch.io.folder import Folder
from omni_batch.plan.make import read_plan
from omni_batch.store.layout import DATA, PART_NAME

Example = dict[str, Any]


class _Group(NamedTuple):
    """A Parquet row group or an Arrow record batch: the least that can be read at once."""

    part: str
    number: int
    good: np.ndarray  # its rows that are neither errors nor filtered


def torch_dataset(
    folder: str | os.PathLike[str],
    columns: Sequence[str] | None = None,
    *,
    seed: int | None = None,
    drop_last: bool = False,
    rank: int | None = None,
    world_size: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> OutputDataset:
    """The good rows of a job's finished parts, for `DataLoader(dataset, collate_fn=dataset.collate)`.

    Each row goes to one worker of one rank, which by default are `torch.distributed`'s. `drop_last` gives
    every rank as many rows. With a `seed`, rows are shuffled, and anew after each `set_epoch`.
    """
    is_distributed = distributed.is_available() and distributed.is_initialized()
    if rank is None:
        rank = distributed.get_rank() if is_distributed else 0
    if world_size is None:
        world_size = distributed.get_world_size() if is_distributed else 1
    if not 0 <= rank < world_size:
        raise ValueError(f"expected 0 <= rank < world_size, found {rank} and {world_size}.")
    opened = Folder(os.fspath(folder), storage_options)
    return OutputDataset(opened, columns, seed, drop_last, rank, world_size)


class OutputDataset(IterableDataset):
    def __init__(
        self,
        folder: Folder,
        columns: Sequence[str] | None,
        seed: int | None,
        drop_last: bool,
        rank: int,
        ranks: int,
    ) -> None:
        if not (job := (read_plan(folder) or {}).get("job")):
            raise JobError(f"{folder} is not an output folder of omni_batch.")
        self._folder, self._seed, self._epoch = folder, seed, 0
        self._reader = _Parquet if job["output"]["format"] == "parquet" else _Arrow
        prefix = stage_prefix(job["output"]["prefix"], job["stages"][-1]["name"])
        parts = [f"{DATA}/{name}" for name in sorted(folder.sizes(DATA)) if PART_NAME.fullmatch(name)]
        if not parts:
            raise JobError(f"{folder} has no finished part yet.")
        schema = folder.load(parts[0], lambda file: self._reader(file, None).schema)
        for name in columns or ():
            if name not in schema.names:
                raise JobError(f"{folder} has no column {name!r}.{suggest(name, schema.names)}")
        self._columns = list(columns or schema.names)
        # An input column of 16-bit integers is just that, and an embedding's are bfloat16.
        self._bfloat16 = {
            stage_prefix(job["output"]["prefix"], stage["name"]) + name
            for stage in job["stages"]
            for name, embedding in stage["embeddings"].items()
            if embedding["dtype"] == "bfloat16"
        }
        flags = [name for name in (prefix + "error", prefix + "filtered") if name in schema.names]
        self._groups = [
            _Group(part, number, good)
            for part in parts
            for number, good in enumerate(folder.load(part, partial(self._good_rows, flags)))
        ]
        total = sum(len(group.good) for group in self._groups)
        self._rows = _share(range(total - total % ranks if drop_last else total), rank, ranks)

    def __len__(self) -> int:
        """This rank's rows."""
        return len(self._rows)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[Example]:
        """A worker takes a run of the rows in this epoch's order, and so reads few groups that others do."""
        worker = get_worker_info()
        mine = _share(self._rows, worker.id, worker.num_workers) if worker else self._rows
        first = 0
        for index in self._order(len(self._groups)):
            group = self._groups[index]
            start, stop = (max(end - first, 0) for end in (mine.start, mine.stop))
            first += len(group.good)
            if start < min(stop, len(group.good)):
                table = self._folder.load(group.part, partial(self._read, group.number))
                for row in group.good[self._order(len(group.good), index + 1)][start:stop].tolist():
                    yield {name: _value(table[name][row], name in self._bfloat16) for name in self._columns}

    @staticmethod
    def collate(examples: Sequence[Example]) -> Example:
        """Tensors are stacked, padded at the end with zeros or False. Other values come as lists."""
        batch = {name: [example[name] for example in examples] for name in examples[0]}
        return {name: _stacked(values) for name, values in batch.items()}

    def _order(self, count: int, stream: int = 0) -> np.ndarray:
        if self._seed is None:
            return np.arange(count)
        return np.random.default_rng([self._seed, self._epoch, stream]).permutation(count)

    def _read(self, number: int, file: BinaryIO) -> pa.Table:
        return self._reader(file, self._columns).read(number)

    def _good_rows(self, flags: list[str], file: BinaryIO) -> list[np.ndarray]:
        reader, found = self._reader(file, flags), []
        for table in map(reader.read, range(reader.count)):
            is_good = table[flags[0]].is_null().to_numpy()
            for name in flags[1:]:
                is_good = is_good & ~table[name].fill_null(False).to_numpy()
            found.append(np.flatnonzero(is_good).astype(np.int32))
        return found


class _Parquet:
    def __init__(self, file: BinaryIO, columns: list[str] | None) -> None:
        self._file, self._columns = pq.ParquetFile(file, pre_buffer=False), columns
        self.schema, self.count = self._file.schema_arrow, self._file.num_row_groups

    def read(self, number: int) -> pa.Table:
        return self._file.read_row_group(number, self._columns, use_threads=False)


class _Arrow:
    def __init__(self, file: BinaryIO, columns: list[str] | None) -> None:
        self.schema = pa.ipc.open_file(file).schema
        fields = [n for n, name in enumerate(self.schema.names) if columns is None or name in columns]
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        self._file = pa.ipc.open_file(file, options=options)
        self.count = self._file.num_record_batches

    def read(self, number: int) -> pa.Table:
        return pa.Table.from_batches([self._file.get_batch(number)])


def _share(rows: range, index: int, count: int) -> range:
    return rows[len(rows) * index // count : len(rows) * (index + 1) // count]


def _value(cell: pa.Scalar, is_bfloat16: bool) -> Any:
    """Numbers, and lists of them or of vectors, as a tensor. Integers are int64, as torch's losses need."""
    *lists, leaf = nested_types(cell.type)
    is_number = pa.types.is_integer(leaf) or pa.types.is_floating(leaf) or pa.types.is_boolean(leaf)
    if not cell.is_valid or not is_number or not all(isinstance(kind, LISTS) for kind in lists):
        return cell.as_py()
    values, shape = (cell.values, [len(cell.values)]) if lists else (pa.array([cell]), [])
    while isinstance(values.type, pa.FixedSizeListType):
        shape.append(values.type.list_size)
        values = values.flatten()
    if isinstance(values.type, LISTS):  # such as the unpooled outputs of several media items
        return [_value(item, is_bfloat16) for item in cell.values]
    if values.null_count:
        return cell.as_py()
    tensor = torch.tensor(values.to_numpy(zero_copy_only=False).reshape(shape))
    if is_bfloat16:
        return tensor.view(torch.bfloat16)
    return tensor.long() if pa.types.is_integer(leaf) else tensor


def _stacked(values: list[Any]) -> Any:
    if not all(isinstance(value, torch.Tensor) for value in values):
        return values
    return pad_sequence(values, batch_first=True) if values[0].ndim else torch.stack(values)
