"""Bringing together rows that share work but lie further apart than the lookahead.

A background pass over the pending rows spills the *followers*: those whose key was seen before, other than
in the row just before. The main read goes in source order, and each row that it meets *leads* the followers
with its key, which are pulled forward and skipped later. Whatever the survey misses is read in its own place.
"""

import logging
import math
import threading
import time
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from omni_batch.errors import RunError
from omni_batch.pipeline.keys import Keys
from omni_batch.pipeline.order import ROW_OVERHEAD_BYTES, is_deterministic
from omni_batch.pipeline.read import ERROR, StageReader
from omni_batch.pipeline.spill import Run, Spill
from omni_batch.records import Prompt
from omni_batch.store.tables import indices

LEADER = "__leader"

SAMPLE_ROWS = 256
RUN_ROWS, RUN_BYTES = 1 << 18, 32 << 20
CLAIM_ROWS = 8192
# Each part that rows are pulled from gets a journal file at each commit.
REACH_PARTS = 1024
# Enough to survey a small source, even where the engine is loaded already.
HEAD_START_S = 1.0
_CLOSE_TIMEOUT_S = 1.0
_FILTER_BITS_A_ROW, _MAX_FILTER_BITS = 32, 1 << 29

log = logging.getLogger(__name__)


class Claim(NamedTuple):
    """Rows to read in their own place, and the rows that go with them, in the order of their `LEADER`."""

    leaders: np.ndarray
    followers: pa.Table | None = None

    @property
    def num_rows(self) -> int:
        return len(self.leaders) + len(self.followers or ())


class Survey:
    """Given the number of pending rows as `count`, it ends at once if they evidently fit in the lookahead."""

    def __init__(
        self,
        reader: StageReader,
        rows: range,
        pending: Iterable[np.ndarray],
        count: float = math.inf,
        readers: int = 1,
    ) -> None:
        self.done = threading.Event()
        self._reader, self._rows, self._count = reader, rows, count
        run = reader.plan.job.run
        self._lookahead_bytes = run.lookahead_mb << 20
        self._run_bytes = min(RUN_BYTES, self._lookahead_bytes // 4)
        self._most_behind = readers * max(run.lookahead_rows, CLAIM_ROWS)
        self._spill: Spill | None = None
        self._taken = _Bits(len(rows))
        self._surveyed = self._claimed = rows.start  # the first rows that have not been
        self._stride = CLAIM_ROWS  # rows to look up at once; few, where each has many followers
        self._started, self._closed = time.monotonic(), False
        threading.Thread(target=self._work, args=[pending], daemon=True, name="survey").start()

    @property
    def age_s(self) -> float:
        return time.monotonic() - self._started

    @property
    def has_had_head_start(self) -> bool:
        return self.done.is_set() or self.age_s > HEAD_START_S

    def untaken(self, index: np.ndarray) -> np.ndarray:
        return index[~self._taken.get(index - self._rows.start)] if self._spill else index

    def take(self, index: np.ndarray) -> None:
        self._taken.set(index - self._rows.start)

    def claim(self, index: np.ndarray, most_rows: int = CLAIM_ROWS) -> Claim:
        """The first of these untaken rows, with followers up to about `most_rows` in all. Calls go in order.

        What is left of a larger group is led by the next of its own rows.
        """
        index, spill, surveyed = index[:most_rows], self._spill, self._surveyed
        reach = int(index[0]) + REACH_PARTS * self._reader.plan.part_rows
        runs = (
            [run for run in spill.runs if index[0] < run.rows.stop and run.rows.start < reach]
            if spill
            else []
        )
        claim = Claim(index)
        if spill and runs and index[0] < surveyed:
            most_rows = max(min(most_rows, int(self._run_bytes / spill.row_bytes)), 1)
            claim = self._with_followers(
                spill, runs, index[index < surveyed][: self._stride], most_rows, reach
            )
        self._claimed = int(claim.leaders[-1]) + 1
        return claim

    def close(self) -> None:
        self._closed = True
        self.done.wait(_CLOSE_TIMEOUT_S)  # a thread that is inside Arrow when Python exits can abort it
        self._spill = None

    def _with_followers(
        self, spill: Spill, runs: list[Run], index: np.ndarray, most_rows: int, reach: int
    ) -> Claim:
        keys = spill.keys(index)
        high, firsts = np.unique(keys[:, 0], return_index=True)
        sizes = np.ones(len(index), np.int64)
        for run in runs:
            sizes[firsts] += np.searchsorted(run.high, high, "right") - np.searchsorted(run.high, high)
            spill.unload()
        # The rows after a leader that add no followers go with it, however many it has.
        too_many = np.flatnonzero((np.cumsum(sizes) > most_rows) & (sizes > 1))
        count = int(next(iter(too_many[too_many > 0]), len(index)))
        self._stride = 2 * count if count < len(index) else max(2 * count, self._stride)
        high, firsts = high[firsts < count], firsts[firsts < count]
        tables = []
        for run in runs:
            starts = np.searchsorted(run.high, high)
            counts = np.searchsorted(run.high, high, "right") - starts
            places = np.repeat(starts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
            leaders, found = np.repeat(firsts, counts), run.indices[places]
            is_free = (found > index[leaders]) & (found < reach) & ~self._taken.get(found - self._rows.start)
            wanted = np.flatnonzero(is_free & (run.low[places] == keys[leaders, 1]))[:most_rows]
            if len(wanted):
                self.take(found[wanted])
                tables.append(run.table.take(places[wanted]).append_column(LEADER, [index[leaders[wanted]]]))
            spill.unload()
            if not (most_rows := most_rows - len(wanted)):
                break
        return Claim(
            self.untaken(index[:count]), pa.concat_tables(tables).sort_by(LEADER) if tables else None
        )

    def _work(self, pending: Iterable[np.ndarray]) -> None:
        try:
            tables = self._reader.tables(self._rows, pending)
            sample = _first(tables, self._run_bytes)
            if sample and (keys := self._guess(pa.concat_tables(sample))):
                self._spill_followers(keys, chain(_emptying(sample), tables))
        except RunError:
            pass  # the main read meets it too, and reports it
        except Exception as error:
            log.warning(f"From row {self._surveyed:,} on, only rows within the lookahead share work: {error}")
        finally:
            self.done.set()

    def _guess(self, sample: pa.Table) -> Keys | None:
        stage = self._reader.stage
        # A block holds a text three times: as a prompt, as what that is sorted by, and as a kept column.
        size = self._count * (3 * sample.nbytes / len(sample) + ROW_OVERHEAD_BYTES)
        if self._count <= self._reader.lookahead_rows and size < self._lookahead_bytes / 2:
            return None
        if 0 < sample[ERROR].null_count < len(sample):
            sample = sample.filter(sample[ERROR].is_null())
        merges = is_deterministic(stage, Prompt()) or bool(
            stage.prompt.per_row.sampling or stage.prompt.request
        )
        return Keys.guess(sample.slice(0, 4 * SAMPLE_ROWS), self._reader.prompt_columns, stage.prompt, merges)

    def _spill_followers(self, keys_of: Keys, tables: Iterator[pa.Table]) -> None:
        self._spill = spill = Spill(self._rows)
        seen = _Seen(len(self._rows))
        waiting: list[tuple[pa.Table, np.ndarray]] = []
        rows = size = 0
        due_s = 1.0

        def add_run() -> None:
            if waiting:
                found, keys = zip(*_emptying(waiting), strict=True)
                spill.add_run(pa.concat_tables(found), np.concatenate(keys))

        try:
            for table in tables:
                # Once the engines are past it, a survey only slows their reading.
                if self._closed or self._claimed - self._surveyed > self._most_behind:
                    return
                index, keys = indices(table), keys_of(table)
                keys[table[ERROR].is_valid().to_numpy()] = 0
                spill.write_keys(index, keys)
                self._surveyed = int(index[-1]) + 1
                if (follows := seen.followers(keys[:, 0]) & (index >= self._claimed)).any():
                    waiting.append((keys_of.without_shared(table).filter(follows), keys[follows]))
                    rows, size = rows + len(waiting[-1][0]), size + waiting[-1][0].nbytes
                # Early runs are short, so that the first leaders find some followers.
                if rows >= RUN_ROWS or size >= self._run_bytes or self.age_s > due_s:
                    add_run()
                    rows, size, due_s = 0, 0, 1.25 * self.age_s
            add_run()
        finally:
            spill.end_writing()


class _Bits:
    def __init__(self, count: int) -> None:
        self._bytes = np.zeros(count // 8 + 1, np.uint8)

    def get(self, places: np.ndarray) -> np.ndarray:
        return np.asarray(self._bytes[places >> 3] >> (places & 7) & 1, bool)

    def set(self, places: np.ndarray) -> None:
        np.bitwise_or.at(self._bytes, places >> 3, (1 << (places & 7)).astype(np.uint8))


class _Seen:
    """A Bloom filter of keys. A row that it wrongly takes for a follower is spilled, and never pulled."""

    def __init__(self, rows: int) -> None:
        self._size = min(_FILTER_BITS_A_ROW * rows + 1024, _MAX_FILTER_BITS) | 1
        self._bits = _Bits(self._size)
        self._last_key, self._last_follows = np.uint64(0), False

    def followers(self, keys: np.ndarray) -> np.ndarray:
        """Which of the next rows are followers. Neighbours with one key all are, or none."""
        probes = np.stack([(keys >> shift) % self._size for shift in (0, 11, 22, 32)]).astype(np.int64)
        is_first = np.zeros(len(keys), bool)
        is_first[np.unique(keys, return_index=True)[1]] = True
        is_known = self._bits.get(probes).all(axis=0) | ~is_first
        self._bits.set(probes.ravel())
        starts = keys != np.append(self._last_key, keys[:-1])
        follows = np.append(self._last_follows, is_known[starts])[np.cumsum(starts)] & (keys != 0)
        self._last_key, self._last_follows = keys[-1], follows[-1]
        return np.asarray(follows)


def _first(tables: Iterator[pa.Table], most_bytes: int) -> list[pa.Table]:
    sample: list[pa.Table] = []
    for table in tables:
        sample.append(table)
        if sum(map(len, sample)) >= SAMPLE_ROWS or sum(each.nbytes for each in sample) >= most_bytes:
            break
    return sample


def _emptying[T](items: list[T]) -> Iterator[T]:
    while items:
        yield items.pop(0)
