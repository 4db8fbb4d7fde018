"""A folder of images, audio or video: a row for each file, or for each row of its `metadata` file.

The columns are those of `datasets`' folder loaders, with the columns that name the files kept beside them.
"""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from omni_batch.records import Modality
from omni_batch.sources.cells import MEDIA, media_feature, modality_of
from omni_batch.sources.reader import BATCH_ROWS, Batch, FileReader, Reader, Scan, folder_fingerprint
from omni_batch.sources.schemas import conform, features_of, with_features
from omni_batch.sources.skipped import Skipped
from omni_batch.sources.storage import StoredFile

FILE_NAME = "file_name"
FILE_NAMES = "file_names"
LABEL = "label"


class FileNames(Reader):
    """Stands in for the metadata file of a folder that has none."""

    def __init__(self, files: Sequence[StoredFile], with_labels: bool) -> None:
        names = [file.name for file in files]
        self._table = pa.table({FILE_NAME: pa.array(names, pa.string())})
        if with_labels:
            self._table = _labelled(self._table, names)
        self._misnamed = [row for row, file in enumerate(files) if not file.has_utf8_name]
        self.name = "."
        self.num_bytes = sum(file.size for file in files)
        self.fingerprint = ""

    def arrange(self, places: Sequence[int]) -> None:
        self._table, misnamed = self._table.take(places), set(self._misnamed)
        self._misnamed = [row for row, place in enumerate(places) if place in misnamed]

    def scan(self, limit: int | None) -> Scan:
        return Scan(self._table.num_rows, self._table.schema)

    def read(self, scan: Scan, start: int, schema: pa.Schema) -> Iterator[Batch]:
        for batch in self._table.slice(start).to_batches(BATCH_ROWS):
            misnamed = [row - start for row in self._misnamed if 0 <= row - start < len(batch)]
            errors = dict.fromkeys(misnamed, "the file's name is not UTF-8; rename the file")
            yield Batch(pa.Table.from_batches([pa.concat_batches([batch])]), errors)
            start += len(batch)


@dataclass(frozen=True, slots=True)
class _MediaColumn:
    name: str
    named_by: str  # the column that holds its files' names
    modality: Modality | None  # None if it takes files of any kind
    is_list: bool


class MediaFolderReader(Reader):
    """Adds media columns to rows that name files.

    `root` is the path from the media root to the source's folder. `media` are the files that the rows may
    name, and `covered` the names of those that no other metadata file is nearer to.
    """

    def __init__(
        self, rows: Reader, media: Sequence[StoredFile], root: str, covered: Sequence[str] = ()
    ) -> None:
        self._rows, self._covered = rows, covered
        self._folder = posixpath.join(root, posixpath.dirname(rows.name))
        present = {modality_of(file.name) for file in media}
        self._modalities: list[Modality] = [kind for kind in ("image", "audio", "video") if kind in present]
        self.name = rows.name
        self.num_bytes = rows.num_bytes
        self.declares_types = rows.declares_types
        self.files = [*rows.files, *media]
        self.members, self.metadata = media, rows if isinstance(rows, FileReader) else None
        self.fingerprint = folder_fingerprint(media, rows.fingerprint)

    def arrange(self, places: Sequence[int]) -> None:
        self._rows.arrange(places)

    def new_fingerprint(self) -> str | None:
        return self._rows.new_fingerprint()

    def scan(self, limit: int | None) -> Scan:
        scan = self._rows.scan(limit)
        columns = self._media_columns(scan.schema)
        if not columns:
            raise ValueError(
                f"it needs a column that names each row's files: {FILE_NAME} or *_{FILE_NAME}, or a list in "
                f"{FILE_NAMES} or *_{FILE_NAMES}. Found {scan.schema.names}."
            )
        if FILE_NAME in scan.schema.names and (taken := set(self._modalities) & set(scan.schema.names)):
            raise ValueError(f"its column {min(taken)!r} has the name that the files are given. Rename it.")
        columns = [column for column in columns if column.name not in scan.schema.names]
        fields = [pa.field(column.name, pa.list_(MEDIA) if column.is_list else MEDIA) for column in columns]
        features = {column.name: feature for column in columns if (feature := self._feature(column))}
        return replace(
            scan,
            schema=with_features(pa.schema([*fields, *scan.schema]), features_of(scan.schema) | features),
            skipped=scan.skipped + self._unnamed(scan),
        )

    def read(self, scan: Scan, start: int, schema: pa.Schema) -> Iterator[Batch]:
        columns = [
            column
            for column in self._media_columns(scan.schema)
            if column.name in schema.names
            and column.name in scan.schema.names
            and scan.schema.field(column.name).type in (MEDIA, pa.list_(MEDIA))
        ]
        added = {column.name for column in columns}
        fields = {column.named_by: scan.schema.field(column.named_by).type for column in columns}
        stored = pa.schema(fields | {field.name: field.type for field in schema if field.name not in added})
        for batch in self._rows.read(scan, start, stored):
            table = conform(batch.table, stored)
            for column in columns:
                table = table.append_column(column.name, self._cells(table[column.named_by], column))
            yield Batch(table, batch.errors)

    def _media_columns(self, schema: pa.Schema) -> list[_MediaColumn]:
        columns, others = [], []
        for field in schema:
            is_list = pa.types.is_list(field.type) or pa.types.is_large_list(field.type)
            key, plural = (FILE_NAMES, "s") if is_list else (FILE_NAME, "")
            if field.name == key:
                columns += [_MediaColumn(kind + plural, key, kind, is_list) for kind in self._modalities]
            elif field.name.endswith(f"_{key}"):
                others.append(_MediaColumn(field.name.removesuffix(f"_{key}"), field.name, None, is_list))
        taken = {column.name for column in columns}
        return [*columns, *(column for column in others if column.name not in taken)]

    def _feature(self, column: _MediaColumn) -> dict[str, Any] | None:
        if column.modality is None and len(self._modalities) > 1:
            return None
        feature = media_feature(column.modality or self._modalities[0])
        return {"_type": "List", "feature": feature} if column.is_list else feature

    def _unnamed(self, scan: Scan) -> Skipped:
        """The files that no row names."""
        unnamed = set(self._covered if scan.is_whole else ())
        folder = posixpath.dirname(self.name)
        naming = pa.schema({scan.schema.field(each.named_by) for each in self._media_columns(scan.schema)})
        for batch in self._rows.read(scan, 0, naming) if unnamed else ():
            names = (name for column in batch.table.columns for cell in _names(column) for name in cell or ())
            unnamed.difference_update(posixpath.normpath(posixpath.join(folder, name)) for name in names)
        return Skipped.files(unnamed)

    def _cells(self, naming: pa.ChunkedArray, column: _MediaColumn) -> pa.Array:
        rows = [
            None
            if names is None
            else [{"path": posixpath.join(self._folder, n)} for n in names if self._belongs(n, column)]
            for names in _names(naming)
        ]
        if column.is_list:
            return pa.array(rows, pa.list_(MEDIA))
        return pa.array([cells[0] if cells else None for cells in rows], MEDIA)

    def _belongs(self, name: str, column: _MediaColumn) -> bool:
        # A name of any other kind still gets a cell, so that it fails as media and is no text-only row.
        modality = kind if (kind := modality_of(name)) in self._modalities else self._modalities[0]
        return column.modality in (modality, None)


def _names(column: pa.ChunkedArray) -> list[list[str] | None]:
    """The file names in each cell, with backslashes replaced by slashes."""
    cells = (cell if isinstance(cell, list | None) else [cell] for cell in column.to_pylist())
    return [
        cell and [str(name).replace("\\", "/") for name in cell if name not in (None, "")] for cell in cells
    ]


def _labelled(table: pa.Table, names: list[str]) -> pa.Table:
    """Files that lie at one depth in several folders have their folder's name as a class label."""
    folders = [posixpath.basename(posixpath.dirname(name)) for name in names]
    classes = {label: number for number, label in enumerate(sorted(set(folders)))}
    if len(classes) < 2 or len({name.count("/") for name in names}) > 1:
        return table
    table = table.append_column(LABEL, pa.array([classes[folder] for folder in folders], pa.int64()))
    return table.cast(with_features(table.schema, {LABEL: {"_type": "ClassLabel", "names": list(classes)}}))
