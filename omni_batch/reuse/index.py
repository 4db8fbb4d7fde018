"""Where in the earlier outputs each request's answers are. It holds hashes and positions only."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from blake3 import blake3
from fsspec.utils import get_protocol

from omni_batch.config import Job
from omni_batch.errors import JobError, RowError, RunError
from omni_batch.io.folder import Folder
from omni_batch.pipeline.order import is_deterministic, request_digest
from omni_batch.plan import result_identity
from omni_batch.plan.hashing import Hashing, StoredStage, version_1_stages
from omni_batch.plan.record import StoredPlan, read_plan
from omni_batch.plan.stored import StoredJob
from omni_batch.records import Prompt
from omni_batch.secrets import redacted_job
from omni_batch.store.layout import CLAIMS, EVERY_ROW, FORMAT_VERSION, PLAN, UPDATES
from omni_batch.store.parts import Part
from omni_batch.store.stage import Extent, Store
from omni_batch.store.tables import indices, run_positions

KEY = np.dtype("S16")
NO_KEY = b""  # of a row that has no request
# One request's answer: `samples` consecutive rows of a part.
ENTRY = np.dtype([("key", KEY), ("origin", "i4"), ("part", "i4"), ("offset", "i4"), ("samples", "i4")])


class Origin(NamedTuple):
    """One stage of an earlier output."""

    folder: int  # its place in run.reuse
    serves: bool  # whether the index's stage may reuse its answers
    hashing: Hashing
    store: Store
    is_own: bool  # it is the output folder that run.update is to replace, or lies within that


class Index:
    """For one stage. A slot stands for one request, and has as many copies as the request had rows."""

    def __init__(self, job: Job, stage: int) -> None:
        opened = [_open(job, url) for url in job.run.reuse]
        self.stage = stage
        self.holds_copies = any(
            record["job"]["run"]["reuse"] or each.sizes(CLAIMS) for each, record in opened
        )
        self._origins = list(_origins(job, stage, opened))
        self._parts = [(n, part) for n, origin in enumerate(self._origins) for part in _holdings(origin)]
        entries = np.concatenate([np.zeros(0, ENTRY), *map(self._entries_of, range(len(self._parts)))])
        self.digest = blake3(entries.view(np.uint8).data).hexdigest(16)
        self._entries = entries[np.argsort(entries["key"], kind="stable")]
        del entries
        self._keys, self._starts, self.copies, self._in_folder = _slots(self._entries, self._origins)

    def __len__(self) -> int:
        return len(self._keys)

    def keys(self, prompts: Sequence[Prompt | RowError], own: Hashing) -> tuple[np.ndarray, np.ndarray]:
        """Each prompt's key by `own`, and the key under which the earlier outputs hold most answers to it."""
        best = own_keys = _keys(prompts, own)
        for hashing in dict.fromkeys(origin.hashing for origin in self._origins if origin.hashing != own):
            keys = _keys(prompts, hashing)
            is_better = self._by_key(self._in_folder, keys) > self._by_key(self._in_folder, best)
            best = np.where(is_better, keys, best)
        return own_keys, best

    def slots(self, keys: np.ndarray) -> np.ndarray:
        """-1 for a request that has no answer."""
        if not len(self):
            return np.full(len(keys), -1)
        found = np.searchsorted(self._keys, keys).clip(max=len(self) - 1)
        return np.where(self._keys[found] == keys, found, -1)

    def copies_of(self, keys: np.ndarray) -> np.ndarray:
        return self._by_key(self.copies, keys)

    def entries(self, keys: np.ndarray, copies: np.ndarray) -> np.ndarray:
        return np.asarray(self._entries[self._starts[self.slots(keys)] + copies])

    def read(self, number: int, names: Sequence[str]) -> pa.Table:
        """Those of these columns that a part has, named here without the prefixes that they have there."""
        origin, part = self._parts[number]
        store = self._origins[origin].store
        stored = {store.columns.prefix + name: name for name in names}
        try:
            table = _read(store, part, list(stored))
        except FileNotFoundError as error:
            raise RunError(f"run.reuse: {error}") from None
        return pa.table({name: table[old] for old, name in stored.items() if old in table.column_names})

    def _by_key(self, counts: np.ndarray, keys: np.ndarray) -> np.ndarray:
        slots = self.slots(keys)
        return np.where(slots >= 0, counts[slots], 0) if len(self) else np.zeros(len(keys), int)

    def _entries_of(self, number: int) -> np.ndarray:
        origin, part = self._parts[number]
        store = self._origins[origin].store
        columns = store.columns
        name = columns.prefix + "request_hash"
        try:
            table = _read(store, part, [name])
            hashes = table[name]
        except (pa.ArrowException, KeyError, FileNotFoundError, RunError) as error:
            place = part.name if isinstance(part, Part) else part.segments[0].name
            raise JobError(f"run.reuse: cannot read {place}: {error}") from None
        if not len(table):
            return np.zeros(0, ENTRY)
        # A request's samples are together. Neighbouring branches may have made the very same request.
        runs = run_positions(
            indices(table), pc.dictionary_encode(hashes.fill_null("")).combine_chunks().indices.to_numpy()
        )
        branching = columns.branching
        offsets = np.flatnonzero((runs % branching.draws if branching.has_branches else runs) == 0)
        samples = np.diff(offsets, append=len(table))
        has_failed = np.logical_or.reduceat(table[columns.error].is_valid().to_numpy(), offsets)
        is_good = hashes.is_valid().to_numpy()[offsets] & ~has_failed
        entries = np.zeros(is_good.sum(), ENTRY)
        entries["key"] = as_keys(hashes.take(offsets[is_good]).to_pylist())
        entries["origin"], entries["part"] = origin, number
        entries["offset"], entries["samples"] = offsets[is_good], samples[is_good]
        return entries


def as_keys(hashes: Sequence[str]) -> np.ndarray:
    """An empty hash becomes NO_KEY."""
    return np.array(list(map(bytes.fromhex, hashes)), KEY)


def as_hashes(keys: np.ndarray) -> list[str]:
    return keys.tobytes().hex(" ", KEY.itemsize).split()


def count_reusable(job: Job, stage: int, prompts: Sequence[Prompt]) -> int:
    """How many rows with these prompts, their media fetched, would be copied."""
    if not job.run.reuse:
        return 0
    index, config = Index(job, stage), job.stages[stage]
    _, keys = index.keys(prompts, Hashing.of(result_identity(job, config)))
    is_sampled = np.array([not is_deterministic(config, prompt) for prompt in prompts], bool)
    drawn, rows = np.unique(keys[is_sampled], return_counts=True)  # such an answer serves one row
    return int(
        np.count_nonzero(index.copies_of(keys[~is_sampled])) + np.minimum(rows, index.copies_of(drawn)).sum()
    )


def check_reuse(job: Job) -> None:
    """Raise JobError unless each folder of `run.reuse` is another job's output."""
    for url in job.run.reuse:
        if _place(folder := _open(job, url)[0]) == _own_place(job):
            raise JobError(
                f"run.reuse: {folder} is also output.path. Set run.update=true in its place, or write the "
                "new output to another folder."
            )


def _open(job: Job, url: str) -> tuple[Folder, StoredPlan]:
    output = job.output
    options = output.storage_options if get_protocol(url) == get_protocol(output.path) else {}
    try:
        folder = Folder(url, options)
        record = read_plan(folder)
    except (JobError, RunError) as error:
        raise JobError(f"run.reuse: {str(error).removeprefix('output.path: ')}") from None
    if record is None:
        raise JobError(f"run.reuse: {folder} is not the output folder of a job: it has no {PLAN}.")
    if record["format_version"] != FORMAT_VERSION:
        raise JobError(f"run.reuse: the plan in {folder} is damaged, or from another release of omni_batch.")
    return folder, record


def _place(folder: Folder) -> str:
    return os.path.realpath(folder.local_path) if folder.local_path else folder.url


def _own_place(job: Job) -> str:
    return _place(Folder(job.output.path, job.output.storage_options))


def _keys(prompts: Sequence[Prompt | RowError], hashing: Hashing) -> np.ndarray:
    def digest(prompt: Prompt | RowError) -> str:
        try:
            return request_digest(prompt, hashing.salt)[0] if isinstance(prompt, Prompt) else ""
        except Exception:  # the loop meets it again, and makes the error row
            return ""

    return as_keys([digest(hashing.prepared(prompt)) for prompt in prompts])


def _origins(job: Job, number: int, opened: list[tuple[Folder, StoredPlan]]) -> Iterator[Origin]:
    """Every stage, since a hash says all that matters about the stage it came from."""
    identities = [result_identity(job, stage) for stage in job.stages]
    hashings = list(map(Hashing.of, identities))
    rivals = {
        n: stage for n, stage in enumerate(redacted_job(job)["stages"]) if hashings[n] == hashings[number]
    }
    own = _own_place(job)
    for place, (folder, record) in enumerate(opened):
        is_own = _place(folder) == own or _place(folder).startswith(f"{own}/{UPDATES}/")
        for position, stage in enumerate(record["job"]["stages"]):
            hashing = Hashing.of(identities[number], stage if version_1_stages(record) else None)
            serves = _successor(stage, position, rivals) == number
            yield Origin(place, serves, hashing, StoredJob(folder, record).store(position), is_own)


def _successor(earlier: StoredStage, position: int, rivals: dict[int, StoredStage]) -> int:
    """Stages that can make the same request must not share an answer, so an earlier stage serves just one."""

    def likeness(number: int) -> tuple[bool, bool, int]:
        stage = rivals[number]
        same_prompt = earlier["prompt"].items() <= stage["prompt"].items()
        return same_prompt, stage["name"] == earlier["name"], -abs(number - position)

    return max(rivals, key=likeness)


def _holdings(origin: Origin) -> Iterator[Part | Extent]:
    """A part that overlaps another would offer its answers twice.

    Another job may be writing its journal, so only an update reads one: its own, which it will delete.
    """
    store, covered = origin.store, 0
    for part in store.parts.starting_in(EVERY_ROW):
        if part.rows.start >= covered:
            covered = part.rows.stop
            yield part
    if origin.is_own:
        yield from (
            each for each in store.extents(range(store.shape.rows)) if each.segments and not each.part
        )


def _read(store: Store, part: Part | Extent, columns: Sequence[str]) -> pa.Table:
    return store.parts.read(part, columns) if isinstance(part, Part) else store.unsealed(part)


def _slots(entries: np.ndarray, origins: list[Origin]) -> tuple[np.ndarray, ...]:
    """The distinct keys; the start and length of the run of entries that serves each; its folder's count.

    One output may have been copied from another, so only the folder with the most copies of a key counts.
    Every stage picks the same folder, and there the longest run that is meant for it.
    """
    keys = entries["key"]
    new_key = _is_new(keys)
    starts = np.flatnonzero(new_key | _is_new(entries["origin"]))
    new_key, origin = new_key[starts], entries["origin"][starts]
    lengths = np.diff(starts, append=len(entries)).astype(np.int32)
    folders = np.array([each.folder for each in origins], np.int32)[origin]
    groups = np.cumsum(new_key | _is_new(folders))
    in_folder = np.bincount(groups, lengths).astype(np.int32)[groups]
    lengths *= np.array([each.serves for each in origins], bool)[origin]
    best = np.lexsort((-lengths, folders, -in_folder, np.cumsum(new_key)))[new_key]
    return keys[starts[best]], starts[best], lengths[best], in_folder[best]


def _is_new(values: np.ndarray) -> np.ndarray:
    is_new = np.ones(len(values), bool)
    is_new[1:] = values[1:] != values[:-1]
    return is_new
