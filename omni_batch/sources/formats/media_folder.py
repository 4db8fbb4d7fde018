"""A folder of images, audio or video: a row for each file, or for each row of its `metadata` file."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa
from blake3 import blake3

from omni_batch.records import Modality
from omni_batch.sources.cells import MEDIA, media_feature, modality_of
from omni_batch.sources.reader import BATCH_ROWS, Batch, Reader, Scan
from omni_batch.sources.schemas import conform, features_of, with_features
from omni_batch.sources.storage import StoredFile

FILE_NAME = "file_name"


class FileNames(Reader):
    """Stands in for the metadata file of a folder that has none."""

    def __init__(self, files: Sequence[StoredFile]) -> None:
        self._names = pa.table({FILE_NAME: pa.array([file.name for file in files], pa.string())})
        self.name = "."
        self.num_bytes = sum(file.size for file in files)
        self.fingerprint = ""

    def scan(self, limit: int | None) -> Scan:
        return Scan(self._names.num_rows, self._names.schema)

    def read(self, scan: Scan, start: int, schema: pa.Schema) -> Iterator[Batch]:
        for batch in self._names.slice(start).to_batches(BATCH_ROWS):
            yield Batch(pa.Table.from_batches([pa.concat_batches([batch])]))


class MediaFolderReader(Reader):
    """Adds a media column for each modality to rows that name files.

    `root` is the way from the media root to the source's folder.
    """

    def __init__(self, rows: Reader, files: Sequence[StoredFile], root: str) -> None:
        self._rows = rows
        self._folder = posixpath.join(root, posixpath.dirname(rows.name))
        present = {modality_of(file.name) for file in files}
        self._modalities: list[Modality] = [kind for kind in ("image", "audio", "video") if kind in present]
        self.name = rows.name
        self.num_bytes = rows.num_bytes
        self.declares_types = rows.declares_types
        versions = "\0".join(f"{file.name}\0{file.fingerprint}" for file in files)
        self.fingerprint = blake3(f"{rows.fingerprint}\0{versions}".encode()).hexdigest(16)

    def scan(self, limit: int | None) -> Scan:
        scan = self._rows.scan(limit)
        if FILE_NAME not in scan.schema.names:
            raise ValueError(
                f"it needs a column {FILE_NAME!r} naming each row's file; found {scan.schema.names}."
            )
        if taken := [kind for kind in self._modalities if kind in scan.schema.names]:
            raise ValueError(f"its column {taken[0]!r} has the name that the files are given. Rename it.")
        schema = pa.schema([*(pa.field(kind, MEDIA) for kind in self._modalities), *scan.schema])
        features = features_of(scan.schema) | {kind: media_feature(kind) for kind in self._modalities}
        return replace(scan, schema=with_features(schema, features))

    def read(self, scan: Scan, start: int, schema: pa.Schema) -> Iterator[Batch]:
        fields = {FILE_NAME: pa.string()} | {f.name: f.type for f in schema if f.name not in self._modalities}
        stored = pa.schema(fields)
        for batch in self._rows.read(scan, start, stored):
            table = conform(batch.table, stored)
            names = table[FILE_NAME].cast(pa.string()).to_pylist()
            for modality in self._modalities:
                cells = pa.array([self._cell(name, modality) for name in names], MEDIA)
                table = table.append_column(modality, cells)
            yield Batch(table, batch.errors)

    def _cell(self, name: str | None, modality: Modality) -> dict[str, str] | None:
        if not name:
            return None
        # A name of any other kind still gets a cell, so that it fails as media and is no text-only row.
        column = kind if (kind := modality_of(name)) in self._modalities else self._modalities[0]
        return {"path": posixpath.join(self._folder, name)} if column == modality else None
