"""Before a stage's loop: commit the rows whose answers `run.reuse` holds."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from omni_batch.arrow.types import table_without_views
from omni_batch.columns.schema import answer_fields
from omni_batch.columns.table import Widths
from omni_batch.config.engine import whole_number
from omni_batch.errors import RowError
from omni_batch.io.budget import Budget
from omni_batch.io.folder import Folder
from omni_batch.media.reservation import BoundedFetcher
from omni_batch.pipeline.branches import BRANCHES, MAX_BRANCHES, branch_numbers, last_branches
from omni_batch.pipeline.feed import DEPTH
from omni_batch.pipeline.order import MAX_CARRIED_BYTES, is_deterministic, sampling_option
from omni_batch.pipeline.read import lookahead_rows, read_inputs, source_fetcher
from omni_batch.pipeline.row_writer import RowWriter
from omni_batch.plan import Plan
from omni_batch.records import Media, Prompt
from omni_batch.reuse.index import ENTRY, NO_KEY, Index, as_hashes, as_keys
from omni_batch.reuse.sample_assignment import NO_COPY, Claims, Count, as_requests
from omni_batch.store.tables import indices, run_positions

_PARTS_IN_A_RUN = 64
_NOT_COPIED = ("filtered", "request_hash")

# One index and one count serve all of a stage's ranges of rows, and go when the plan does.
_indexes: WeakKeyDictionary[Folder, tuple[Index, Count]] = WeakKeyDictionary()


class _Hashed(NamedTuple):
    carried: pa.Table
    own_keys: np.ndarray
    keys: np.ndarray  # in the index, where an earlier release may have hashed a request differently
    is_sampled: np.ndarray
    draws: np.ndarray


class Copier:
    def __init__(self, plan: Plan, number: int, budget: Budget, rows: RowWriter) -> None:
        self._plan, self._number, self._hashing, self._rows = plan, number, plan.hashing(number), rows
        if plan.folder not in _indexes or _indexes[plan.folder][0].stage != number:
            _indexes.pop(plan.folder, None)  # its memory is needed
            index = Index(plan.job, number)
            _indexes[plan.folder] = index, Count(index)
        self.index, count = _indexes[plan.folder]
        self._claims = Claims(plan, number, count, self._sampled)
        self._fetcher = BoundedFetcher(source_fetcher(plan).fetch, budget.fetched)
        self._known_otherwise: set[str] = set()  # requests to compute that the index has under another key
        # Ids and entries of the reusable branches of rows that also have branches to compute.
        self._later = np.zeros(0, np.int64), np.zeros(0, ENTRY)

    def copy(self, pending: Iterable[np.ndarray]) -> Iterator[int]:
        """Commit the rows that are fully reusable. Yields how many, often enough to show progress."""
        tables: list[pa.Table] = []
        entries: list[np.ndarray] = []
        later = [self._later]
        rows = size = 0
        most_bytes = min(self._plan.job.run.lookahead_mb << 20, MAX_CARRIED_BYTES)
        for carried, found in self._found(pending) if len(self.index) else ():
            if BRANCHES in carried.column_names:
                _, row_of, known = np.unique(indices(carried), return_inverse=True, return_counts=True)
                is_whole = known[row_of] == carried[BRANCHES].to_numpy()
                later.append((_ids(carried)[~is_whole], found[~is_whole]))
                carried, found = carried.filter(is_whole), found[is_whole]
            tables.append(carried)
            entries.append(found)
            rows, size = rows + len(found), size + carried.nbytes
            if rows >= lookahead_rows(self._plan) or size >= most_bytes:
                yield from self._write(tables, entries)
                tables, entries, rows, size = [], [], 0, 0
            yield 0
        if rows:
            yield from self._write(tables, entries)
        self._later = np.concatenate([ids for ids, _ in later]), np.concatenate([each for _, each in later])

    def copy_branches(
        self, carried: pa.Table, prompts: list[Prompt | RowError]
    ) -> tuple[pa.Table, list[Prompt | RowError], int]:
        """As the loop reads a row, copy its known branches. Returns the others, and a count for progress."""
        ids, entries = self._later
        if not len(ids):
            return carried, prompts, 0
        places = np.searchsorted(ids, _ids(carried)).clip(max=len(ids) - 1)
        is_known = ids[places] == _ids(carried)
        known = table_without_views(carried).filter(is_known)
        copied = sum(self._write([known], [entries[places[is_known]]]))
        return carried.filter(~is_known), list(compress(prompts, ~is_known)), copied

    def seed_suffixes(self, digests: list[str]) -> list[str]:
        """A further row with a known request must not draw the very answer that another row was given."""
        # The answers in a folder that holds copies may have been drawn with the plan's digest already.
        suffix = f":{self._plan.digest}" + (f":{self.index.digest}" if self.index.holds_copies else "")
        slots = zip(digests, self.index.slots(as_keys(digests)).tolist(), strict=True)
        return [suffix if slot >= 0 or digest in self._known_otherwise else "" for digest, slot in slots]

    def _found(self, pending: Iterable[np.ndarray]) -> Iterator[tuple[pa.Table, np.ndarray]]:
        for run in _runs(pending):
            # Committed rows in between are hashed too, since they count in the assignment of samples.
            first, stop = int(run[0][0]), int(run[-1][-1]) + 1
            is_pending = np.zeros(stop - first, bool)
            for each in run:
                is_pending[each - first] = True
            for carried, own_keys, keys, is_sampled, draws in self._hashed(range(first, stop)):
                copies = self._claims.copies(as_requests(_ids(carried), keys), is_sampled)
                self._known_otherwise.update(as_hashes(own_keys[(copies == NO_COPY) & (keys != own_keys)]))
                wanted = np.flatnonzero((copies != NO_COPY) & is_pending[indices(carried) - first])
                entries = self.index.entries(keys[wanted], copies[wanted])
                entries["key"] = own_keys[wanted]
                # Among branches, the index knows where a request's samples end only by the job's own `n`.
                is_whole = entries["samples"] == draws[wanted]
                if is_whole.any():
                    yield table_without_views(carried).take(wanted[is_whole]), entries[is_whole]

    def _write(self, tables: list[pa.Table], entries: list[np.ndarray]) -> Iterator[int]:
        """Each earlier part is read once for all these rows, however they were reordered."""
        job, stage = self._plan.job, self._plan.job.stages[self._number]
        prefix = job.prefix(stage)
        types = {each.name.removeprefix(prefix): each.type for each in answer_fields(job, stage, Widths())}
        carried, found = pa.concat_tables(tables).combine_chunks(), np.concatenate(entries)
        for number in np.unique(found["part"]).tolist():
            part = self.index.read(number, [name for name in types if name not in _NOT_COPIED])
            if "speech" in types and "speech" not in part.column_names:  # that job had no audio lines
                part = part.append_column("speech", pa.nulls(len(part), types["speech"]))
            places = np.flatnonzero(found["part"] == number)
            # One answer may serve any number of rows, so a table is kept to the size of the part.
            for some in np.array_split(places, -(-int(found["samples"][places].sum()) // len(part))):
                counts = found["samples"][some]
                samples = run_positions(np.repeat(some, counts))
                answers = part.take(np.repeat(found["offset"][some], counts) + samples)
                hashes = pa.array(as_hashes(np.repeat(found["key"][some], counts)))
                fresh = {"filtered": pa.repeat(False, len(samples)), "request_hash": hashes}
                own = {prefix + name: fresh[name] if name in fresh else answers[name] for name in types}
                self._rows.add(carried.take(np.repeat(some, counts)), samples, own, is_copy=True)
                yield len(last_branches(carried, some.tolist()))

    def _sampled(self, rows: range) -> Iterator[np.ndarray]:
        for carried, _, keys, is_sampled, _ in self._hashed(rows):
            yield as_requests(_ids(carried), np.where(is_sampled, keys, NO_KEY))

    def _hashed(self, rows: range) -> Iterator[_Hashed]:
        stage, size = self._plan.job.stages[self._number], self._plan.part_rows
        every = (np.arange(start, min(start + size, rows.stop)) for start in rows[::size])
        for carried, prompts in read_inputs(self._plan, self._number, rows, every):
            fetched = self._fetched(prompts)
            prompts = [_with_media(prompt, fetched) for prompt in prompts]
            sampled = [isinstance(each, Prompt) and not is_deterministic(stage, each) for each in prompts]
            draws = [whole_number(sampling_option(stage, each, "n"), 1) for each in prompts]
            yield _Hashed(
                carried, *self.index.keys(prompts, self._hashing), np.array(sampled, bool), np.array(draws)
            )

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


def _ids(carried: pa.Table) -> np.ndarray:
    return np.asarray(indices(carried) * MAX_BRANCHES + branch_numbers(carried))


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
    for index in pending:
        if run and (index[0] != run[-1][-1] + 1 or len(run) == _PARTS_IN_A_RUN):
            yield run
            run = []
        run.append(index)
    if run:
        yield run
