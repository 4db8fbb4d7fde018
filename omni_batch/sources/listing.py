"""Paths, folders and globs to the files that they name, in an order that every machine agrees on."""

import glob
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from omni_batch.errors import JobError
from omni_batch.secrets import bare_urls
from omni_batch.sources.storage import StoredFile, escaped, retrying

Info = dict[str, Any]
# Hidden files, and the working folders of Spark, Delta Lake and macOS. Cameras name files `_DSC1.jpg`.
IGNORED = re.compile(r"(^|/)(\.[^/]*/?|_[^/]*/|_(SUCCESS|metadata|common_metadata)$)")
_WEB = ("http://", "https://")


@dataclass(frozen=True, slots=True)
class Place:
    """A path on a file system."""

    fs: AbstractFileSystem
    path: str

    @classmethod
    def of(cls, url: str, options: dict[str, Any]) -> Place:
        if url.startswith(_WEB):
            options = {"retries": 0} | options  # or each of our tries would be four
        try:
            fs, path = url_to_fs(url, **options)
        except (ImportError, ValueError, TypeError) as error:
            raise JobError(bare_urls(f"source.path: cannot open {url}: {error}")) from None
        fs.invalidate_cache()  # fsspec shares file systems, and their listings, within a process
        return cls(fs, path)

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def is_web(self) -> bool:
        return self.path.startswith(_WEB)

    @property
    def url(self) -> str:
        return self.path if self.is_local else bare_urls(self.fs.unstrip_protocol(self.path))

    def __truediv__(self, name: str) -> Place:
        return Place(self.fs, posixpath.join(self.path, name))

    def info(self) -> Info | None:
        try:
            return _follow_link(retrying(lambda: self.fs.info(self.path), self.url))
        except FileNotFoundError, NotADirectoryError:
            return None

    def text(self) -> str | None:
        try:
            return retrying(lambda: self.fs.cat_file(self.path), self.url).decode("utf-8-sig", "replace")
        except FileNotFoundError, IsADirectoryError:
            return None


@dataclass(frozen=True, slots=True)
class Listing:
    """Files, and the folder that their names start from."""

    root: Place
    infos: list[Info]
    is_exact: bool = False  # the files were named explicitly, so none may be skipped
    ignored: list[str] = field(default_factory=list)  # hidden files and folders, from `root`

    def files(self, root: str | None = None) -> list[StoredFile]:
        start = len((self.root.path if root is None else root).rstrip("/"))
        clean = bare_urls if self.root.is_web else str
        fs = self.root.fs
        return [
            StoredFile.from_info(fs, info, clean(info["name"])[start:].lstrip("/")) for info in self.infos
        ]


def list_path(place: Place) -> Listing:
    """The file, the files below the folder, or those that match the glob."""
    info = place.info()
    if info and info["type"] != "directory":
        folder = posixpath.dirname(bare_urls(place.path) if place.is_web else place.path)
        return Listing(Place(place.fs, folder), [info], is_exact=True)
    if info:
        return _listing(place, _below(place))
    if place.is_web or not glob.has_magic(place.path):
        raise JobError(f"source.path: {place.url} does not exist.")
    if any("**" in name and name != "**" for name in place.path.split("/")):
        raise JobError(
            f"source.path: in {place.url}, ** must stand alone between slashes, as in **/*.parquet."
        )
    root = posixpath.dirname(re.split(r"[*?\[]", place.path)[0])
    infos: dict[str, Info] = {}
    for match in retrying(lambda: place.fs.glob(place.path, detail=True), place.url).values():
        match = _follow_link(match)
        found = _below(Place(place.fs, match["name"])) if match["type"] == "directory" else [match]
        infos |= {info["name"]: info for info in found}
    if not infos:
        raise JobError(f"source.path: nothing matches {place.url}.")
    return _listing(Place(place.fs, root), infos.values())


def list_named(root: Place, names: Iterable[str]) -> Listing:
    """These files of a folder, with one request for each subfolder instead of each file."""
    paths = [(root / name).path for name in names]
    infos: dict[str, Info] = {}
    for folder in dict.fromkeys(map(posixpath.dirname, paths)):
        infos |= {info["name"]: info for info in _entries(Place(root.fs, folder))}
    if missing := [path for path in paths if path not in infos]:
        raise JobError(f"source.path: the dataset's file {Place(root.fs, missing[0]).url} is missing.")
    return Listing(root, [_follow_link(infos[path]) for path in paths])


def _entries(folder: Place) -> list[Info]:
    return retrying(lambda: folder.fs.ls(folder.path, detail=True), folder.url)


def _below(folder: Place) -> Iterator[Info]:
    if not folder.is_local:
        found = retrying(lambda: folder.fs.find(folder.path, detail=True), folder.url)
        yield from (info for info in found.values() if not info["name"].endswith("/"))
        return
    # fsspec's own walk passes over linked and unreadable folders in silence.
    for info in _entries(folder):
        info = _follow_link(info)
        if info["type"] != "directory":
            yield info
        elif IGNORED.search(posixpath.basename(info["name"]) + "/"):
            yield info | {"name": info["name"] + "/"}  # to be counted, and not searched
        elif not f"{os.path.realpath(folder.path)}/".startswith(f"{os.path.realpath(info['name'])}/"):
            yield from _below(Place(folder.fs, info["name"]))


def _follow_link(info: Info) -> Info:
    if not info.get("islink") or not os.path.exists(info["name"]):
        return info
    return LocalFileSystem().info(os.path.realpath(info["name"])) | {"name": info["name"]}


def _listing(root: Place, infos: Iterable[Info]) -> Listing:
    shown, ignored = [], set()
    for info in infos:
        name = info["name"][len(root.path) :]
        if match := IGNORED.search(name):
            ignored.add(escaped(name[: match.end()].lstrip("/")))
        else:
            shown.append(info)
    return Listing(root, sorted(shown, key=lambda info: info["name"]), ignored=sorted(ignored))
