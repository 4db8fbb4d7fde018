"""Before a stage's loop: commit the rows whose answers `run.reuse` holds."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from omni_batch.arrow.types import table_without_views
from omni_batch.columns.schema import stage_fields
from omni_batch.columns.table import Widths
from omni_batch.errors import RowError
from omni_batch.io.budget import Budget
from omni_batch.io.folder import Folder
from omni_batch.media.reservation import BoundedFetcher
from omni_batch.pipeline.feed import DEPTH, source_fetcher
from omni_batch.pipeline.order import MAX_CARRIED_BYTES, is_deterministic
from omni_batch.pipeline.read import lookahead_rows, read_inputs
from omni_batch.pipeline.results import output_table
from omni_batch.plan import Plan
from omni_batch.records import Media, Prompt
from omni_batch.reuse.index import NO_KEY, Index, as_hashes, as_keys
from omni_batch.reuse.sample_assignment import NO_COPY, Claims
from omni_batch.store.ledger import INDEX

_PARTS_IN_A_RUN = 64
_NOT_COPIED = ("filtered", "request_hash")

# One index serves all of a stage's ranges of rows, and goes when the plan does.
_indexes: WeakKeyDictionary[Folder, Index] = WeakKeyDictionary()


class _Hashed(NamedTuple):
    carried: pa.Table
    own_keys: np.ndarray
    keys: np.ndarray  # in the index, where an earlier release may have hashed a request differently
    is_sampled: np.ndarray


class Copier:
    def __init__(self, plan: Plan, number: int, budget: Budget) -> None:
        self._plan, self._number, self._hashing = plan, number, plan.hashing(number)
        if plan.folder not in _indexes or _indexes[plan.folder].stage != number:
            _indexes.pop(plan.folder, None)  # its memory is needed
            _indexes[plan.folder] = Index(plan.job, number)
        self.index = _indexes[plan.folder]
        self._claims = Claims(plan, number, self.index, self._sampled_keys)
        self._fetcher = BoundedFetcher(source_fetcher(plan).fetch, budget.fetched)
        self._known_otherwise: set[str] = set()  # requests to compute that the index has under another key

    def copy(self, pending: Iterable[np.ndarray], write: Callable[[pa.Table], None]) -> Iterator[int]:
        """Yields how many rows it has just written, often enough to show progress."""
        tables: list[pa.Table] = []
        entries: list[np.ndarray] = []
        rows = size = 0
        most_bytes = min(self._plan.job.run.lookahead_mb << 20, MAX_CARRIED_BYTES)
        for carried, found in self._found(pending) if len(self.index) else ():
            tables.append(carried)
            entries.append(found)
            rows, size = rows + len(found), size + carried.nbytes
            if rows >= lookahead_rows(self._plan) or size >= most_bytes:
                yield from self._write(tables, entries, write)
                tables, entries, rows, size = [], [], 0, 0
            yield 0
        if rows:
            yield from self._write(tables, entries, write)

    def seed_suffixes(self, digests: list[str]) -> list[str]:
        """A further row with a known request must not draw the very answer that another row was given."""
        # The answers in a folder that holds copies may have been drawn with the plan's digest already.
        suffix = f":{self._plan.digest}" + (f":{self.index.digest}" if self.index.holds_copies else "")
        slots = zip(digests, self.index.slots(as_keys(digests)).tolist(), strict=True)
        return [suffix if slot >= 0 or digest in self._known_otherwise else "" for digest, slot in slots]

    def _found(self, pending: Iterable[np.ndarray]) -> Iterator[tuple[pa.Table, np.ndarray]]:
        for run in _runs(pending):
            # The committed rows in between are hashed too, because they have claims.
            first, stop = int(run[0][0]), int(run[-1][-1]) + 1
            is_pending = np.zeros(stop - first, bool)
            for indices in run:
                is_pending[indices - first] = True
            for carried, own_keys, keys, is_sampled in self._hashed(range(first, stop)):
                start = carried[INDEX][0].as_py()
                copies = self._claims.copies(range(start, start + len(keys)), keys, is_sampled)
                self._known_otherwise.update(as_hashes(own_keys[(copies == NO_COPY) & (keys != own_keys)]))
                wanted = (copies != NO_COPY) & is_pending[start - first :][: len(keys)]
                if wanted.any():
                    entries = self.index.entries(keys[wanted], copies[wanted])
                    entries["key"] = own_keys[wanted]
                    yield table_without_views(carried).filter(wanted), entries

    def _write(
        self, tables: list[pa.Table], entries: list[np.ndarray], write: Callable[[pa.Table], None]
    ) -> Iterator[int]:
        """Each earlier part is read once for all these rows, however they were reordered."""
        job, stage = self._plan.job, self._plan.job.stages[self._number]
        prefix = job.prefix(stage)
        names = [field.name.removeprefix(prefix) for field in stage_fields(job, stage, Widths())]
        carried, found = pa.concat_tables(tables).combine_chunks(), np.concatenate(entries)
        for number in np.unique(found["part"]).tolist():
            part = self.index.read(number, [name for name in names if name not in _NOT_COPIED])
            places = np.flatnonzero(found["part"] == number)
            # One answer may serve any number of rows, so a table is kept to the size of the part.
            for some in np.array_split(places, -(-int(found["samples"][places].sum()) // len(part))):
                counts = found["samples"][some]
                samples = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
                answers = part.take(np.repeat(found["offset"][some], counts) + samples)
                hashes = pa.array(as_hashes(np.repeat(found["key"][some], counts)))
                fresh = {"filtered": pa.repeat(False, len(samples)), "request_hash": hashes}
                own = {prefix + name: fresh[name] if name in fresh else answers[name] for name in names}
                write(
                    output_table(
                        self._plan, self._number, carried.take(np.repeat(some, counts)), samples, own
                    )
                )
                yield len(some)

    def _sampled_keys(self, rows: range) -> Iterator[np.ndarray]:
        return (np.where(is_sampled, keys, NO_KEY) for *_, keys, is_sampled in self._hashed(rows))

    def _hashed(self, rows: range) -> Iterator[_Hashed]:
        stage, size = self._plan.job.stages[self._number], self._plan.part_rows
        every = (np.arange(start, min(start + size, rows.stop)) for start in rows[::size])
        for carried, prompts in read_inputs(self._plan, self._number, rows, every):
            fetched = self._fetched(prompts)
            prompts = [_with_media(prompt, fetched) for prompt in prompts]
            sampled = [isinstance(each, Prompt) and not is_deterministic(stage, each) for each in prompts]
            yield _Hashed(carried, *self.index.keys(prompts, self._hashing), np.array(sampled, bool))

    def _fetched(self, prompts: list[Prompt | RowError]) -> dict[Media, Media]:
        """Each item that can be read from its path or URL, with the digest of its content and no content."""

        def digested(media: Media) -> Media | None:
            with suppress(RowError):  # the loop meets it again, and makes the error row
                return self._fetcher.digested(media)
            return None

        wanted = {
            media
            for each in prompts
            if isinstance(each, Prompt)
            for media in each.media
            if media.content is None
        }
        pool = ThreadPoolExecutor(DEPTH, "fetch")
        try:
            return {
                media: found for media, found in zip(wanted, pool.map(digested, wanted), strict=True) if found
            }
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def _with_media(prompt: Prompt | RowError, fetched: dict[Media, Media]) -> Prompt | RowError:
    if isinstance(prompt, RowError) or not prompt.media:
        return prompt
    try:
        return replace(
            prompt, media=tuple(fetched[each] if each.content is None else each for each in prompt.media)
        )
    except KeyError:
        return RowError("read", "an item of its media cannot be read")


def _runs(pending: Iterable[np.ndarray]) -> Iterator[list[np.ndarray]]:
    """Parts with no gap between them are joined, since some sources are slow to open in the middle."""
    run: list[np.ndarray] = []
    for indices in pending:
        if run and (indices[0] != run[-1][-1] + 1 or len(run) == _PARTS_IN_A_RUN):
            yield run
            run = []
        run.append(indices)
    if run:
        yield run
