"""Ending a worker's whole process group, and removing what SIGKILL would leave behind."""

import os
import re
import shutil
import signal
from contextlib import suppress
from itertools import chain
from pathlib import Path

import psutil

SHARED_BY_RANKS = ("psm_*", "sem.mp-*", "vllm_dist_*")


def end_group(group: int, scratch: str) -> None:
    """The files go first, since the caller may be in the group."""
    shutil.rmtree(scratch, ignore_errors=True)
    # vLLM's ranks talk through shared memory and semaphores, which only an orderly exit unlinks.
    mapped = _mapped_inodes(group)
    for file in chain.from_iterable(map(Path("/dev/shm").glob, SHARED_BY_RANKS)):
        with suppress(OSError):
            if file.stat().st_ino in mapped:
                file.unlink()
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def _mapped_inodes(group: int) -> set[int]:
    """Names would not do: a semaphore's creator maps it under a temporary one."""
    inodes: set[int] = set()
    for pid in psutil.pids():
        with suppress(OSError):
            if os.getpgid(pid) == group:
                maps = Path(f"/proc/{pid}/maps").read_text(errors="replace")
                inodes.update(map(int, re.findall(r"(\d+) +/dev/shm/", maps)))
    return inodes
