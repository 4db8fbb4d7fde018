"""Cutting a stage's rows into the units that replicas take."""

import math
import time

import numpy as np
import pyarrow as pa

from omni_batch.hardware import engine_runs_on_cpu
from omni_batch.pipeline.read import StageReader
from omni_batch.pipeline.survey import CLAIM_ROWS, Claim, Survey
from omni_batch.plan import Plan
from omni_batch.runner.fail_fast import FEWEST_ROWS
from omni_batch.runner.open_units import Unit

# Parts end where units do, so units are long.
UNIT_S = 600
# A full batch: vLLM runs up to 1,024 rows at once on a large GPU.
FEWEST_GPU_ROWS = 1024
FEWEST_CPU_ROWS = 128
# The first units, before a replica's speed is known, are this many times that.
FIRST_BATCHES = 8
# A unit whose range reaches this many times its size ends at the part's end, to spread out the sealing.
MOST_SPANNED = 16


class Units:
    """They cover the rows without gaps, and are sized by the rows that they have to compute.

    One survey serves all replicas: a unit comes with its rows' followers, from anywhere further on. A unit
    that lacks such rows, or whose replica was lost, is *swept* once the units before it have committed their
    followers: given out again, to have what is missing computed and its parts sealed.
    """

    def __init__(self, plan: Plan, stage: int, rows: range, replicas: int) -> None:
        run = plan.job.run
        ledger, retry = plan.ledger(stage), run.retry_errors
        self.committed = ledger.progress(rows)
        self._stage, self._start, self._left = stage, rows.start, rows_to_compute(plan, stage, rows)
        self._rest, self._replicas, self._fixed = rows, replicas, plan.job.cluster.unit_rows
        fewest = FEWEST_CPU_ROWS if engine_runs_on_cpu() else FEWEST_GPU_ROWS
        self._fewest = max(min(fewest, -(-self._left // replicas)), 1)
        self._most_bytes = (run.lookahead_mb << 20) // 4
        self._pending = ledger.pending(rows, retry)
        self._indices = np.zeros(0, np.int64)
        # Which rows can be reused only a replica finds out, and a sweep would retry rows a second time.
        self._survey = None
        if not run.reuse and not retry:
            reader = StageReader(plan, stage)
            self._survey = Survey(reader, rows, ledger.pending(rows), readers=2 * replicas)
        self._with_followers: set[range] = set()  # of the units that are out
        self._with_gaps: set[range] = set()
        self._to_sweep: dict[range, float] = {}  # the earliest time for each

    def __bool__(self) -> bool:
        return bool(self._rest or self._to_sweep)

    def take(self, rows_per_s: float) -> Unit | None:
        """The next unit for a replica of this speed, if one is to be had now."""
        while not (unit := self._sweep()) and self._rest:
            if self._survey and not self._survey.has_had_head_start:
                return None
            unit = self._cut(self._size(rows_per_s))
            if not unit.claim or unit.claim.num_rows:
                return unit
            self.put_back(unit.rows)
        return unit

    def end(self, rows: range) -> None:
        self._with_followers.discard(rows)
        if rows in self._with_gaps:
            self.put_back(rows)

    def put_back(self, rows: range, delay_s: float = 0) -> None:
        self._with_followers.discard(rows)
        self._with_gaps.discard(rows)
        self._to_sweep[rows] = time.monotonic() + delay_s

    def close(self) -> None:
        if self._survey:
            self._survey.close()

    def _sweep(self) -> Unit | None:
        settled = min((rows.start for rows in self._with_followers), default=math.inf)
        for rows, due in self._to_sweep.items():
            if rows.start < settled and due <= time.monotonic():
                del self._to_sweep[rows]
                return Unit(self._stage, rows)
        return None

    def _size(self, rows_per_s: float) -> int:
        if self._survey and not self._survey.done.is_set():  # a unit lacks the followers that are found later
            timely = int(rows_per_s * min(self._survey.age_s, UNIT_S))
        else:
            timely = int(rows_per_s * UNIT_S) or FIRST_BATCHES * self._fewest
        # Half of a fair share at most, so that units shrink towards the end and replicas finish together.
        size = self._fixed or max(min(timely, self._left // (2 * self._replicas)), self._fewest)
        return self._left if size < self._left < size * 1.25 else size  # or too little would remain

    def _cut(self, size: int) -> Unit:
        claims: list[Claim] = []
        count = spanned = num_bytes = 0
        while (is_in_part := len(self._indices) > 0) or self._has_rows():
            may_span_more = is_in_part or spanned < MOST_SPANNED * size
            if count < size and may_span_more and num_bytes < self._most_bytes:
                # Prefer a longer unit to splitting a group.
                claim, passed = self._claim(size - count, min(max(size - count, size // 4), CLAIM_ROWS))
            elif self._rest.start == self._start and spanned <= FEWEST_ROWS < size:
                # Fail-fast needs all of a shard's first rows on one replica.
                claim, passed = self._claim(FEWEST_ROWS + 1 - spanned, 0)
            else:
                break
            claims.append(claim)
            count, spanned = count + claim.num_rows, spanned + passed
            num_bytes += claim.followers.nbytes if claim.followers else 0
        stop = int(self._indices[0]) if self._has_rows() else self._rest.stop
        rows, self._rest = range(self._rest.start, stop), range(stop, self._rest.stop)
        self._left -= count
        if not self._survey or not claims:
            return Unit(self._stage, rows)
        leaders = np.concatenate([claim.leaders for claim in claims])
        if len(leaders) < spanned:
            self._with_gaps.add(rows)
        if followers := [claim.followers for claim in claims if claim.followers]:
            self._with_followers.add(rows)
        return Unit(self._stage, rows, Claim(leaders, pa.concat_tables(followers) if followers else None))

    def _claim(self, most_leaders: int, most_rows: int) -> tuple[Claim, int]:
        """The next rows, with followers up to `most_rows` in all, and how many pending rows that passes."""
        index = self._indices[:CLAIM_ROWS]
        claim = Claim((self._survey.untaken(index) if self._survey else index)[:most_leaders])
        if self._survey and most_rows and claim.num_rows:
            claim = self._survey.claim(claim.leaders, most_rows)
        passed = int(np.searchsorted(index, claim.leaders[-1])) + 1 if claim.num_rows else len(index)
        self._indices = self._indices[passed:]
        return claim, passed

    def _has_rows(self) -> bool:
        if not len(self._indices):
            self._indices = next(self._pending, self._indices)
        return bool(len(self._indices))


def rows_to_compute(plan: Plan, stage: int, rows: range) -> int:
    ledger, retry = plan.ledger(stage), plan.job.run.retry_errors
    committed = ledger.progress(rows)
    left = len(rows) - committed.rows + (committed.errors if retry else 0)
    return left or sum(map(len, ledger.pending(rows, retry)))  # progress may count a row twice
