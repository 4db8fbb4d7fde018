"""Ending a worker's whole process group, and removing what SIGKILL would leave behind."""

import os
import re
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import psutil


def end_group(group: int, scratch: str) -> None:
    """The files go first, since the caller may be in the group."""
    shutil.rmtree(scratch, ignore_errors=True)
    for pid in psutil.pids():
        with suppress(OSError):
            # vLLM's ranks talk through shared memory and semaphores, which only an orderly exit unlinks.
            maps = Path(f"/proc/{pid}/maps").read_text(errors="replace") if os.getpgid(pid) == group else ""
            for segment in set(re.findall(r"/dev/shm/(?:psm_|sem\.mp-)\w+", maps)):
                Path(segment).unlink(missing_ok=True)
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
