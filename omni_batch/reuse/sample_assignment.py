"""Which copy of a request's earlier answers each row gets.

Rows that repeat a sampled request must not share an answer, so the k-th of them in the source gets the k-th
copy. A row's request can change between runs, as when a missing file turns up, so the requests are counted
from a record in the output folder. It is a chain of files, each named by its first row and written once, and
so all resumes and shards count alike. A row whose request is not the recorded one gets no copy.
"""

import logging
from collections.abc import Callable, Iterator

import numpy as np

from omni_batch.pipeline.branches import MAX_BRANCHES
from omni_batch.plan import Plan
from omni_batch.reuse.index import KEY, NO_KEY, Index
from omni_batch.store.layout import CLAIMS
from omni_batch.store.tables import run_positions

NO_COPY = -1
# The id is the row's index times MAX_BRANCHES, plus the branch's number.
REQUEST = np.dtype([("id", "<i8"), ("key", KEY)])

log = logging.getLogger(__name__)


class Count:
    """How far the record has been counted. It outlives a range of rows, so that the next goes on from it."""

    def __init__(self, index: Index) -> None:
        self.index = index
        self.restart()

    def restart(self) -> None:
        self._taken = np.zeros(len(self.index), np.int64)
        # The file last counted: its rows, their requests, and the copies that those get.
        self.rows, self.requests, self.copies = range(0), np.zeros(0, REQUEST), np.zeros(0, np.int64)

    def add(self, requests: np.ndarray) -> None:
        """Count the next file."""
        slots = self.index.slots(requests["key"])
        order = np.flatnonzero(slots >= 0)
        order = order[np.argsort(slots[order], kind="stable")]
        slots = slots[order]
        ranks = self._taken[slots] + run_positions(slots)
        np.add.at(self._taken, slots, 1)
        self.rows, self.requests, self.copies = _rows_of(requests), requests, np.full(len(requests), NO_COPY)
        self.copies[order] = np.where(ranks < self.index.copies[slots], ranks, NO_COPY)


class Claims:
    """`sampled` yields the REQUESTs of some rows, each with NO_KEY unless it is sampled."""

    def __init__(
        self, plan: Plan, stage: int, count: Count, sampled: Callable[[range], Iterator[np.ndarray]]
    ) -> None:
        self._plan, self._stage, self._index, self._sampled = plan, stage, count.index, sampled
        self._count = count
        self._has_branches = plan.job.branching(stage).has_branches
        self._is_blind = False
        self._has_claimed = False

    def copies(self, requests: np.ndarray, is_sampled: np.ndarray) -> np.ndarray:
        """A copy's number or NO_COPY for each request of some rows, which follow those of earlier calls."""
        rows, count = _rows_of(requests), self._count
        if rows.start < count.rows.start:  # a lost replica's rows may come after later ones
            count.restart()
        is_held = self._index.copies_of(requests["key"]) > 0
        copies = np.where(is_held & ~is_sampled, 0, NO_COPY)
        is_wanted = (is_held & is_sampled).any()
        if is_wanted and not self._has_claimed:
            self._claim_index()
        # Rows that follow on from the record are added to it now, to spare hashing them again.
        if not is_wanted and not (is_sampled.any() and rows.start <= count.rows.stop):
            return copies
        requests = as_requests(requests["id"], np.where(is_sampled, requests["key"], NO_KEY))
        while not self._is_blind:
            _, here, there = np.intersect1d(requests["id"], count.requests["id"], True, return_indices=True)
            agree = is_sampled[here] & (requests["key"][here] == count.requests["key"][there])
            copies[here[agree]] = count.copies[there[agree]]
            if count.rows.stop >= rows.stop:
                break
            self._count_next(rows, requests)
        return copies

    def _claim_index(self) -> None:
        """Record which index is used. Another would number the copies differently, and could repeat one."""
        self._plan.folder.create(_index_file(self._stage), self._index.digest.encode())
        self._has_claimed = True
        if claimed_index(self._plan, self._stage) != self._index.digest:
            self._is_blind = True
            log.warning("run.reuse: the folders changed in mid-job, so sampled rows are computed afresh.")

    def _count_next(self, rows: range, requests: np.ndarray) -> None:
        start, folder = self._count.rows.stop, self._plan.folder
        name = f"{CLAIMS}/{self._stage}/{start:012}"
        try:
            recorded = folder.read(name)
        except FileNotFoundError:
            found = (
                [requests[requests["id"] >= start * MAX_BRANCHES]]
                if start in rows
                else self._hashed(start, rows.start)
            )
            # With one request a row, the ids are implied by position.
            recorded = b"".join((each if self._has_branches else each["key"]).tobytes() for each in found)
            if recorded and not folder.create(name, recorded):
                recorded = folder.read(name)
        if not recorded:
            self._is_blind = True
        elif self._has_branches:
            self._count.add(np.frombuffer(recorded, REQUEST))
        else:
            keys = np.frombuffer(recorded, KEY)
            self._count.add(as_requests((start + np.arange(len(keys))) * MAX_BRANCHES, keys))

    def _hashed(self, start: int, stop: int) -> list[np.ndarray]:
        """The requests of some rows from `start`. None while another shard is still making their prompts."""
        size = self._plan.part_rows
        rows = range(start, min(stop, (start // size + 1) * size))
        if not all(self._plan.ledger(number).is_complete(rows) for number in range(self._stage)):
            return []
        return list(self._sampled(rows))


def as_requests(ids: np.ndarray, keys: np.ndarray) -> np.ndarray:
    requests = np.zeros(len(ids), REQUEST)
    requests["id"], requests["key"] = ids, keys
    return requests


def _rows_of(requests: np.ndarray) -> range:
    return range(requests["id"][0] // MAX_BRANCHES, requests["id"][-1] // MAX_BRANCHES + 1)


def claimed_index(plan: Plan, stage: int) -> str | None:
    """The digest of the index that this stage's sampled rows are copied from, if any are."""
    try:
        return plan.folder.read(_index_file(stage)).decode()
    except FileNotFoundError:
        return None


def _index_file(stage: int) -> str:
    return f"{CLAIMS}/{stage}/index"
