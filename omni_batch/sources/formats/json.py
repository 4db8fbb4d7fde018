"""JSON Lines, JSON arrays and OpenAI batch files."""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from itertools import islice
from typing import Any

import pyarrow as pa

from omni_batch.errors import RunError
from omni_batch.sources.formats.json_values import json_values
from omni_batch.sources.reader import MARK_BYTES, Batch, FileReader, Scan, gather
from omni_batch.sources.storage import is_utf8, suffix_of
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
                f"no row is a JSON object in UTF-8 ({first}). Give one object a line, or one array."
            )
        return Scan(num_rows, schema, marks, is_whole=num_rows != limit)

    def read(self, scan: Scan, start: int, schema: pa.Schema) -> Iterator[Batch]:
        row, offset = scan.mark_before(start)
        for records in gather(self._records(offset, skip=start - row)):
            yield to_batch(records, schema)

    def holds_openai_requests(self) -> bool:
        try:
            head = [record for record, _ in islice(self._records(), 10) if isinstance(record, dict)]
        except RunError:
            raise
        except Exception:  # it does not decompress or parse, which the scan will report
            return False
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
            if offset <= len(BOM_UTF8) and not _has_lines(stream.peek(), self.name):  # only lines are marked
                yield from (
                    (_as_record(value), size) for value, size in islice(json_values(stream), skip, None)
                )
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


def _has_lines(head: bytes, name: str) -> bool:
    """Whether a file with this start is JSON Lines. Both suffixes are used for both layouts."""
    first_line, line_end, rest = head.lstrip().partition(b"\n")
    first_line = first_line.rstrip()
    if suffix_of(name) in (".jsonl", ".ndjson"):  # here a malformed first line is only a bad row
        is_one_of_many = first_line.endswith(b"]") and bool(rest.strip())
        is_array = bool(re.match(rb"\s*\[\s*[{\]]", head)) and not is_one_of_many
        return not is_array and not (first_line == b"{" and rest.lstrip().startswith(b'"'))
    return not first_line.startswith(b"[") and (not line_end or first_line.endswith(b"}"))


def _parse(line: bytes) -> Record:
    try:
        return _as_record(json.loads(line.removeprefix(BOM_UTF8).decode()))
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and b"}\r{" in line:
            return "the lines end in a carriage return alone; save the file with LF or CRLF"
        return f"the line is not valid JSON: {error.msg}, character {error.pos + 1}"
    except (ValueError, RecursionError) as error:
        return f"the line is not valid JSON: {error}"


def _as_record(value: Any) -> Record:
    if not isinstance(value, dict):
        return f"expected a JSON object, found {json.dumps(value)[:40]}"
    return value if is_utf8("".join(value)) else f"a key is not valid Unicode: {ascii(list(value))[:200]}"
