"""A folder of PDFs and TIFFs: a row for each, with its `file_name` and its `document`."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from omni_batch.sources.cells import MEDIA
from omni_batch.sources.formats.media_folder import FILE_NAME, FileNames
from omni_batch.sources.reader import Batch, Scan, folder_fingerprint
from omni_batch.sources.storage import StoredFile

DOCUMENT = "document"


class DocumentFolderReader(FileNames):
    """`root` is the path from the media root to the source's folder."""

    def __init__(self, files: Sequence[StoredFile], root: str) -> None:
        super().__init__(files, with_labels=False)
        self.files = self.members = files
        self._root, self.fingerprint = root, folder_fingerprint(files)

    def scan(self, limit: int | None) -> Scan:
        scan = super().scan(limit)
        return replace(scan, schema=scan.schema.insert(0, pa.field(DOCUMENT, MEDIA)))

    def read(self, scan: Scan, start: int, schema: pa.Schema) -> Iterator[Batch]:
        for batch in super().read(scan, start, schema):
            cells = [
                {"path": posixpath.join(self._root, name)} for name in batch.table[FILE_NAME].to_pylist()
            ]
            yield Batch(batch.table.append_column(DOCUMENT, pa.array(cells, MEDIA)), batch.errors)
