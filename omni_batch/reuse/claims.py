"""Which copy of a request's earlier answers each row gets.

Rows that repeat a sampled request must not share an answer, so the k-th of them in the source gets the k-th
copy. That depends on the source alone, and so holds across resumes and shards.
"""

from collections.abc import Callable, Iterator

import numpy as np

from omni_batch.plan import Plan
from omni_batch.reuse.index import KEY, Index
from omni_batch.sinks.layout import STATE, span_name
from omni_batch.sinks.ledger import Ledger

NO_COPY = -1


class Claims:
    """`sampled_keys` yields the keys of the sampled requests among some rows."""

    def __init__(
        self, plan: Plan, stage: int, index: Index, sampled_keys: Callable[[range], Iterator[np.ndarray]]
    ) -> None:
        self._plan, self._stage, self._index, self._sampled_keys = plan, stage, index, sampled_keys
        self._taken = np.zeros(len(index), np.int64)
        self._counted = 0  # the rows before this one have had their turn
        self._is_blind = False

    def copies(self, rows: range, slots: np.ndarray, is_sampled: np.ndarray) -> np.ndarray:
        """A copy's number or NO_COPY for each of `rows`, which must come after those of earlier calls."""
        copies = np.where(slots >= 0, 0, NO_COPY)
        drawn = is_sampled & (slots >= 0)
        if drawn.any():
            self._count_up_to(rows.start)
            copies[drawn] = NO_COPY if self._is_blind else self._take(slots[drawn])
        if self._counted == rows.start:
            self._counted = rows.stop
        return copies

    def _take(self, slots: np.ndarray) -> np.ndarray:
        order = np.argsort(slots, kind="stable")
        ranks = np.empty_like(order)
        ranks[order] = np.arange(len(slots)) - np.searchsorted(slots[order], slots[order])
        ranks += self._taken[slots]
        np.add.at(self._taken, slots, 1)
        return np.where(ranks < self._index.copies[slots], ranks, NO_COPY)

    def _count_up_to(self, stop: int) -> None:
        size = self._plan.part_rows
        while self._counted < stop and not self._is_blind:
            rows = range(self._counted, min(stop, (self._counted // size + 1) * size))
            # Another shard may still be making these rows' prompts. A new answer is distinct in any case.
            self._is_blind = not all(Ledger(self._plan, n).is_complete(rows) for n in range(self._stage))
            if not self._is_blind:
                slots = self._index.slots(self._keys_of(rows))
                self._take(slots[slots >= 0])
                self._counted = rows.stop

    def _keys_of(self, rows: range) -> np.ndarray:
        """Kept in the output folder, so that many shards do not each hash all the rows before theirs."""
        name = f"{STATE}/reuse/{self._stage}/{span_name(rows)}"
        try:
            keys = self._plan.folder.read(name)
        except FileNotFoundError:
            keys = b"".join(each.tobytes() for each in self._sampled_keys(rows))
            self._plan.folder.write(name, keys)
        return np.frombuffer(keys, KEY)
