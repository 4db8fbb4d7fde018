"""Cutting a stage's rows into the ranges that replicas take."""

import time
from collections import deque

import numpy as np

from omni_batch.hardware import engine_runs_on_cpu
from omni_batch.plan import Plan

# An engine runs dry at the end of each unit, which costs about the time of its slowest row.
UNIT_S = 600
# Several full batches: vLLM runs up to 1,024 rows at once on a large GPU.
FEWEST_GPU_ROWS = 8192
FEWEST_CPU_ROWS = 1024


class Units:
    """They cover the rows without gaps, and are sized by the rows in them that are still to compute."""

    def __init__(self, plan: Plan, stage: int, rows: range, replicas: int) -> None:
        ledger, retry = plan.ledger(stage), plan.job.run.retry_errors
        self.committed = ledger.progress(rows)
        self._left = rows_to_compute(plan, stage, rows)
        self._rest, self._replicas, self._fixed = rows, replicas, plan.job.cluster.unit_rows
        fewest = FEWEST_CPU_ROWS if engine_runs_on_cpu() else FEWEST_GPU_ROWS
        # A whole number of rounds, so that a short job does not end with most replicas idle.
        rounds = max(self._left // (replicas * fewest), 1)
        self._fewest = max(-(-self._left // (replicas * rounds)), 1)
        self._pending = ledger.pending(rows, retry)
        self._indices = np.zeros(0, np.int64)
        self._returned: deque[tuple[float, range]] = deque()

    def __bool__(self) -> bool:
        return bool(self._rest or self._returned)

    def take(self, rows_per_s: float) -> range | None:
        """The next unit for a replica of this speed, if one is to be had now."""
        if self._returned and self._returned[0][0] <= time.monotonic():
            return self._returned.popleft()[1]
        if not self._rest:
            return None
        # Half of a fair share at most, so that units shrink towards the end and replicas finish together.
        timely = min(int(rows_per_s * UNIT_S), self._left // (2 * self._replicas))
        size = self._fixed or max(timely, self._fewest)
        if self._left < size * 1.25:  # what would remain is too little for a unit
            stop, self._left = self._rest.stop, 0
        else:
            stop, self._left = self._skip(size), self._left - size
        unit, self._rest = range(self._rest.start, stop), range(stop, self._rest.stop)
        return unit

    def put_back(self, unit: range, delay_s: float = 0) -> None:
        self._returned.append((time.monotonic() + delay_s, unit))

    def _skip(self, count: int) -> int:
        """The index of the pending row that follows the next `count`."""
        while len(self._indices) <= count:
            count -= len(self._indices)
            if (indices := next(self._pending, None)) is None:
                return self._rest.stop
            self._indices = indices
        self._indices = self._indices[count:]
        return int(self._indices[0])


def rows_to_compute(plan: Plan, stage: int, rows: range) -> int:
    ledger, retry = plan.ledger(stage), plan.job.run.retry_errors
    committed = ledger.progress(rows)
    left = len(rows) - committed.rows + (committed.errors if retry else 0)
    return left or sum(map(len, ledger.pending(rows, retry)))  # progress may count a row twice
