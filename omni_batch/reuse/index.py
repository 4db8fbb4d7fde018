"""Where in the earlier outputs each request's answers are. It holds hashes and positions only."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from fsspec.utils import get_protocol

from omni_batch.config import Job
from omni_batch.errors import JobError, RunError
from omni_batch.plan.make import Record, read_plan
from omni_batch.records import Prompt
from omni_batch.schedule import is_deterministic
from omni_batch.sinks.folder import Folder
from omni_batch.sinks.layout import DATA, EVERY_ROW, FORMAT_VERSION, PLAN, STAGES
from omni_batch.sinks.parts import Part, Parts
from omni_batch.sinks.tables import Columns, failed_rows, indices

KEY = np.dtype("S16")
# One input row's answer: `samples` consecutive rows of a part.
ENTRY = np.dtype([("key", KEY), ("origin", "i4"), ("part", "i4"), ("offset", "i4"), ("samples", "i4")])


class EarlierPart(NamedTuple):
    origin: int  # numbers the stages of all the earlier outputs
    parts: Parts
    part: Part
    columns: Columns


class Index:
    """A slot stands for one request, and has as many copies as the request had rows."""

    def __init__(self, job: Job) -> None:
        self._parts = list(_earlier_parts(job))
        entries = np.concatenate([np.zeros(0, ENTRY), *map(self._entries_of, range(len(self._parts)))])
        self._entries = entries[np.argsort(entries["key"], kind="stable")]
        del entries
        self._keys, self._starts, self.copies = _slots(self._entries)

    def __len__(self) -> int:
        return len(self._keys)

    def slots(self, keys: np.ndarray) -> np.ndarray:
        """-1 for a request that has no answer."""
        if not len(self):
            return np.full(len(keys), -1)
        found = np.searchsorted(self._keys, keys).clip(max=len(self) - 1)
        return np.where(self._keys[found] == keys, found, -1)

    def entries(self, slots: np.ndarray, copies: np.ndarray) -> np.ndarray:
        return np.asarray(self._entries[self._starts[slots] + copies])

    def read(self, number: int, names: Sequence[str]) -> pa.Table:
        """Columns of a part, named here without the prefixes that they have there."""
        _, parts, part, columns = self._parts[number]
        stored = [columns.prefix + name for name in names]
        try:
            return parts.read(part, stored).select(stored).rename_columns(names)
        except FileNotFoundError as error:
            raise RunError(f"run.reuse: {error}") from None

    def _entries_of(self, number: int) -> np.ndarray:
        origin, parts, part, columns = self._parts[number]
        name = columns.prefix + "request_hash"
        try:
            table = parts.read(part, [name])
            hashes = table[name]
        except (pa.ArrowException, KeyError, FileNotFoundError, RunError) as error:
            raise JobError(f"run.reuse: cannot read {part.name}: {error}") from None
        rows, offsets, samples = np.unique(indices(table), return_index=True, return_counts=True)
        is_good = hashes.is_valid().to_numpy()[offsets] & ~np.isin(rows, failed_rows(table, columns.error))
        entries = np.zeros(is_good.sum(), ENTRY)
        entries["key"] = as_keys(hashes.take(offsets[is_good]).to_pylist())
        entries["origin"], entries["part"] = origin, number
        entries["offset"], entries["samples"] = offsets[is_good], samples[is_good]
        return entries


def as_keys(hashes: Sequence[str]) -> np.ndarray:
    return np.frombuffer(bytes.fromhex("".join(hashes)), KEY)


def count_reusable(job: Job, stage: int, hashes: Sequence[str]) -> int:
    """How many rows with these request hashes would be copied. A sampled answer serves one row."""
    if not job.run.reuse:
        return 0
    index = Index(job)
    slots = index.slots(as_keys(hashes))
    found, rows = np.unique(slots[slots >= 0], return_counts=True)
    if is_deterministic(job.stages[stage], Prompt()):
        return int(rows.sum())
    return int(np.minimum(rows, index.copies[found]).sum())


def check_reuse(job: Job) -> None:
    """Raise JobError unless each folder of `run.reuse` is another job's output."""
    for url in job.run.reuse:
        _open(job, url)


def _open(job: Job, url: str) -> tuple[Folder, Record]:
    output = job.output
    options = output.storage_options if get_protocol(url) == get_protocol(output.path) else {}
    try:
        folder = Folder(url, options)
        record = read_plan(folder)
    except (JobError, RunError) as error:
        raise JobError(f"run.reuse: {str(error).removeprefix('output.path: ')}") from None
    if _place(folder) == _place(Folder(output.path, output.storage_options)):
        raise JobError(f"run.reuse: {folder} is also output.path. Write the new output to another folder.")
    if record is None:
        raise JobError(f"run.reuse: {folder} is not the output folder of a job: it has no {PLAN}.")
    if record["format_version"] != FORMAT_VERSION:
        raise JobError(f"run.reuse: the plan in {folder} is damaged, or from another release of omni_batch.")
    return folder, record


def _place(folder: Folder) -> str:
    return os.path.realpath(folder.local_path) if folder.local_path else folder.url


def _earlier_parts(job: Job) -> Iterator[EarlierPart]:
    """Of every stage, since a hash says all that matters about the stage it came from."""
    origin = 0
    for url in job.run.reuse:
        folder, record = _open(job, url)
        output, stages = record["job"]["output"], record["job"]["stages"]
        for number, stage in enumerate(stages):
            state, name = f"{STAGES}/{number}", f"{stage['name']}_" if stage["name"] else ""
            is_last = number == len(stages) - 1
            directory, format = (DATA, output["format"]) if is_last else (f"{state}/parts", "arrow")
            columns = Columns(output["prefix"] + name, output["prefix"] + "sample")
            parts = Parts(folder, directory, f"{state}/tallies", format, columns)
            covered = 0
            for part in parts.starting_in(EVERY_ROW):
                if part.rows.start >= covered:  # one that overlaps another would offer its answers twice
                    covered = part.rows.stop
                    yield EarlierPart(origin, parts, part, columns)
            origin += 1


def _slots(entries: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct keys, with the start and length of the run of entries that each is served from.

    One output may have been copied from another, so only the origin with the most copies of a key counts.
    """
    keys, origins = entries["key"], entries["origin"]
    new_key, new_origin = np.ones((2, len(entries)), bool)
    new_key[1:], new_origin[1:] = keys[1:] != keys[:-1], origins[1:] != origins[:-1]
    starts = np.flatnonzero(new_key | new_origin)
    lengths = np.diff(starts, append=len(entries))
    best = np.lexsort((-lengths, np.cumsum(new_key[starts])))[new_key[starts]]
    return keys[starts[best]], starts[best], lengths[best]
