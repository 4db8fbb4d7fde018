"""CSV and TSV. Every cell is text, so that `007` and `1.10` stay as written; an empty cell is null.

Arrow's reader is not used: it can only drop a ragged row or fail on it, and here the row keeps its place.
"""

import csv
import io
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain, islice, repeat
from typing import Any

import pyarrow as pa

from omni_batch.sources.reader import Batch, FileReader, Scan, blank, gather
from omni_batch.sources.skipped import MAX_EXAMPLES, Skipped
from omni_batch.sources.storage import suffix_of

DELIMITERS = ",;\t|"


class CsvReader(FileReader):
    declares_types = False

    def scan(self, limit: int | None, offset: int = 0) -> Scan:
        """With `offset`, scan only the rows from that byte on."""
        empty_lines: list[int] = []
        rows = self._rows(empty_lines, offset)
        names = _names(next(rows, []))
        unnamed = [index for index, name in enumerate(names) if not name]
        num_rows, ragged, first_ragged = 0, 0, ""
        for cells in islice(rows, limit):
            num_rows += 1
            if len(cells) != len(names):
                ragged += 1
                first_ragged = first_ragged or f"row {num_rows} has {len(cells)}"
            elif unnamed and any(cells[index] for index in unnamed):
                raise ValueError(f"a column has no name in {names}. The first line must name every column.")
        if ragged > max(1, num_rows // 2):
            raise ValueError(
                f"the first line names {len(names)} columns, {names}, but most rows have another number of "
                f"cells ({first_ragged}). Start with the header, and quote cells that hold the delimiter."
            )
        schema = pa.schema([(name, pa.string()) for name in names if name])
        examples = tuple(f"{self.name}, line {line} (empty)" for line in empty_lines[:MAX_EXAMPLES])
        return Scan(num_rows, schema, is_whole=num_rows != limit, skipped=Skipped(len(empty_lines), examples))

    def read(self, scan: Scan, start: int, schema: pa.Schema) -> Iterator[Batch]:
        row, offset = scan.mark_before(start)
        rows = self._rows([], offset)
        names = _names(next(rows, []))
        wanted = {name: index for index, name in enumerate(names) if name in schema.names}
        for group in gather((cells, sum(map(len, cells))) for cells in islice(rows, start - row, None)):
            errors = {}
            for position, cells in enumerate(group):
                if len(cells) != len(names):
                    errors[position] = f"the row has {len(cells)} cells, and the header {len(names)}"
                    group[position] = [""] * len(names)
            columns = {
                name: pa.array([cells[index] or None for cells in group], pa.string())
                for name, index in wanted.items()
            }
            yield Batch(pa.table(columns) if columns else blank(len(group)), errors)

    def _rows(self, empty_lines: list[int], offset: int) -> Iterator[list[str]]:
        """The header, then the rows. The lines of those whose cells are all empty go to `empty_lines`."""
        csv.field_size_limit(sys.maxsize)
        with ExitStack() as opened:

            def text(start: int, encoding: str) -> Iterator[str]:
                stream = opened.enter_context(self.file.stream(start))
                return opened.enter_context(io.TextIOWrapper(stream, encoding, newline=""))

            try:
                dialect, lines = self._dialect(text(0, "utf-8-sig"))
                reader = csv.reader(lines, strict=True, **dialect)
                if offset:
                    yield next(cells for cells in reader if "".join(cells).strip())
                    reader = csv.reader(text(offset, "utf-8"), strict=True, **dialect)
                for cells in reader:
                    if "".join(cells).strip():
                        yield cells
                    elif len(cells) > 1 or cells == [""]:  # not a blank line
                        empty_lines.append(reader.line_num)
            except UnicodeDecodeError as error:
                found = error.object[max(0, error.start - 20) : error.end + 20]
                raise ValueError(f"it is not UTF-8 text, at {found!r}. Save it as UTF-8.") from None
            except csv.Error as error:
                raise ValueError(
                    f"a quote is misplaced or never closed, by line {reader.line_num}. For a tab-separated "
                    "file whose quotes are plain text, set source.format: unquoted_tsv."
                ) from error

    def _dialect(self, text: Iterator[str]) -> tuple[dict[str, Any], Iterator[str]]:
        """The dialect detected from the header, which all rows must follow, and the file's lines."""
        skipped, header = next(((n, line) for n, line in enumerate(text) if line.strip()), (0, ""))
        if hint := re.fullmatch(r"sep=(.)\r?\n?", header):  # as Excel writes it
            return {"delimiter": hint[1]}, chain(repeat("\n", skipped + 1), text)
        lines = chain(repeat("\n", skipped), [header], text)
        candidates = "\t" + DELIMITERS if suffix_of(self.name) == ".tsv" else DELIMITERS
        delimiter = max(candidates, key=lambda mark: len(next(csv.reader([header], delimiter=mark), [])))
        is_spaced = 0 < header.count(delimiter) == header.count(delimiter + " ")
        return {"delimiter": delimiter, "skipinitialspace": is_spaced}, lines


class UnquotedTsvReader(CsvReader):
    def _dialect(self, text: Iterator[str]) -> tuple[dict[str, Any], Iterator[str]]:
        return {"delimiter": "\t", "quoting": csv.QUOTE_NONE}, text


def _names(header: list[str]) -> list[str]:
    names = [name.strip() for name in header]
    if names and not names[0]:
        names[0] = "Unnamed: 0"  # pandas' index, under the name that pandas and `datasets` give it
    return names
