"""A meter whose counts can be carried to another process, so that many replicas make one display."""

import threading
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from omni_batch.runner.progress import Meter
from omni_batch.store.lease import Lease


class SharedMeter(Meter):
    """Progress across all of this process's leases. It is published in those now held."""

    def __init__(self) -> None:
        super().__init__(self._stamp)
        self.leases: list[Lease] = []
        self.loaded = False
        self._taken: dict[str, float] = {}
        self._outcomes: Counter[str] = Counter()  # of this invocation, over all its ranges
        self._seen: dict[str, int] = {}
        self._counting = threading.Lock()  # a replica takes from a thread of its own
        self._advance: tuple[Any, float] = (None, time.time())

    def begin(self, *arguments: Any, **options: Any) -> None:
        with self._counting:
            self._note_outcomes()
            super().begin(*arguments, **options)
            self._seen = {"done": self._done, "errors": self._errors}

    def show(self, loaded: bool) -> None:
        self.loaded = loaded
        super().show(loaded)

    def take(self) -> dict[str, float]:
        """What has been counted since the last call."""
        with self._counting:
            self._note_outcomes()
        waited = {f"waited_{stage}": seconds for stage, seconds in self._waited.items()}
        totals: dict[str, float] = {**self._counts, **self._outcomes, **waited}
        taken, self._taken = self._taken, totals
        return {key: total - taken.get(key, 0) for key, total in totals.items()}

    def add(self, taken: Mapping[str, float], engines: int = 1) -> None:
        """Count what was taken from the meter of one of that many engines."""
        for stage in self._waited:
            self._waited[stage] += taken.get(f"waited_{stage}", 0) / engines
        counts = Counter({key: int(count) for key, count in taken.items() if not key.startswith("waited_")})
        done, errors = counts.pop("done", 0), counts.pop("errors", 0)
        self._counts.update(counts)
        self._errors += errors
        # Rows that a lost replica finished but did not commit are counted again.
        self.successes = min(self.successes + done - errors, self._total - self._errors)

    def _note_outcomes(self) -> None:
        if self._seen:
            now = {"done": self._done, "errors": self._errors}
            self._outcomes.update({key: count - self._seen[key] for key, count in now.items()})
            self._seen = now

    def _stamp(self, status: dict[str, Any]) -> None:
        """A lease beats even while its engine hangs, so say when the rows last moved."""
        if (position := (status["stage"], status["rows"], self.loaded)) != self._advance[0]:
            self._advance = (position, time.time())
        for held in self.leases.copy():
            held.report({**status, "loaded": self.loaded, "advanced": self._advance[1]})
