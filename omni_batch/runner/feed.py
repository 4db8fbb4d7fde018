"""Batches of tasks made ready in the background: read, scheduled, and with their media fetched."""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cache

from omni_batch.errors import RowError
from omni_batch.media.fetch import Fetcher
from omni_batch.plan import Plan
from omni_batch.records import Media, Prompt
from omni_batch.schedule import Block, Pace, Task, request_digest

# Batches being fetched or ready. At 100 ms a URL, that is about 500 a second.
DEPTH = 48
# Every part in view gets a journal file at each commit.
PARTS_IN_VIEW = 64
# The share of a block that is still to go out when the next is full, which gives time to sort that one.
OVERLAP = 0.1


def rows_in_view(plan: Plan) -> int:
    return min(plan.job.run.lookahead_rows, PARTS_IN_VIEW * plan.part_rows)


def source_fetcher(plan: Plan) -> Fetcher:
    source, config = plan.source, plan.job.source
    return Fetcher(
        source.media_root, source.is_remote, config.allowed_hosts, plan.job.limits, config.storage_options
    )


class Feed:
    def __init__(self, blocks: Callable[[Pace], Iterator[Block]], fetcher: Fetcher, salt: bytes) -> None:
        self.exhausted = False
        self._fetcher, self._salt = fetcher, salt
        self._ready: queue.SimpleQueue[list[Task] | BaseException | None] = queue.SimpleQueue()
        self._room = threading.Semaphore(DEPTH)
        self._pool = ThreadPoolExecutor(DEPTH, "fetch")
        self._closed = False
        self._leaving: Block | None = None
        work = (self._produce, blocks(self._pace))
        threading.Thread(target=self._reporting_failure, args=work, daemon=True).start()

    def get(self) -> list[Task] | None:
        """The next batch, or None if there is none just now."""
        if self._ready.empty():
            return None
        item = self._ready.get()
        if isinstance(item, BaseException):
            raise item
        self.exhausted = item is None
        self._room.release()
        return item

    def close(self) -> None:
        self._closed = True
        self._room.release(DEPTH)
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _produce(self, blocks: Iterator[Block]) -> None:
        upcoming: Future[Block | None] = self._pool.submit(next, blocks, None)
        while (block := upcoming.result()) is not None:
            self._leaving = block
            upcoming = self._pool.submit(next, blocks, None)  # read while this one is being computed
            for batch in block.batches():
                self._room.acquire()
                if self._closed:
                    return
                if any(map(_lacks_media, batch)):  # a slow URL holds up its own batch only
                    self._pool.submit(self._reporting_failure, self._fetch, batch)
                else:
                    self._ready.put(batch)
        self._pool.shutdown()
        self._ready.put(None)

    def _pace(self, filled: float) -> None:
        """The next block grows only as the one before it empties."""
        while self._leaving and self._leaving.share_left + filled > 1 + OVERLAP and not self._closed:
            time.sleep(0.01)
        if self._closed:
            raise CancelledError

    def _fetch(self, batch: list[Task]) -> None:
        fetch = cache(self._fetcher.fetch)
        for task in batch:
            fetch_media(task, fetch, self._salt)
        self._ready.put(batch)

    def _reporting_failure(self, work: Callable[..., None], argument: object) -> None:
        try:
            work(argument)
        except BaseException as error:
            self._ready.put(error)


def fetch_media(task: Task, fetch: Callable[[Media], Media], salt: bytes) -> None:
    """Give the task's media their content, or else the task its error."""
    if not _lacks_media(task):
        return
    prompt = task.valid_prompt
    try:
        media = tuple(fetch(each) if each.content is None else each for each in prompt.media)
    except RowError as error:
        task.prompt = error
        return
    task.prompt = replace(prompt, media=media)
    task.digest, _ = request_digest(task.prompt, salt)  # now of the content, not of its place


def _lacks_media(task: Task) -> bool:
    return isinstance(task.prompt, Prompt) and any(media.content is None for media in task.prompt.media)
