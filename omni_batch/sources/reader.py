"""What every format provides: a scan when the job is planned, then rows on demand."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import pyarrow as pa
from blake3 import blake3

from omni_batch.arrow.types import without_views
from omni_batch.sources.skipped import Skipped
from omni_batch.sources.storage import StoredFile

BATCH_ROWS = 8192
BATCH_BYTES = 32 << 20
# Seeking to a mark and skipping this far takes milliseconds, and a terabyte has only 65,000 of them.
MARK_BYTES = 16 << 20


@dataclass(frozen=True, slots=True)
class Scan:
    num_rows: int
    schema: pa.Schema
    marks: list[tuple[int, int]] = field(default_factory=list)  # seek points: a row and its offset
    is_whole: bool = True  # false if it stopped at the limit
    skipped: Skipped = field(default_factory=Skipped)
    digest: str | None = None  # of the content, where that was cheap to hash
    members: bytes = b""  # hashes of the names of a folder's files, in the order of their rows
    metadata: tuple[str, str | None] | None = None  # the fingerprint and digest of its metadata file

    def mark_before(self, row: int) -> tuple[int, int]:
        return max((mark for mark in self.marks if mark[0] <= row), default=(0, 0))


@dataclass(frozen=True, slots=True)
class Batch:
    table: pa.Table
    errors: dict[int, str] = field(default_factory=dict)


class Reader(ABC):
    """The rows of one source file."""

    name: str
    num_bytes: int
    fingerprint: str
    declares_types = True  # false where the types are inferred from the values
    files: Sequence[StoredFile] = ()  # those that the fingerprint stands for
    members: Sequence[StoredFile] = ()  # of a folder: the files that are its rows, or that its rows name
    metadata: FileReader | None = None  # of a folder: the file that holds its rows

    def arrange(self, places: Sequence[int]) -> None:
        """Give the rows in this order of `members`. Only for a folder whose files are its rows."""
        raise NotImplementedError

    def new_fingerprint(self) -> str | None:
        """The fingerprint of the file that holds the rows, if that has changed since it was listed."""
        return None

    @abstractmethod
    def scan(self, limit: int | None) -> Scan:
        """Count the rows and find their schema. May stop after `limit` rows."""

    @abstractmethod
    def read(self, scan: Scan, start: int, schema: pa.Schema) -> Iterator[Batch]:
        """The rows from `start` to the file's end, lazily. The caller casts them to `schema`."""


class FileReader(Reader):
    def __init__(self, file: StoredFile) -> None:
        self.file = file
        self.name = file.name
        self.num_bytes = file.size
        self.fingerprint = file.fingerprint
        self.files = [file]

    def new_fingerprint(self) -> str | None:
        current = self.file.current_fingerprint()
        return None if current == self.fingerprint else current


def folder_fingerprint(members: Sequence[StoredFile], of_metadata: str = "") -> str:
    versions = "\0".join(f"{file.name}\0{file.fingerprint}" for file in members)
    return blake3(f"{of_metadata}\0{versions}".encode()).hexdigest(16)


def blank(num_rows: int) -> pa.Table:
    """Rows with no columns; cast to a schema, they are null."""
    return pa.table({"": pa.nulls(num_rows)}).select([])


def unreadable(num_rows: int, cause: str) -> Iterator[Batch]:
    for start in range(0, num_rows, BATCH_ROWS):
        count = min(BATCH_ROWS, num_rows - start)
        yield Batch(blank(count), dict.fromkeys(range(count), cause))


def gather[T](sized: Iterable[tuple[T, int]]) -> Iterator[list[T]]:
    """Rows, each given with its size in bytes, in groups. As Python objects they take several times that."""
    group: list[T] = []
    num_bytes = 0
    for row, size in sized:
        group.append(row)
        num_bytes += size
        if len(group) == BATCH_ROWS or num_bytes >= BATCH_BYTES // 4:
            yield group
            group, num_bytes = [], 0
    if group:
        yield group


def slices(table: pa.Table) -> Iterator[pa.Table]:
    """The table in pieces within the batch limits; a single row may exceed them."""
    plain = pa.schema(map(without_views, table.schema), table.schema.metadata)
    for start in range(0, table.num_rows, BATCH_ROWS):
        piece = table.slice(start, min(BATCH_ROWS, table.num_rows - start))
        yield from _halves(piece if plain == table.schema else piece.cast(plain))


def _halves(table: pa.Table) -> Iterator[pa.Table]:
    if table.num_rows == 1 or _bytes_in(table) <= BATCH_BYTES:
        yield table
    else:
        yield from _halves(table.slice(0, table.num_rows // 2))
        yield from _halves(table.slice(table.num_rows // 2))


def _bytes_in(table: pa.Table) -> int:
    # Slicing does not shrink a dictionary, so counting one would end in batches of one row.
    return sum(column.nbytes for column in table.columns if not pa.types.is_dictionary(column.type))
