"""From the job's `source` section to a reader for each file."""

import json
import os
import posixpath
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

import pyarrow as pa

from omni_batch.config.schema import SourceConfig
from omni_batch.errors import JobError, RunError
from omni_batch.secrets import bare_urls
from omni_batch.sources import detect, huggingface, memory
from omni_batch.sources.listing import Listing, Place, list_path
from omni_batch.sources.reader import Reader
from omni_batch.sources.skipped import Skipped
from omni_batch.sources.storage import suffix_of


@dataclass(frozen=True, slots=True)
class Located:
    format: str
    readers: list[Reader]
    media_root: str
    is_remote: bool = False
    pin: dict[str, Any] | None = None  # a hub dataset's id, revision and commit
    declared: pa.Schema | None = None  # by a dataset's card
    skipped: Skipped = field(default_factory=Skipped)


def locate(config: SourceConfig, known_pin: dict[str, Any] | None, with_labels: bool) -> Located:
    repo = _hub_id(config)
    if repo is None and config.revision is not None:
        raise JobError("source.revision: only a hub dataset, given by its id, has revisions.")
    if config.data is not None:
        _refuse(config, "subset", "format")
        reader = memory.reader_for(config.data, config.split, config.limit)
        return Located("python", [reader], _media_root(config) or os.getcwd())
    try:
        if repo is not None:
            pin = huggingface.pin_commit(repo, config, known_pin)
            folder = Place.of(f"hf://datasets/{repo}@{pin['commit']}", config.storage_options)
            listing, declared = _list_saved(folder, config) or huggingface.list_dataset(folder, config)
            return replace(_located(config, [listing], declared, with_labels), pin=pin)
        listed = [_list(Place.of(path, config.storage_options), config) for path in config.path]
        return _located(config, [listing for listing, _ in listed], listed[0][1], with_labels)
    except JobError, RunError, MemoryError:
        raise
    except Exception as error:  # a missing or forbidden path, or a dataset's card or state in any shape
        raise JobError(bare_urls(f"source.path: cannot read {', '.join(config.path)}: {error!r}")) from None


def _hub_id(config: SourceConfig) -> str | None:
    """`owner/name` is a hub id, unless it is on disk or looks like a mistyped local path."""
    match = huggingface.HUB_ID.fullmatch(config.path[0]) if len(config.path) == 1 else None
    if match is None or config.path[0].startswith("hf://"):
        return match[1] if match else None
    repo = match[1]
    wants_hub = any(value is not None for value in (config.subset, config.split, config.revision))
    looks_local = os.path.isdir(posixpath.dirname(repo)) or suffix_of(repo) in detect.BY_SUFFIX
    return None if os.path.exists(repo) or (looks_local and not wants_hub) else repo


def _list(place: Place, config: SourceConfig) -> tuple[Listing, pa.Schema | None]:
    info = None if place.is_web else place.info()
    if info and info["type"] == "directory":
        if (place / ".omni_batch").info():
            return _list_output(place, config), None
        if saved := _list_saved(place, config):
            return saved
        if config.subset is not None or config.split is not None or huggingface.has_card(place):
            return huggingface.list_dataset(place, config)
    listing = list_path(place)
    _refuse(config, "subset", "split")
    return listing, None


def _list_saved(folder: Place, config: SourceConfig) -> tuple[Listing, None] | None:
    if listing := huggingface.list_saved(folder, config.split):
        _refuse(config, "subset")
        return listing, None
    return None


def _list_output(folder: Place, config: SourceConfig) -> Listing:
    """An earlier job's parts. Unless it is complete, rows are missing from among them."""
    huggingface.choose("subset", config.subset, ["default"], None)
    huggingface.choose("split", config.split, ["train"], None)
    if json.loads((folder / "summary.json").text() or "{}").get("status") != "complete":
        raise JobError(
            f"source.path: the job that writes {folder.url} is not complete. Finish it, or read the rows "
            f"written so far from {(folder / 'data').url}."
        )
    return replace(list_path(folder / "data"), root=folder)


def _located(
    config: SourceConfig, listings: list[Listing], declared: pa.Schema | None, with_labels: bool
) -> Located:
    first = listings[0].root
    if any(listing.root.fs.protocol != first.fs.protocol for listing in listings):
        raise JobError("source.path: the paths of a list must all be on one kind of storage.")
    levels = zip(*(listing.root.path.split("/") for listing in listings), strict=False)
    shared = [names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)]
    root = Place(first.fs, "/".join(shared) or first.fs.root_marker)
    files = [file for listing in listings for file in listing.files(root.path)]
    exact = {file.name for listing in listings if listing.is_exact for file in listing.files(root.path)}
    if twice := [name for name, count in Counter(file.name for file in files).items() if count > 1]:
        raise JobError(f"source.path: {twice[0]} is listed twice.")

    media_root = _media_root(config) or root.url
    inside, folder = media_root.rstrip("/") + "/", root.url.rstrip("/") + "/"
    relative_folder = folder.removeprefix(inside) if folder.startswith(inside) else None
    format = detect.choose_format(config.format, files, exact)
    readers = detect.make_readers(format, files, exact, relative_folder, with_labels)
    ignored = [name for listing in listings for name in listing.ignored]
    skipped = Skipped.files([*detect.unread(files, readers), *ignored])
    return Located(format, readers, media_root, not root.is_local, declared=declared, skipped=skipped)


def _media_root(config: SourceConfig) -> str | None:
    root = config.media_root and config.media_root.removeprefix("file://")
    if root is None or "://" in root:
        return root
    if not os.path.isdir(root := os.path.abspath(os.path.expanduser(root))):
        raise JobError(f"source.media_root: {root} is not a folder.")
    return root


def _refuse(config: SourceConfig, *keys: str) -> None:
    for key in keys:
        if getattr(config, key) is not None:
            raise JobError(f"source.{key}: it means nothing for this kind of source. Remove it.")
