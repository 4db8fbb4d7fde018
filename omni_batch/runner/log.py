"""The file that takes everything a worker prints."""

import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

from omni_batch.errors import RunError
from omni_batch.io.folder import STATE
from omni_batch.plan import Plan
from omni_batch.secrets import redactor

LOGS = f"{STATE}/logs"


class Log:
    """Opened at its first line. Object storage cannot be appended to, so there `save` uploads it."""

    def __init__(self, plan: Plan, replica: int | None = None) -> None:
        self._folder, self._redact = plan.folder, redactor(plan.job)
        worker = "shard-" + plan.job.run.shard.replace("/", "-of-")
        worker += "" if replica is None else f"-replica-{replica}"
        self._name = f"{LOGS}/{worker}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"
        self._file: IO[bytes] | None = None

    @property
    def location(self) -> str | None:
        return f"{self._folder.url}/{self._name}" if self._file else None

    def write(self, line: str) -> None:
        # A full disk is for the journal to report. Were this to raise, the worker would block on its output.
        with suppress(OSError, ValueError):
            self._file = self._file or self._open()
            self._file.write(self._redact(line).encode())

    def flush(self) -> None:
        """With `isatty`, lets a log stand in for stderr. Nothing is buffered."""

    def isatty(self) -> bool:
        return False

    def save(self) -> None:
        if self._file and self._folder.local_path is None:
            with suppress(RunError), self._folder.without_retries():
                self._folder.write(self._name, os.pread(self._file.fileno(), self._file.tell(), 0))

    def close(self) -> None:
        if self._file:
            with self._file:
                self.save()

    def _open(self) -> IO[bytes]:
        if self._folder.local_path is None:
            return tempfile.TemporaryFile(buffering=0)
        path = Path(self._folder.local_path, self._name)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("ab", buffering=0)
