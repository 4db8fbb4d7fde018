"""Stopping early when a job's first rows all fail."""

from collections import Counter

from omni_batch.config import RunConfig
from omni_batch.errors import RunError
from omni_batch.pipeline.branches import last_branches
from omni_batch.pipeline.results import Finished
from omni_batch.records import Filtered
from omni_batch.store.ledger import INDEX

# Fewer failures than this say too little about the rest of a job.
FEWEST_ROWS = 100


class FirstRowsFailed(RunError):
    """No fault of the replica that met them, even if its engine had not loaded yet."""


class FailFast:
    """The first rows in input order. Failures come back soonest, so the first results would mislead."""

    def __init__(self, run: RunConfig, rows: range) -> None:
        # If these all fail, the job is past its error rate whatever the other rows do.
        count = max(min(int(run.max_error_rate * len(rows)) + 1, run.lookahead_rows), FEWEST_ROWS)
        self._rows = rows[:count] if count < len(rows) and run.max_error_rate < 1 else range(0)
        self._causes: Counter[str] = Counter()

    def note(self, finished: Finished) -> None:
        for request, result in finished if self._rows else ():
            if (error := result.error) and not isinstance(error, Filtered):
                indices = [
                    request.carried[INDEX][position].as_py()
                    for position in last_branches(request.carried, request.positions)
                ]
                self._causes[f"{error.stage}: {error}"] += sum(index in self._rows for index in indices)
        if self._rows and self._causes.total() >= len(self._rows):
            ((cause, count),) = self._causes.most_common(1)
            raise FirstRowsFailed(
                f"the first {len(self._rows)} rows all failed. The commonest cause, in {count} of them: "
                f"{cause}\nOnce that is fixed, run again with run.retry_errors=true, "
                "or with run.update=true if the job had to change."
            )
