"""Batches of requests made ready in the background: read, scheduled, and with their media fetched."""

import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

from omni_batch.columns.table import Widths
from omni_batch.config import Stage
from omni_batch.errors import RowError
from omni_batch.io.budget import Budget
from omni_batch.media.reservation import BoundedFetcher
from omni_batch.pipeline.admission import Admission, RequestBatch
from omni_batch.pipeline.order import Block, Request, blocks, held_bytes, request_digest
from omni_batch.pipeline.read import Inputs, lookahead_rows, source_fetcher
from omni_batch.pipeline.survey import Survey
from omni_batch.plan import Plan
from omni_batch.records import Media, Prompt

# Batches being fetched or ready. At 100 ms a URL, that is about 500 a second.
DEPTH = 48
# The share of a block that is still to go out when the next is full, which gives time to sort that one.
OVERLAP = 0.1
# Where reading has been put off for a survey, the engine cannot wait for a whole block.
FIRST_BLOCK_S = 1.0


class Reading(NamedTuple):
    """One range of rows. No block holds rows of two."""

    inputs: Iterable[Inputs]
    survey: Survey | None = None  # that the inputs draw on


class Feed:
    def __init__(self, plan: Plan, number: int, readings: Iterable[Reading], budget: Budget) -> None:
        stage = plan.job.stages[number]
        self.exhausted = False
        self.admission = Admission(plan.job, stage, budget)
        self._budget, self._salt, self._max_rows = budget, plan.hashing(number).salt, lookahead_rows(plan)
        self._fetcher = BoundedFetcher(source_fetcher(plan).fetch, budget.fetched)
        self._ready: queue.SimpleQueue[RequestBatch | BaseException | None] = queue.SimpleQueue()
        self._room = threading.Semaphore(DEPTH)
        self._pool = ThreadPoolExecutor(DEPTH, "fetch")
        self._closed = False
        self._leaving: Block | None = None
        self._filled_bytes = 0  # counted so far, of the block that is being read
        self._is_wanted = False
        self._sent_rows = 0
        self._changed = threading.Event()
        work = (self._produce, self._blocks(readings, stage))
        threading.Thread(target=self._reporting_failure, args=work, daemon=True).start()

    def get(self, widths: Widths, is_idle: bool) -> list[Request] | None:
        """The next requests, or None if just now there are none, or no memory for them."""
        if not self.admission.waiting and not self._ready.empty():
            item = self._ready.get()
            if isinstance(item, BaseException):
                raise item
            self.exhausted, self.admission.waiting = item is None, item
            if item and item.lookahead_bytes:  # once for a batch that was fetched in several groups
                self._room.release()
        requests = self.admission.admit(widths, is_idle) if self.admission.waiting else []
        if requests or not self._is_wanted:
            self._is_wanted = True
            self._sent_rows += sum(len(request.positions) for request in requests)
            self._changed.set()
        return requests or None

    def close(self) -> None:
        self._closed = True
        self._room.release(DEPTH)
        self._budget.lookahead.close()
        self._budget.fetched.close()
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _blocks(self, readings: Iterable[Reading], stage: Stage) -> Iterator[Block]:
        max_bytes, read_rows = int(self._budget.lookahead.limit * (1 - OVERLAP)), 0
        for inputs, survey in readings:
            # Rows that are read ahead of the survey leave their followers behind.
            while survey and not (survey.done.is_set() or (self._is_wanted and survey.has_had_head_start)):
                self._wait(survey.done)
            largest = 0
            for some in _first_few_apart(inputs) if survey and not survey.done.is_set() else [inputs]:
                for block in blocks(some, stage, self._salt, self._max_rows, max_bytes, self._pace):
                    read_rows, largest = read_rows + block.num_rows, max(largest, block.num_rows)
                    yield block
            # Taken any sooner, the next range would wait here while another replica could compute it.
            while read_rows - self._sent_rows > OVERLAP * largest:
                self._wait(self._changed)
                self._changed.clear()

    def _wait(self, event: threading.Event) -> None:
        event.wait(0.02)
        if self._closed:
            raise CancelledError

    def _produce(self, blocks: Iterator[Block]) -> None:
        upcoming: Future[Block | None] = self._pool.submit(next, blocks, None)
        while (block := upcoming.result()) is not None:
            self._count(block)
            self._leaving, self._filled_bytes = block, 0
            upcoming = self._pool.submit(next, blocks, None)  # read while this one is being computed
            self._hand_out(block)
        self._pool.shutdown()
        self._ready.put(None)

    def _hand_out(self, block: Block) -> None:
        account, counted = self._budget.lookahead, block.num_bytes
        for requests in block.batches():
            batch = RequestBatch(requests, held_bytes(requests, requests[0].carried))
            account.charge(batch.lookahead_bytes)
            if block.num_bytes < counted:
                account.release(counted - block.num_bytes)
                counted = block.num_bytes
            self._room.acquire()
            if self._closed:
                raise CancelledError
            if any(map(_lacks_media, requests)):  # a slow URL holds up its own batch only
                self._pool.submit(self._reporting_failure, self._fetch, batch)
            else:
                self._ready.put(batch)
        account.release(counted)

    def _count(self, block: Block) -> None:
        self._budget.lookahead.charge(block.num_bytes - self._filled_bytes)
        self._filled_bytes = block.num_bytes

    def _pace(self, block: Block) -> None:
        """The next block grows only as the one before it empties, in rows and in bytes."""
        self._count(block)
        filled = block.num_rows / self._max_rows
        while self._leaving and self._leaving.share_left + filled > 1 + OVERLAP and not self._closed:
            time.sleep(0.01)
        self._budget.lookahead.take(0, own=block.num_bytes)

    def _fetch(self, batch: RequestBatch) -> None:
        for requests, size in self._fetcher.complete(batch.requests, partial(fetch_media, salt=self._salt)):
            carried = requests[0].carried.slice(0)  # the same rows, as a table of this group's own
            for request in requests:
                request.carried = carried
            self._ready.put(RequestBatch(requests, 0 if batch.requests else batch.lookahead_bytes, size))
            del requests, request  # or they would stay in memory while the next group waits

    def _reporting_failure(self, work: Callable[..., None], argument: object) -> None:
        try:
            work(argument)
        except BaseException as error:
            self._ready.put(error)


def _first_few_apart(inputs: Iterable[Inputs]) -> list[Iterable[Inputs]]:
    """What can be read in a moment, and the rest."""
    rest, deadline = iter(inputs), time.monotonic() + FIRST_BLOCK_S

    def first() -> Iterator[Inputs]:
        while time.monotonic() < deadline and (taken := [*islice(rest, 1)]):
            yield taken.pop()

    return [first(), rest]


def fetch_media(request: Request, fetch: Callable[[Media], Media], salt: bytes) -> None:
    """Give the request's media their content, or else the request its error."""
    if not _lacks_media(request):
        return
    prompt = request.valid_prompt
    try:
        media = tuple(fetch(each) if each.content is None else each for each in prompt.media)
    except RowError as error:
        request.prompt = error
        return
    request.prompt = replace(prompt, media=media)
    request.digest, _ = request_digest(request.prompt, salt)  # now of the content, not of its place


def _lacks_media(request: Request) -> bool:
    return isinstance(request.prompt, Prompt) and any(media.content is None for media in request.prompt.media)
