"""JSON Lines, JSON arrays and OpenAI batch files."""

import json
from codecs import BOM_UTF8
from collections.abc import Iterator
from itertools import islice
from lzma import LZMAError
from typing import IO, Any

import ijson
import pyarrow as pa

from omni_batch.sources.reader import MARK_BYTES, Batch, FileReader, Scan, gather
from omni_batch.sources.storage import suffix_of
from omni_batch.sources.values import JSON, Record, infer_schema, to_batch

OPENAI_COLUMNS = pa.schema(
    {"custom_id": pa.string(), "method": pa.string(), "url": pa.string(), "body": JSON}
)


class JsonReader(FileReader):
    declares_types = False

    def scan(self, limit: int | None) -> Scan:
        schema, num_rows = pa.schema([]), 0
        marks: list[tuple[int, int]] = []
        first: Record = {}
        for records in gather(islice(self._records(marks=marks), limit)):
            first = first if num_rows else records[0]
            schema = self._infer(records, schema)
            num_rows += len(records)
        if isinstance(first, str) and not schema.names:
            raise ValueError(
                f"no row is a JSON object in UTF-8 ({first}). JSON Lines has one object a line; a file that "
                "holds one array must be named .json."
            )
        return Scan(num_rows, schema, marks, is_whole=num_rows != limit)

    def read(self, scan: Scan, start: int, schema: pa.Schema) -> Iterator[Batch]:
        row, offset = scan.mark_before(start)
        for records in gather(self._records(offset, skip=start - row)):
            yield to_batch(records, schema)

    def holds_openai_requests(self) -> bool:
        try:
            head = [record for record, _ in islice(self._records(), 10) if isinstance(record, dict)]
        except (OSError, EOFError, LZMAError):
            return False  # it does not decompress, which the scan will report
        return any({"custom_id", "url", "body"} <= record.keys() for record in head)

    def _infer(self, records: list[Record], known: pa.Schema) -> pa.Schema:
        return infer_schema(records, known)

    def _records(
        self, offset: int = 0, skip: int = 0, marks: list[tuple[int, int]] | None = None
    ) -> Iterator[tuple[Record, int]]:
        """Each row with its size. Offsets that a later read can start from are added to `marks`."""
        with self.file.stream(offset) as stream:
            if offset == 0 and stream.peek(3).startswith(BOM_UTF8):
                offset += len(stream.read(3))
            # Only lines are ever marked. A `.json` file may hold them too, as `datasets` writes it.
            layout = _layout(stream.peek(), self.name) if offset <= len(BOM_UTF8) else None
            if layout is not None:
                yield from islice(_values(stream, layout), skip, None)
                return
            row, marked = 0, offset
            for line in stream:
                if not line.isspace():
                    if marks is not None and self.file.codec is None and offset - marked >= MARK_BYTES:
                        marks.append((row, offset))
                        marked = offset
                    if row >= skip:
                        yield _parse(line), len(line)
                    row += 1
                offset += len(line)


class OpenAIBatchReader(JsonReader):
    """`body` stays JSON text, as its keys and their types differ from line to line."""

    def _infer(self, records: list[Record], known: pa.Schema) -> pa.Schema:
        fixed = OPENAI_COLUMNS.names
        others: list[Record] = [
            {key: value for key, value in record.items() if key not in fixed}
            for record in records
            if isinstance(record, dict)
        ]
        return infer_schema(others, known if known.names else OPENAI_COLUMNS)


def _layout(head: bytes, name: str) -> str | None:
    """Where ijson finds the rows of a file that starts so; None for one row a line."""
    head = head.lstrip()
    if suffix_of(name) in (".jsonl", ".ndjson") or not head:
        return None
    if head.startswith(b"["):
        return "item"
    first_line, line_end, _ = head.partition(b"\n")
    return "" if line_end and not first_line.rstrip().endswith(b"}") else None


def _parse(line: bytes) -> Record:
    try:
        return _as_record(json.loads(line.removeprefix(BOM_UTF8).decode()))
    except json.JSONDecodeError as error:
        return f"the line is not valid JSON: {error.msg}, character {error.pos + 1}"
    except (ValueError, RecursionError) as error:
        return f"the line is not valid JSON: {error}"


def _as_record(value: Any) -> Record:
    return value if isinstance(value, dict) else f"expected a JSON object, found {json.dumps(value)[:40]}"


def _values(stream: IO[bytes], prefix: str) -> Iterator[tuple[Record, int]]:
    counted = _Counted(stream)
    for value in ijson.items(counted, prefix, use_float=True, multiple_values=not prefix):
        size, counted.num_bytes = counted.num_bytes, 0
        yield _as_record(value), size


class _Counted:
    """Counts what ijson reads, as it does not tell the size of a value."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.num_bytes = 0

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self.num_bytes += len(data)
        return data
