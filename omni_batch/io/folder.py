"""The output folder as a set of files, each of which appears whole or not at all."""

import errno
import glob
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import fsspec
from fsspec.implementations.local import LocalFileSystem, make_path_posix

from omni_batch.errors import JobError, RunError
from omni_batch.io.retry import attempts
from omni_batch.secrets import storage_redactor

Data = bytes | memoryview

STATE = ".omni_batch"
TEMPORARY = f"{STATE}/tmp"  # where a file is written before it is renamed into place

RETRY_DELAYS_S: tuple[float, ...] = (0.5, 1, 2, 4, 8, 15, 30, 60)
# On these a put is atomic. Anywhere else a temporary file is written and renamed.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "abfs", "az", "oss", "hf", "memory"}
_MOVING_THREADS = 32
_DISK_FULL = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_NETWORK_DISK_OUTAGE = {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.ENOTCONN}


class Folder:
    """Names are relative, with `/` between their parts. Outages are retried, then raised as `RunError`."""

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None = None) -> None:
        self._options = dict(storage_options or {})
        self._hide = storage_redactor([url], self._options)
        try:
            self._fs, root = open_url(url, self._options)
        except Exception as error:  # each file system has its own errors
            raise JobError(self._hide(f"output.path: cannot open {url}: {error}")) from None
        self._fs.dircache.use_listings_cache = False  # other runners write here too
        self._root = root.rstrip("/")
        self._reached = False
        self._patient = True
        self.local_path = Path(root) if isinstance(self._fs, LocalFileSystem) else None
        self.url = root if self.local_path else url.rstrip("/")
        # Called before rows are committed. A lease sets it to a check that the lease is still held.
        self.fence: Callable[[], None] = lambda: None

    def __str__(self) -> str:
        return self._hide(self.url)

    def __reduce__(self) -> tuple[Any, ...]:
        return Folder, (self.url, self._options)

    def below(self, directory: str) -> Folder:
        """A folder within this one, over the same connection."""
        inner = object.__new__(Folder)
        vars(inner).update(vars(self), _root=self._path(directory), url=f"{self.url}/{directory}")
        inner.local_path, inner.fence = self.local_path and self.local_path / directory, lambda: None
        return inner

    @contextmanager
    def without_retries(self) -> Iterator[None]:
        self._patient = False
        try:
            yield
        finally:
            self._patient = True

    def read(self, name: str) -> bytes:
        """Raises `FileNotFoundError` if there is no such file."""
        return self._attempt(f"read {name}", lambda: self._fs.cat_file(self._path(name)))

    def read_many(self, lengths: Mapping[str, int | None]) -> list[bytes]:
        """The first bytes of each file, or all for None, fetched concurrently where the storage can."""
        paths, ends = [self._path(name) for name in lengths], list(lengths.values())

        def fetch() -> list[bytes]:
            found = self._fs.cat_ranges(paths, [0] * len(paths), ends, on_error="return")
            for item in found:
                if isinstance(item, Exception):
                    raise item
            return list(found)

        return self._attempt(f"read {next(iter(lengths))}", fetch) if lengths else []

    def load[T](self, name: str, parse: Callable[[BinaryIO], T]) -> T:
        """Call `parse` on the open file and return its result. It may read only part of the file."""

        def load() -> T:
            with self._fs.open(self._path(name), "rb", cache_type="none") as file:
                return parse(file)

        return self._attempt(f"read {name}", load)

    def write(self, name: str, data: Data) -> None:
        self.write_many({name: data})

    def write_many(self, files: Mapping[str, Data]) -> None:
        """Each file is atomic and durable; the set is not."""
        if files:
            self._attempt(f"write {next(iter(files))}", lambda: self._put(files), may_be_missing=False)

    def upload(self, name: str, local: str) -> None:
        """As `write`, from a local file that need not fit in memory."""

        def put() -> None:
            if self.local_path:
                self._put_local(name, Path(local), os.replace)
            elif self._is_object_store:
                self._fs.put_file(local, self._path(name))
            else:
                self._put_aside(name, partial(self._fs.put_file, local))

        self._attempt(f"write {name}", put, may_be_missing=False)

    def create(self, name: str, data: bytes) -> bool:
        """Write a file unless it exists. Of several concurrent writers, exactly one succeeds."""

        def create() -> bool:
            try:
                if self.local_path:
                    self._put_local(name, data, _link)
                else:
                    self._make_parent(name)
                    self._fs.pipe_file(self._path(name), data, mode="create")
            except OSError:  # stores differ in how they report a failed precondition
                if self._fs.exists(self._path(name)):
                    return False
                raise
            return True

        return self._attempt(f"write {name}", create, may_be_missing=False)

    def delete(self, names: Sequence[str]) -> None:
        """Files that are already gone are no error."""

        def delete() -> None:
            paths = [self._path(name) for name in names]
            if self._fs.async_impl and not glob.has_magic(self._root):  # `rm` takes its paths for patterns
                with suppress(FileNotFoundError):
                    self._fs.rm(paths)
                    return
            for path in paths:
                with suppress(FileNotFoundError):
                    self._fs.rm_file(path)

        if names:
            self._attempt(f"delete {names[0]}", delete)

    def delete_tree(self, directory: str) -> None:
        self.delete([f"{directory}/{name}" for name in self.sizes(directory)])
        if self.local_path:
            shutil.rmtree(self.local_path / directory, ignore_errors=True)

    def move(self, targets: Mapping[str, str]) -> None:
        """Give files new names. Each appears whole, and no bytes pass through this machine."""

        def move(name: str) -> None:
            origin, target = self._path(name), self._path(targets[name])
            if self.local_path:
                _make_directory(Path(target).parent)
                os.replace(origin, target)
            elif self._is_object_store:
                self._fs.cp_file(origin, target)
            else:
                self._make_parent(targets[name])
                self._fs.mv(origin, target)

        def attempt(name: str) -> None:
            self._attempt(f"move {name}", partial(move, name), may_be_missing=False)

        pool = ThreadPoolExecutor(_MOVING_THREADS if self._fs.async_impl else 1)
        try:
            list(pool.map(attempt, targets))
        finally:
            pool.shutdown(cancel_futures=True)
        if self.local_path:
            for directory in {Path(self._path(target)).parent for target in targets.values()}:
                self._attempt("sync the moved files", partial(_sync_directory, directory))
        elif self._is_object_store:
            self.delete(list(targets))

    def sizes(self, directory: str, prefix: str = "") -> dict[str, int]:
        """The size of each file at any depth under `directory`, by its name from there, in order."""
        path = self._path(directory)

        def find() -> dict[str, int]:
            if self.local_path:
                return _scan(path, prefix)
            found = self._fs.find(path, detail=True, **({"prefix": prefix} if self._fs.async_impl else {}))
            sizes = {name[len(path) + 1 :]: info["size"] for name, info in found.items()}
            return {name: size for name, size in sizes.items() if name.startswith(prefix)}

        try:
            found = self._attempt(f"list {directory}", find)
        except FileNotFoundError:
            return {}
        return {name: found[name] for name in sorted(found) if name and not name.endswith("/")}

    def entries(self) -> list[str]:
        """The names of the files and folders at the top."""
        try:
            paths = self._attempt("list the files", lambda: self._fs.ls(self._root, detail=False))
        except FileNotFoundError:
            return []
        if self._root in paths and self._fs.isfile(self._root):
            raise JobError(f"output.path: {self} is a file; name a folder.")
        return sorted(filter(None, (path[len(self._root) + 1 :].rstrip("/") for path in paths)))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    @property
    def _is_object_store(self) -> bool:
        protocol = self._fs.protocol
        return not _OBJECT_STORES.isdisjoint([protocol] if isinstance(protocol, str) else protocol)

    def _make_parent(self, name: str) -> None:
        if not self._is_object_store:
            self._fs.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)

    def _put(self, files: Mapping[str, Data]) -> None:
        if self._is_object_store:
            self._fs.pipe({self._path(name): bytes(data) for name, data in files.items()})
            return
        for name, data in files.items():
            if self.local_path:
                self._put_local(name, data, os.replace)
            else:
                self._put_aside(name, partial(self._fs.pipe_file, value=bytes(data)))

    def _put_aside(self, name: str, put: Callable[[str], None]) -> None:
        aside = f"{TEMPORARY}/{uuid.uuid4().hex}"
        self._make_parent(aside)
        self._make_parent(name)
        put(self._path(aside))
        self._fs.mv(self._path(aside), self._path(name))

    def _put_local(self, name: str, data: Data | Path, publish: Callable[[Path, Path], None]) -> None:
        target, aside = Path(self._path(name)), Path(self._path(TEMPORARY), uuid.uuid4().hex)
        _make_directory(aside.parent)
        _make_directory(target.parent)
        try:
            with aside.open("wb") as file:
                if isinstance(data, Path):
                    with data.open("rb") as source:
                        shutil.copyfileobj(source, file)
                else:
                    file.write(data)
                file.flush()
                os.fsync(file.fileno())
            publish(aside, target)
        finally:
            aside.unlink(missing_ok=True)
        _sync_directory(target.parent)

    def _attempt[T](self, what: str, action: Callable[[], T], may_be_missing: bool = True) -> T:
        # Storage that has never answered is more likely misconfigured than down.
        delays = RETRY_DELAYS_S if self._reached else RETRY_DELAYS_S[:1]

        def is_missing(error: Exception) -> bool:
            return may_be_missing and isinstance(error, FileNotFoundError | NotADirectoryError)

        try:
            result = attempts(delays, lambda e: self._patient and not is_missing(e) and self._may_pass(e))(
                action
            )
        except Exception as error:  # botocore's and aiohttp's errors are not OSErrors
            if is_missing(error):
                raise FileNotFoundError(f"cannot {what} in {self}: no such file.") from None
            raise RunError(self._explain(what, error)) from None
        self._reached = True
        return result

    def _may_pass(self, error: Exception) -> bool:
        code = getattr(error, "errno", None)
        if self.local_path:
            # ENOENT: a starting runner deleted the temporary file that was being written.
            return code in _NETWORK_DISK_OUTAGE or code == errno.ENOENT
        return code not in _DISK_FULL and not isinstance(error, PermissionError | FileNotFoundError)

    def _explain(self, what: str, error: Exception) -> str:
        full = getattr(error, "errno", None) in _DISK_FULL
        cause = "the disk is full. Free some space" if full else f"{type(error).__name__}: {error}. Fix that"
        return self._hide(f"cannot {what} in {self}: {cause}, and the same command resumes the job.")


def open_url(url: str, options: Mapping[str, Any]) -> tuple[fsspec.AbstractFileSystem, str]:
    """A file system and the path in it. fsspec alone would take `out::v2` and `local:out` to mean `out`."""
    if "://" not in url and not url.startswith("file:/"):
        return LocalFileSystem(skip_instance_cache=True, **options), make_path_posix(url).rstrip("/") or "/"
    *outer, last = url.split("::")
    if "://" not in last or not all("://" in link or link in fsspec.available_protocols() for link in outer):
        raise ValueError("in a URL, `::` joins file systems, so it cannot be part of a folder's name.")
    filesystem, path = fsspec.core.url_to_fs(url, skip_instance_cache=True, **options)
    return filesystem, path


def _scan(directory: str, prefix: str) -> dict[str, int]:
    """fsspec's local `find` takes no prefix, and fails if a file vanishes while it lists."""
    sizes: dict[str, int] = {}
    with os.scandir(directory) as entries:
        for entry in entries:
            if not entry.name.startswith(prefix):
                continue
            with suppress(FileNotFoundError):
                if entry.is_dir(follow_symlinks=False):
                    sizes |= {f"{entry.name}/{name}": size for name, size in _scan(entry.path, "").items()}
                else:
                    sizes[entry.name] = entry.stat().st_size
    return sizes


def _link(aside: Path, target: Path) -> None:
    try:
        os.link(aside, target)
    except OSError:  # also where there are no hard links, as on a mounted bucket
        if target.exists():
            raise
        os.replace(aside, target)


def _make_directory(path: Path) -> None:
    if not path.is_dir():
        _make_directory(path.parent)
        path.mkdir(exist_ok=True)
        _sync_directory(path.parent)


def _sync_directory(path: Path) -> None:
    with suppress(PermissionError):  # a parent of the output folder need not be readable
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise
        finally:
            os.close(descriptor)
