"""Runs of consecutive rows spread over the source, scheduled and fetched as a real run would."""

import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from omni_batch.columns.schema import kept_columns
from omni_batch.io.budget import Account
from omni_batch.media.reservation import NoRoom, Reservation
from omni_batch.pipeline.feed import fetch_media
from omni_batch.pipeline.order import Block, Request
from omni_batch.pipeline.read import Inputs, read_inputs, source_fetcher
from omni_batch.plan import Plan
from omni_batch.records import Media
from omni_batch.store.ledger import INDEX

# Rows that share an image or a document are neighbours as a rule, and single rows would not show that.
RUNS, RUN_ROWS = 32, 32
FIRST_ROWS = 3
MAX_BYTES = 256 << 20  # of rows, and again of fetched media; less if run.lookahead_mb is
READ_S, FETCH_S = 30, 15
FETCH_THREADS = 16


@dataclass(frozen=True)
class InputSample:
    rows: range  # that the sample represents
    rows_read: int
    kept_bytes: int  # of those rows' columns that go on to the output
    requests: list[Request]  # of the first stage: those of the first rows, then the rest in random order
    fetched: int  # how many of the requests have their media


def read_sample(plan: Plan) -> InputSample:
    job, hashing = plan.job, plan.hashing(0)
    rows = job.run.rows_of(plan.source.num_rows)
    max_bytes = min(MAX_BYTES, job.run.lookahead_mb << 20)
    block, kept_bytes, rows_read = Block(job.stages[0], hashing.salt), 0, 0
    for carried, prompts in _first_stage_inputs(plan, _runs(plan, rows, max_bytes)):
        block.add(carried, list(map(hashing.prepared, prompts)))
        rows_read += len(carried[INDEX].unique())
        kept_bytes += carried.drop_columns(INDEX).nbytes
        if block.num_bytes >= max_bytes:
            break
    if block.num_rows:
        block.arrange()
    requests = [request for batch in block.batches() for request in batch]
    requests.sort(key=lambda request: request.carried[INDEX][request.positions[0]].as_py())
    requests = _shuffled(requests, after=FIRST_ROWS)
    return InputSample(
        rows, rows_read, kept_bytes, requests, _fetch(plan, requests, hashing.salt, Account(max_bytes))
    )


def _runs(plan: Plan, rows: range, max_bytes: int) -> list[range]:
    stored = sum(file.num_bytes for file in plan.source.files) // max(plan.source.num_rows, 1)
    wanted = max(min(RUNS * RUN_ROWS, max_bytes // max(stored, 1)), FIRST_ROWS)
    if len(rows) <= wanted:
        return [rows] if rows else []
    length = max(wanted // RUNS, FIRST_ROWS)
    starts = np.linspace(0, len(rows) - length, wanted // length).astype(int)
    return _shuffled([rows[start : start + length] for start in starts], after=1)


def _shuffled[T](items: list[T], after: int) -> list[T]:
    """Reading, fetching and rendering may each stop early, and must leave a fair sample if they do."""
    return items[:after] + random.Random(0).sample(items[after:], len(items[after:]))


def _first_stage_inputs(plan: Plan, runs: list[range]) -> Iterator[Inputs]:
    job = plan.job
    # Only a last stage carries the kept columns, and their size is wanted.
    kept = kept_columns(job, plan.source.schema)
    if job.output.conversation and job.conversation_stage.prompt.messages in plan.source.schema.names:
        kept = [*kept, str(job.conversation_stage.prompt.messages)]
    output = job.output.model_copy(update={"keep": kept, "conversation": None})
    first = job.model_copy(update={"stages": job.stages[:1], "output": output})
    alone = replace(plan, job=first, templates=plan.templates[:1])
    deadline = time.monotonic() + READ_S
    for run in runs:
        yield from read_inputs(alone, 0, run, [np.arange(run.start, run.stop)])
        if time.monotonic() > deadline:
            return


def _fetch(plan: Plan, requests: list[Request], salt: bytes, account: Account) -> int:
    """Fetch the media of the leading requests, within limits of time and memory. Returns how many."""
    fetcher = source_fetcher(plan)
    found: dict[Media, Media] = {}

    def complete(request: Request) -> bool:
        reservation = Reservation(fetcher.fetch, account)

        def fetch(media: Media) -> Media:
            return found.get(media) or found.setdefault(media, reservation.fetch(media))

        try:
            fetch_media(request, fetch, salt)
        except NoRoom:
            return False
        finally:
            reservation.finish(kept=reservation.used)
        return True

    deadline = time.monotonic() + FETCH_S
    done = sum(map(complete, requests[:1]))  # alone, so that it has room whatever its size
    with ThreadPoolExecutor(FETCH_THREADS) as pool:
        for stop in range(FETCH_THREADS, len(requests) + FETCH_THREADS, FETCH_THREADS):
            done += [*pool.map(complete, requests[done:stop]), False].index(False)
            if done < stop or account.held > account.limit or time.monotonic() > deadline:
                break
    return done
