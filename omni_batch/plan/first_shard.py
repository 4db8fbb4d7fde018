"""Of shards that start together, one scans the source and stores the plan. The others read its scan there."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from omni_batch.config import Job
from omni_batch.io.folder import STATE, Folder
from omni_batch.store.layout import PLAN
from omni_batch.store.lease import Busy, Lease, leases
from omni_batch.store.ownership import foreign_entries

POLL_S = 1.0
# Shards that all fail at the end of the scan should not do so one after the other.
TURNS = 3


@contextmanager
def turn_to_plan(job: Job) -> Iterator[None]:
    """Wait while another shard plans. This is only an optimisation: concurrent planning is safe."""
    with ExitStack() as held:
        _wait(job, held)
        yield


def _wait(job: Job, held: ExitStack) -> None:
    folder = Folder(job.output.path, job.output.storage_options)

    def has_plan() -> bool:
        with suppress(FileNotFoundError):
            return bool(folder.read_many({PLAN: 1}))
        return False

    is_foreign = bool(foreign_entries(folder))
    if is_foreign and not has_plan():
        return
    # In a folder of its own, so that it is not taken for a lease on rows.
    lock = folder.below(f"{STATE}/planning")
    for _ in range(TURNS):
        with suppress(Busy):
            held.enter_context(Lease(lock, range(1)).held())
            return
        logging.getLogger(__name__).info(
            "Another shard is scanning the source, so this one waits for its plan."
        )
        while True:
            time.sleep(POLL_S)
            holders = leases(lock)
            if not any(holder.live for holder in holders):
                break
        if not holders and has_plan():
            return
