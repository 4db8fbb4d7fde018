"""The bytes behind a path or a URL."""

import errno
import os
import posixpath
import stat
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import fsspec

from omni_batch.config.schema import Limits
from omni_batch.errors import RowError, RunError
from omni_batch.io.retry import attempts
from omni_batch.media import web
from omni_batch.media.identity import UuidLedger, with_content
from omni_batch.media.reservation import reserve
from omni_batch.records import Media
from omni_batch.secrets import printable

# Stores whose URLs name no host. Any other scheme would be a way round the address check.
_STORES = ("s3", "gs", "gcs", "hf")
_BAD_KEY = ("(InvalidRange)", "(KeyTooLongError)")  # S3 refuses any range of an empty file
_SMALL_OBJECT_BYTES = 4 << 20
_BAD_PATH = (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ENAMETOOLONG, errno.ELOOP, errno.EPERM)
_FOLDERS_TRIED, _FILES_TRIED = 32, 12  # before a store that refuses them all is taken to be down


class Fetcher:
    """Relative paths start from `root`. A dataset that `is_remote` may name no file outside it."""

    def __init__(
        self,
        root: str | None,
        is_remote: bool,
        allowed_hosts: Sequence[str],
        limits: Limits,
        storage_options: dict[str, Any],
        use_proxy: bool = False,
    ) -> None:
        root = root and root.removeprefix("file://")
        self._root_url = root.rstrip("/") + "/" if root and "://" in root else None
        self._folder = os.path.realpath(root) if root and not self._root_url else None
        self._is_remote = is_remote
        self._max_bytes = limits.max_media_bytes
        self._storage_options = storage_options
        if root and root.startswith(("http://", "https://")):
            server = urlsplit(root)
            port = server.port or (443 if server.scheme == "https" else 80)
            allowed_hosts = [*allowed_hosts, f"{server.hostname}:{port}"]
        self._downloader = web.Downloader(allowed_hosts, limits, use_proxy)
        self._last_read: str | None = None  # in the root's storage, to tell one bad file from an outage
        self._uuids = UuidLedger()

    def fetch(self, media: Media) -> Media:
        """The same item with its content and digest. Blocking and thread-safe."""
        if media.content is None:
            assert media.location is not None
            media = with_content(media, self._read(media.location))
        self._uuids.check(media)
        return media

    def _read(self, location: str) -> bytes:
        scheme, separator, rest = location.partition("://")
        scheme = scheme.lower() if separator else ""
        if self._root_url and (
            location.startswith(self._root_url) or not (scheme or os.path.isabs(location))
        ):
            return self._read_under_root(self._root_url, location)
        if scheme in ("http", "https"):
            return self._downloader.get(location.strip())
        if scheme == "file":
            return self._read_file(unquote(rest, errors="surrogateescape"))
        if not scheme:
            return self._read_file(location)
        if scheme not in _STORES:
            known = ", ".join(("http", "https", "file", *_STORES))
            raise RowError("read", f"cannot read {printable(location)}: media URLs start with {known}.")
        if self._is_remote:
            raise _outside_root(location)
        is_own = self._root_url is not None and self._root_url.startswith(f"{scheme}://")
        store = fsspec.filesystem(scheme, **(self._storage_options if is_own else {}))
        return self._read_object(store, rest, location, is_own)

    def _read_file(self, location: str) -> bytes:
        try:
            path = os.path.realpath(os.path.join(self._folder or "", location))
            if self._is_remote and not (self._folder and path.startswith(os.path.join(self._folder, ""))):
                raise _outside_root(location)
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):  # a pipe or a device might never end
                raise RowError("read", f"{printable(path)} is not a regular file.")
            self._check_size(status.st_size, path)
            reserve(status.st_size)
            with open(path, "rb") as file:
                return file.read()
        except ValueError as error:
            raise RowError("read", f"{printable(location)!r} is not a path: {error}.") from None
        except OSError as error:
            message = f"cannot read {printable(error.filename or location)}: {error.strerror}."
            if error.errno not in _BAD_PATH:
                raise RunError(message) from error
            if self._folder and not os.path.isabs(location) and not os.path.isdir(self._folder):
                raise RunError(
                    f"the media folder {self._folder} is missing; see source.media_root."
                ) from None
            raise RowError("read", message) from None

    def _read_under_root(self, root: str, location: str) -> bytes:
        relative = posixpath.normpath(location.removeprefix(root))
        if self._is_remote and relative.split("/")[0] in ("", ".."):
            raise _outside_root(location)
        if root.startswith(("http://", "https://")):  # not by fsspec, which follows any redirect
            url = location if location.startswith(root) else root + quote(relative, errors="replace")
            return self._download_under_root(url)
        store, folder = fsspec.url_to_fs(root, **self._storage_options)
        path = posixpath.normpath(posixpath.join(folder, relative))
        return self._read_object(store, path, root + relative, is_own=True)

    def _download_under_root(self, url: str) -> bytes:
        get = partial(self._downloader.get, headers=self._storage_options.get("headers"))
        try:
            content = get(url)
        except (web.Unreachable, web.Denied) as error:
            if self._last_read is None and isinstance(error, web.Denied):
                raise
            if not _reads_any(get, [self._last_read] if self._last_read else []):
                raise RunError(error.message) from None
            content = get(url)  # an outage may have just ended
        self._last_read = url
        return content

    def _read_object(self, store: fsspec.AbstractFileSystem, path: str, url: str, is_own: bool) -> bytes:
        was_up = False
        try:
            for attempt in attempts(web.RETRY_DELAYS_S, lambda error: _fault_of_name(error) is None):
                # Also checked before the last attempt, or the end of an outage would look like a bad file.
                is_last = attempt.retry_state.attempt_number > len(web.RETRY_DELAYS_S)
                was_up = is_last and is_own and self._is_up(store, path)
                with attempt:
                    content = self._download(store, path)
        except Exception as error:  # each store has exceptions of its own, whose text may hold a token
            fault = _fault_of_name(error)
            message = f"cannot read {printable(url)}: {fault or type(error).__name__}."
            is_outage = is_own and not fault and not (was_up and self._is_up(store, path))
            raise (RunError(message) if is_outage else RowError("read", message)) from None
        self._last_read = path if is_own else self._last_read
        self._check_size(len(content), url)
        return content

    def _is_up(self, store: fsspec.AbstractFileSystem, refused: str) -> bool:
        """Whether any other file can be read from the root's storage."""

        def read(path: str) -> None:
            store.cat_file(path, start=0, end=1)
            self._last_read = path

        assert self._root_url is not None
        folders = islice(store.walk(self._root_url), _FOLDERS_TRIED)
        listed = (
            f"{folder}/{name}" for folder, _, names in folders for name in names[:: len(names) // 4 + 1]
        )
        others = chain([self._last_read] if self._last_read else [], listed)
        return _reads_any(read, islice((path for path in others if path != refused), _FILES_TRIED))

    def _download(self, store: fsspec.AbstractFileSystem, path: str) -> bytes:
        """Most objects are small, and take one request. A larger one is measured before it is read."""
        reserve(_SMALL_OBJECT_BYTES)
        content: bytes = store.cat_file(path, start=0, end=_SMALL_OBJECT_BYTES)
        if len(content) < _SMALL_OBJECT_BYTES:
            return content
        reserve(min(store.size(path), self._max_bytes + 1))
        return store.cat_file(path, start=0, end=self._max_bytes + 1)

    def _check_size(self, size: int, location: str) -> None:
        if size > self._max_bytes:
            limit = f"limits.max_media_bytes ({self._max_bytes})"
            raise RowError("read", f"{printable(location)} is larger than {limit}.")


def _fault_of_name(error: Exception) -> str | None:
    if isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError):
        return "no such file"
    is_bad = isinstance(error, UnicodeError) or any(code in str(error.__cause__) for code in _BAD_KEY)
    return "empty, or a bad name" if is_bad else None


def _reads_any(read: Callable[[str], object], names: Iterable[str]) -> bool:
    with suppress(Exception):  # from listing the names
        for name in names:
            with suppress(Exception):
                read(name)
                return True
    return False


def _outside_root(location: str) -> RowError:
    return RowError("read", f"{printable(location)} is outside source.media_root, and the dataset is remote.")
