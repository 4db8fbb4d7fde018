"""The file that takes everything a worker prints."""

import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

from omni_batch.errors import RunError
from omni_batch.plan import Plan
from omni_batch.secrets import redactor


class Log:
    """Opened at its first line. Object storage cannot be appended to, so there it is uploaded at the end."""

    def __init__(self, plan: Plan, rows: range) -> None:
        self._folder, self._redact = plan.folder, redactor(plan.job)
        self._name = f".omni_batch/logs/rows-{rows.start}-{rows.stop}-{time.strftime('%Y%m%d-%H%M%S')}.log"
        self._file: IO[bytes] | None = None

    @property
    def location(self) -> str | None:
        return f"{self._folder.url}/{self._name}" if self._file else None

    def write(self, line: str) -> None:
        # A full disk is for the journal to report. Were this to raise, the worker would block on its output.
        with suppress(OSError, ValueError):
            self._file = self._file or self._open()
            self._file.write(self._redact(line).encode())

    def close(self) -> None:
        if self._file is None:
            return
        with self._file, suppress(RunError):
            if self._folder.local_path is None:
                self._file.seek(0)
                self._folder.write(self._name, self._file.read())

    def _open(self) -> IO[bytes]:
        if self._folder.local_path is None:
            return tempfile.TemporaryFile(buffering=0)
        path = Path(self._folder.local_path, self._name)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("ab", buffering=0)
