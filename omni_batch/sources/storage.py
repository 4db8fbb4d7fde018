"""The bytes of a file on any fsspec file system.

An outage is retried here and leaves as a RunError. So any other error that a reader meets is the
content's fault, and only those may become bad rows.
"""

import io
import lzma
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from typing import IO, Any

import pyarrow as pa
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from omni_batch.errors import JobError, RunError
from omni_batch.io.retry import attempts
from omni_batch.secrets import bare_urls

RETRY_DELAYS_S: tuple[float, ...] = (0.5, 1, 2, 4, 8, 15, 30)
BUFFER_BYTES = 2 << 20
CODECS = {
    ".gz": "gzip",
    ".tgz": "gzip",
    ".bz2": "bz2",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".lz4": "lz4",
    ".xz": "xz",
}
# The keys under which file systems report a file's version, the most reliable first.
VERSION_KEYS = ("blob_id", "ETag", "etag", "Digest", "mtime", "LastModified", "last_modified", "created")
_FINAL = (JobError, FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError)
_SURROGATE = re.compile("[\ud800-\udfff]")


def retrying[T](action: Callable[[], T], what: str) -> T:
    """Run a storage operation with retries. Permanent errors are raised at once."""
    try:
        return attempts(RETRY_DELAYS_S, lambda error: not isinstance(_cause(error), _FINAL))(action)
    except Exception as error:  # each file system has exceptions of its own
        if isinstance(cause := _cause(error), _FINAL):
            raise cause from None
        raise RunError(bare_urls(f"cannot read {what}: {type(cause).__name__}: {cause}")) from None


def _cause(error: BaseException) -> BaseException:
    """What really happened. fsspec reports every failure of a web server as a missing file."""
    if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):  # from the hub
        return PermissionError(str(error))
    missing_url = isinstance(error, FileNotFoundError) and str(error).startswith(("http://", "https://"))
    if not missing_url or error.__cause__ is None:
        return error
    status = getattr(error.__cause__, "status", None)
    if status in (401, 403):
        return PermissionError(str(error.__cause__))
    return error if status in (404, 410) else _cause(error.__cause__)


@dataclass(frozen=True, slots=True)
class StoredFile:
    fs: AbstractFileSystem
    path: str
    name: str
    size: int
    fingerprint: str
    modified: float = 0
    span: range | None = None  # the bytes that reading gives, if not all

    @classmethod
    def from_info(cls, fs: AbstractFileSystem, info: dict[str, Any], name: str) -> StoredFile:
        if info.get("size") is None:
            raise JobError(f"source.path: the server does not tell the size of {name}. Download it first.")
        return cls(fs, info["name"], escaped(name), info["size"], _fingerprint(info), _modified(info))

    def part(self, start: int, stop: int) -> StoredFile:
        return replace(self, span=range(start, stop))

    def current_fingerprint(self) -> str:
        """Asks the storage again. Empty if the file is gone."""
        if "hf" in self.fs.protocol:  # pinned to a commit, or else not worth the hub's rate limit
            return self.fingerprint
        self.fs.invalidate_cache(self.path)
        path = os.path.realpath(self.path) if self.is_local else self.path
        try:
            return _fingerprint(retrying(lambda: self.fs.info(path), self.name))
        except FileNotFoundError, NotADirectoryError:
            return ""
        except PermissionError as error:
            raise RunError(bare_urls(f"cannot read {self.name}: {error!r}")) from None

    @property
    def has_utf8_name(self) -> bool:
        return is_utf8(self.path)

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def codec(self) -> str | None:
        return CODECS.get(posixpath.splitext(self.name)[1].lower())

    def open(self) -> io.RawIOBase:
        """The bytes as stored, unbuffered and seekable."""
        return _RetryingFile(self)

    @contextmanager
    def stream(self, offset: int = 0) -> Iterator[io.BufferedReader[Any]]:
        """The content, decompressed and buffered. Only an uncompressed file has offsets."""
        with io.BufferedReader(self.open(), BUFFER_BYTES) as stored:
            stored.seek(offset)
            if self.codec is None:
                yield stored
            elif self.codec == "xz":
                with lzma.LZMAFile(stored) as content:
                    yield io.BufferedReader(content, BUFFER_BYTES)
            else:
                yield io.BufferedReader(pa.CompressedInputStream(stored, self.codec), BUFFER_BYTES)


def _fingerprint(info: dict[str, Any]) -> str:
    version = next((info[key] for key in VERSION_KEYS if info.get(key)), "")
    return f"{info['size']}-{version}"


def _modified(info: dict[str, Any]) -> float:
    time = info.get("mtime") or info.get("LastModified") or info.get("last_modified")
    return time.timestamp() if isinstance(time, datetime) else time if isinstance(time, int | float) else 0


def is_utf8(text: str) -> bool:
    """False for text with half a surrogate pair, which JSON and file names can hold and Arrow cannot."""
    return text.isascii() or not _SURROGATE.search(text)


def escaped(name: str) -> str:
    """A file's name, with the bytes that are not UTF-8 written as `\\xe9`."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def suffix_of(name: str) -> str:
    """The extension that tells a file's format: `.jsonl` for `a.JSONL.gz`."""
    stem, suffix = posixpath.splitext(name.lower())
    return posixpath.splitext(stem)[1] if suffix in CODECS and suffix != ".tgz" else suffix


class _RetryingFile(io.RawIOBase):
    """Reopens the file after a failed read, and goes on at the same byte."""

    def __init__(self, file: StoredFile) -> None:
        self._file = file
        self._span = range(file.size) if file.span is None else file.span
        self._handle: IO[bytes] | None = None
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._span))[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = len(self._span) - self._position
        size = left if size < 0 else min(size, left)
        if size <= 0:
            return b""
        try:
            data = retrying(lambda: self._read_exactly(size), self._file.name)
        except OSError as error:
            raise RunError(bare_urls(f"cannot read {self._file.name}: {error!r}")) from None
        self._position += size
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        if self._handle is not None:
            self._handle.close()
        super().close()

    def _read_exactly(self, size: int) -> bytes:
        # Without a cache: fsspec's read-ahead would fetch tens of MB at each hop between Parquet columns.
        handle = self._handle or self._file.fs.open(self._file.path, "rb", cache_type="none")
        self._handle = None
        if handle.seek(0, io.SEEK_END) != self._file.size:
            handle.close()
            raise FileNotFoundError("it changed after the job was planned")
        handle.seek(self._span.start + self._position)
        data = handle.read(size)
        if len(data) != size:
            raise OSError(f"got {len(data)} of {size} bytes")
        self._handle = handle
        return data
