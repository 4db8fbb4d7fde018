"""The main loop: send requests to the backend, commit its results, and replace it if it is lost."""

import time
from collections.abc import Callable
from functools import partial

from omni_batch.backend.messages import Result
from omni_batch.backend.protocol import Backend, BackendLost
from omni_batch.columns.table import Widths
from omni_batch.errors import RunError
from omni_batch.pipeline.branches import last_branches
from omni_batch.pipeline.feed import Feed
from omni_batch.pipeline.groups import Groups
from omni_batch.pipeline.order import Request, rebatched
from omni_batch.pipeline.results import Finished
from omni_batch.records import Prompt
from omni_batch.runner.progress import Meter
from omni_batch.runner.recovery import Recovery

POLL_S = 0.02
COMMIT_INTERVAL_S = 0.5
# Rows that fail before the backend never fill its window, so this holds them back instead.
MAX_UNCOMMITTED = 10_000


class Loop:
    def __init__(
        self,
        start_backend: Callable[[], Backend],
        identities: Callable[[list[Request]], list[str]],
        commit: Callable[[Widths, Finished], None],
        groups: Groups,
        recovery: Recovery,
        meter: Meter,
    ) -> None:
        self._start_backend, self._identities, self._commit = start_backend, identities, commit
        self._groups, self._recovery, self._meter = groups, recovery, meter
        self._backend = start_backend()
        self._in_flight: dict[int, Request] = {}
        self._finished: Finished = []
        self._feed: Feed

    def run(self, feed: Feed, run_functions: Callable[[], bool]) -> None:
        """`run_functions` takes a step of the user's prompt function, and says whether it had one."""
        self._feed, recovery, committed = feed, self._recovery, time.monotonic()
        while (
            not feed.exhausted
            or self._in_flight
            or recovery.has_work
            or self._groups.waiting
            or not self._backend.widths
        ):
            self._dispatch()
            # Committing frees the memory that waiting requests need.
            if feed.admission.is_full or time.monotonic() - committed > COMMIT_INTERVAL_S:
                self.commit()
                committed = time.monotonic()
            try:
                self._collect(0 if run_functions() else POLL_S)
            except BackendLost as lost:
                self._recover(lost)
            self._meter.show(self._backend.loaded)
        if cause := recovery.undecided_cause:
            raise RunError(f"{cause}, and no row has succeeded since.")

    def commit(self) -> None:
        """The output's schema is not known until the backend has seen the model's configuration."""
        if self._finished and self._backend.widths:
            finished, self._finished = self._finished, []
            self._commit(self._backend.widths, finished)
            self._feed.admission.release(finished)

    def _dispatch(self) -> None:
        while self._backend.widths and self._backend.has_room and len(self._finished) < MAX_UNCOMMITTED:
            fresh = partial(self._fresh, self._backend.widths)
            if not (batch := self._recovery.next_batch(fresh, is_idle=not self._in_flight)):
                return
            for part in rebatched(batch):
                self._submit(part)

    def _fresh(self, widths: Widths) -> list[Request] | None:
        """Requests that have not been sent before."""
        if self._groups.waiting:
            return self._groups.waiting.popleft()
        rows = self._feed.get(widths, not (self._in_flight or self._finished))
        return rows and self._groups.begin(rows)

    def _submit(self, batch: list[Request]) -> None:
        works = []
        for request, identity in zip(batch, self._identities(batch), strict=True):
            if isinstance(request.prompt, Prompt):
                self._in_flight[request.id] = request
                works.append(self._groups.work(request, identity))
            else:
                self._finish([(request, Result(request.id, error=request.prompt))])
        if works:
            self._backend.submit(works)

    def _collect(self, timeout_s: float) -> None:
        for report in self._backend.poll(timeout_s, expecting=bool(self._in_flight)):
            self._meter.note_wait(report.waited_s, "render" if self._backend.is_rendering else "read")
            self._meter.note_load(report.load)
            answered = [(self._in_flight.pop(result.request_id), result) for result in report.results]
            if good := next((request for request, result in answered if result.error is None), None):
                answered += self._recovery.note_success(good)
            finished = self._groups.advance(answered)
            self._finish([(request, result) for request, result in finished if request.positions])

    def _finish(self, finished: Finished) -> None:
        self._feed.admission.note_results(finished)
        self._finished += finished
        for request, result in finished:
            rows = len(last_branches(request.carried, request.positions))
            self._meter.count(result, rows, len(request.positions))

    def _recover(self, lost: BackendLost) -> None:
        self._backend.close()
        self.commit()
        in_flight, self._in_flight = list(self._in_flight.values()), {}
        if lost.suspects is None:
            suspects = in_flight if self._backend.loaded else []
        else:
            ids = {work.request_id for work in lost.suspects}
            suspects = [request for request in in_flight if request.id in ids]
        self._recovery.note_loss(str(lost), in_flight, suspects, self._backend.loaded)
        self._meter.note_restart(str(lost))
        self._backend = self._start_backend()
