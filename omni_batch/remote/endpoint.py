"""The runner's end of a stage's servers. Their requests are made by an event loop in another thread."""

import asyncio
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from omni_batch.backend.messages import Report, StageSettings, Work
from omni_batch.columns.table import Widths
from omni_batch.remote.client import Failure
from omni_batch.remote.pool import Event, Pool, servers_of
from omni_batch.remote.server import Server

# Beyond those in flight, so that a freed place is filled without waiting for the runner.
SPARE_REQUESTS = 256
GLANCE_S = 10


class Endpoint:
    """A `Backend`. It is never lost: it sends failed requests again by itself, or else ends the run."""

    is_rendering = False

    def __init__(self, settings: StageSettings, stall_s: float, max_bytes: int) -> None:
        self.widths: Widths | None = None
        self.loaded = False
        self._unanswered = 0
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._pool = Pool(settings, stall_s, max_bytes, self._events.put)
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._running = self._loop.create_task(self._pool.run())
        self._thread = threading.Thread(target=self._serve, name="endpoint", daemon=True)
        self._thread.start()

    @property
    def has_room(self) -> bool:
        return self._unanswered < 2 * self._pool.capacity + SPARE_REQUESTS

    def wait_for_widths(self) -> Widths:
        while self.widths is None:
            self.poll(1, expecting=False)
        return self.widths

    def submit(self, works: list[Work]) -> None:
        self._unanswered += len(works)
        with suppress(RuntimeError):  # the loop has ended, and `poll` will say why
            self._loop.call_soon_threadsafe(self._pool.add, works)

    def poll(self, timeout_s: float, expecting: bool) -> list[Report]:
        began = time.monotonic()
        try:
            event = self._events.get(timeout=timeout_s)
        except queue.Empty:
            return [Report([], time.monotonic() - began)] if self.loaded and not expecting else []
        reports = []
        while True:
            if isinstance(event, Widths):
                self.widths, self.loaded = event, True
            elif isinstance(event, list):
                self._unanswered -= len(event)
                reports.append(Report(event))
            elif reports:  # hand over what was finished before the failure first
                self._events.put(event)
                return reports
            else:
                raise event
            if self._events.empty():
                return reports
            event = self._events.get()

    def close(self) -> None:
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._running.cancel)
        self._thread.join(3)

    def _serve(self) -> None:
        with self._runner, suppress(asyncio.CancelledError):
            try:
                self._loop.run_until_complete(self._running)
            except Exception as error:
                self._events.put(error)


def glance(settings: StageSettings) -> tuple[Widths, int | None]:
    """Raise JobError now for a wrong key or model. Gives the widths and context length, if a server is up."""

    async def greet(server: Server) -> tuple[Widths, int | None] | None:
        try:
            return await asyncio.wait_for(server.greet(), GLANCE_S), server.context
        except Failure, TimeoutError:
            return None
        finally:
            await server.client.close()

    async def greet_all() -> list[tuple[Widths, int | None] | None]:
        return await asyncio.gather(*map(greet, servers_of(settings, GLANCE_S)))

    # In a thread, since a notebook's own has an event loop already.
    with ThreadPoolExecutor(1) as pool:
        return next(filter(None, pool.submit(asyncio.run, greet_all()).result()), (Widths(), None))
