"""Memory for decoded media, which the render processes of one worker share."""

import fcntl
import tempfile


class Allowance:
    """Each process has one share. A row that needs several waits until its neighbours' are free too.

    A share is one byte of a file, held by a record lock, which the kernel releases if its process dies.
    Make one before forking, and set `index` in each child.
    """

    def __init__(self, shares: int, share_bytes: int, max_bytes: int) -> None:
        self.index = 0
        self._shares, self._share_bytes, self._max_bytes = shares, share_bytes, max_bytes
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._held = self._bytes = 0

    def reserve(self, num_bytes: int) -> None:
        """Add to what the current row holds. Raises ValueError if that could never fit."""
        self._bytes += num_bytes
        if self._bytes > self._max_bytes:
            raise ValueError(
                f"the row's media would take {self._bytes >> 20:,} MiB once decoded, and the memory granted "
                f"leaves {self._max_bytes >> 20:,}. Take fewer frames with prompt.video_frames, or grant more"
            )
        needed = min(-(-self._bytes // self._share_bytes), self._shares)
        if needed > self._held:
            fcntl.lockf(self._file, fcntl.LOCK_UN)  # waiting while holding could deadlock
            first = min(self.index - self.index % needed, self._shares - needed)
            fcntl.lockf(self._file, fcntl.LOCK_EX, needed, first)
            self._held = needed

    def release(self) -> None:
        if self._held:
            fcntl.lockf(self._file, fcntl.LOCK_UN)
        self._held = self._bytes = 0
