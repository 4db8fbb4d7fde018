"""From the job's `source` section to a reader for each file."""

import posixpath
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from omni_batch.config.schema import SourceConfig
from omni_batch.sources.formats.parquet import ParquetReader
from omni_batch.sources.listing import Place, list_path
from omni_batch.sources.reader import Reader


@dataclass(frozen=True, slots=True)
class Located:
    format: str
    readers: list[Reader]
    media_root: str
    is_remote: bool = False
    pin: dict[str, Any] | None = None
    declared: pa.Schema | None = None


def locate(config: SourceConfig, pin: dict[str, Any] | None) -> Located:
    listings = [list_path(Place.of(path, config.storage_options)) for path in config.path]
    root = posixpath.commonpath([listing.root.path for listing in listings])
    files = [file for listing in listings for file in listing.files(root) if file.name.endswith(".parquet")]
    return Located("parquet", [ParquetReader(file) for file in files], config.media_root or root)
