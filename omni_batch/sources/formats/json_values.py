"""The items of one JSON array, or values one after another, from a file of any size.

Python's own decoder reads each value, as it does a line of JSON Lines. Streaming parsers refuse `NaN` and
long integers, and turn half a surrogate pair into `?`.
"""

import io
import json
import re
from collections.abc import Iterator
from typing import IO, Any

CHUNK_CHARS = 1 << 20
_LONGEST_TOKEN = 16  # a non-string token that the buffer truncates fails or ends this close to its end
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_decode = json.JSONDecoder().raw_decode


def json_values(stream: IO[bytes]) -> Iterator[tuple[Any, int]]:
    """Each value with its length. Raises ValueError where the text is not JSON."""
    # A byte that is not UTF-8 becomes text that cannot be stored, which fails its own row only.
    text = _Text(io.TextIOWrapper(stream, "utf-8", "surrogateescape", newline=""))
    if not text.take("["):
        while text.peek():
            yield text.value()
        return
    is_first = True
    while not text.take("]"):
        if not is_first and not text.take(","):
            raise text.fault("Expecting ',' or ']'")
        yield text.value()
        is_first = False
    if text.peek():
        raise text.fault("More follows the array")


class _Text:
    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self._buffer = ""
        self._position = 0
        self._lines_before = 0

    def peek(self) -> str:
        """Move to the next character that is not space and return it; empty at the end."""
        while not (match := _NOT_SPACE.search(self._buffer, self._position)):
            self._position = len(self._buffer)
            if not self._read_more():
                return ""
        self._position = match.start()
        return match[0]

    def take(self, character: str) -> bool:
        is_next = self.peek() == character
        self._position += is_next
        return is_next

    def value(self) -> tuple[Any, int]:
        self.peek()
        while True:
            try:
                value, end = _decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated string") or self._is_near_end(error.pos)
                if not (is_cut and self._read_more()):
                    self._position = error.pos
                    raise self.fault(error.msg.removesuffix(" at")) from None
            else:
                if not (self._is_near_end(end) and self._read_more()):
                    length, self._position = end - self._position, end
                    return value, length

    def fault(self, cause: str) -> ValueError:
        line = 1 + self._lines_before + self._buffer.count("\n", 0, self._position)
        found = self._buffer[self._position : self._position + 20]
        place = repr(found) if found else "the end of the file"
        return ValueError(f"it is not valid JSON in UTF-8. {cause} at {place}, in line {line}.")

    def _is_near_end(self, position: int) -> bool:
        return len(self._buffer) - position < _LONGEST_TOKEN

    def _read_more(self) -> bool:
        """At least doubles what is left, so that a long value is not decoded many times."""
        more = self._file.read(max(CHUNK_CHARS, len(self._buffer) - self._position))
        if more:
            self._lines_before += self._buffer.count("\n", 0, self._position)
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)
