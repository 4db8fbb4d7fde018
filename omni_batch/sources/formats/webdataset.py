"""WebDataset tars: consecutive members that share a name up to its first dot are one row."""

import io
import json
import posixpath
import tarfile
from collections.abc import Iterator
from itertools import groupby, islice
from typing import Any, Self

import numpy as np
import pyarrow as pa

from omni_batch.arrow.encoding import encode_tensor
from omni_batch.sources.cells import MEDIA, TENSOR, media_feature, modality_of
from omni_batch.sources.reader import MARK_BYTES, Batch, FileReader, Scan, gather
from omni_batch.sources.schemas import with_features
from omni_batch.sources.skipped import Skipped
from omni_batch.sources.storage import escaped
from omni_batch.sources.values import JSON, Record, to_batch

KEY = "__key__"
# The conventions of the webdataset library. Anything else, pickles included, stays bytes.
TYPES = {
    **dict.fromkeys(("txt", "text", "transcript", "caption"), pa.string()),
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), pa.int64()),
    **dict.fromkeys(("json", "jsn"), JSON),
    "npy": TENSOR,
}

Member = tuple[str, str, tarfile.TarInfo, bytes | None]  # key, column, header, content if wanted


class WebDatasetReader(FileReader):
    def scan(self, limit: int | None) -> Scan:
        columns: dict[str, None] = {}
        marks: list[tuple[int, int]] = []
        num_rows, marked = 0, 0
        skipped: list[str] = []
        for members in islice(self._samples(0, [], skipped), limit):
            offset = members[0][2].offset
            if self.file.codec is None and offset - marked >= MARK_BYTES:
                marks.append((num_rows, offset))
                marked = offset
            columns |= dict.fromkeys(column for _, column, _, _ in members)
            num_rows += 1
        schema = pa.schema({KEY: pa.string()} | {column: _type_of(column) for column in columns})
        features = {name: media_feature(kind) for name in columns if (kind := modality_of(f"_.{name}"))}
        return Scan(
            num_rows, with_features(schema, features), marks, num_rows != limit, Skipped.files(skipped)
        )

    def read(self, scan: Scan, start: int, schema: pa.Schema) -> Iterator[Batch]:
        row, offset = scan.mark_before(start)
        samples = islice(self._samples(offset, schema.names, []), start - row, None)
        sized = ((members, sum(len(content or b"") for *_, content in members)) for members in samples)
        for group in gather(sized):
            yield to_batch([_record(members) for members in group], schema)

    def _samples(self, offset: int, wanted: list[str], skipped: list[str]) -> Iterator[list[Member]]:
        """The names of members that belong to no row are added to `skipped`."""
        by_key = groupby(self._members(offset, wanted, skipped), lambda member: member[0])
        return (list(members) for _, members in by_key)

    def _members(self, offset: int, wanted: list[str], skipped: list[str]) -> Iterator[Member]:
        with (
            self.file.stream(offset) as stream,
            tarfile.open(
                fileobj=stream, mode="r|" if self.file.codec else "r:", tarinfo=_StrictInfo, ignore_zeros=True
            ) as tar,
        ):
            end = -1
            while header := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every header
                end = tar.offset
                header.name = escaped(header.name)
                folder, name = posixpath.split(header.name.removeprefix("./"))
                stem, _, column = name.partition(".")
                if header.isdir():
                    continue
                if not stem or not column:
                    skipped.append(f"{self.name}/{header.name}")
                    continue
                column = column.lower()
                member = tar.extractfile(header) if column in wanted and header.isfile() else None
                yield posixpath.join(folder, stem), column, header, member.read() if member else None
            if tar.offset == end:
                raise tarfile.ReadError("it is cut short: the closing blocks are missing")


class _StrictInfo(tarfile.TarInfo):
    """tarfile takes a damaged header for the end of the archive, or skips it, and rows would be lost."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(tar)
        except (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError) as error:  # type: ignore[attr-defined]
            raise tarfile.ReadError(f"{error} at byte {tar.offset}") from None


def _type_of(column: str) -> pa.DataType:
    return MEDIA if modality_of(f"_.{column}") else TYPES.get(column.rpartition(".")[2], pa.binary())


def _record(members: list[Member]) -> Record:
    record: dict[str, Any] = {KEY: members[0][0]}
    for _, column, header, content in members:
        if column in record:
            return f"{header.name} is in the archive twice"
        if not header.isfile():
            return f"{header.name} is a link, not a file; pack the archive with tar -h --hard-dereference"
        try:
            record[column] = None if content is None else _cell(content, header.name, _type_of(column))
        except Exception as error:  # a damaged NumPy header alone raises half a dozen kinds
            return f"cannot read {header.name}: {error}"
    return record


def _cell(content: bytes, name: str, kind: pa.DataType) -> Any:
    if kind == MEDIA:
        return {"bytes": content, "path": name}
    if kind == pa.string():
        return content.decode("utf-8-sig")
    if kind == pa.int64():
        return int(content)
    if kind == JSON:
        return json.loads(content)
    if kind == TENSOR:
        return encode_tensor(np.lib.format.read_array(io.BytesIO(content), allow_pickle=False))
    return content
