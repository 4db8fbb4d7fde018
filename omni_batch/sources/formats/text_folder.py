"""A folder of `.txt` or `.md` files: a row for each, with its `file_name` and its `text`."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from omni_batch.sources.reader import Batch, Reader, Scan, folder_fingerprint, gather
from omni_batch.sources.storage import StoredFile

_SCHEMA = pa.schema({"file_name": pa.string(), "text": pa.string()})
_MAX_BYTES = 1 << 30


class TextFolderReader(Reader):
    def __init__(self, files: Sequence[StoredFile]) -> None:
        self.files = self.members = self._in_order = files
        self.name, self.num_bytes = ".", sum(file.size for file in files)
        self.fingerprint = folder_fingerprint(files)

    def arrange(self, places: Sequence[int]) -> None:
        self._in_order = [self.members[place] for place in places]

    def scan(self, limit: int | None) -> Scan:
        return Scan(len(self.files), _SCHEMA)

    def read(self, scan: Scan, start: int, schema: pa.Schema) -> Iterator[Batch]:
        for files in gather((file, file.size + 4096) for file in self._in_order[start:]):
            texts: list[str | None] = [None] * len(files)
            errors = {}
            for place, file in enumerate(files if "text" in schema.names else ()):
                try:
                    texts[place] = _text_of(file)
                except (ValueError, OSError) as error:
                    errors[place] = f"{file.name}: {error}"
            yield Batch(pa.table([[file.name for file in files], texts], schema=_SCHEMA), errors)


def _text_of(file: StoredFile) -> str:
    """Line endings stay as they are, so that offsets into the text are offsets into the file's."""
    with file.stream() as stream:
        content = stream.read(min(_MAX_BYTES + 1, _MAX_BYTES + 1 if file.codec else file.size))
    if len(content) > _MAX_BYTES:
        raise ValueError("it is larger than 1 GB. Cut it into several files")
    if b"\0" in content:
        raise ValueError("it holds NUL bytes, as UTF-16 does. Save it as UTF-8")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not UTF-8 (at byte {error.start}). Save it as UTF-8") from None
