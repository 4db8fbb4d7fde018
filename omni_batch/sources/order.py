"""The order of a source's rows: that of its files, except that rows which came later go last."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Span(NamedTuple):
    """Consecutive rows of a file. Each file has at least one, which may be empty."""

    file: int
    start: int
    stop: int


def listed_order(num_rows: Sequence[int], limit: int | None) -> list[Span]:
    """For files with that many rows."""
    spans, left = [], sum(num_rows) if limit is None else limit
    for file, count in enumerate(num_rows):
        spans.append(Span(file, 0, min(count, left)))
        left -= spans[-1].stop
    return spans


def continued_order(
    old: Sequence[Span], numbers: Mapping[int, int], listed: Sequence[Span]
) -> list[Span] | None:
    """The rows of `listed`, beginning with those of `old`. None if it lacks any.

    `numbers` gives an old file's number in `listed`, if its rows are still there.
    """
    if any(span.file not in numbers for span in old) or list(numbers.values()) != sorted(numbers.values()):
        return None
    spans = [span._replace(file=numbers[span.file]) for span in old]
    taken = rows_by_file(spans)
    for file, _, stop in listed:
        if stop < taken[file]:
            return None
        if stop > taken[file] and spans[-1].file == file:
            spans[-1] = spans[-1]._replace(stop=stop)
        elif stop > taken[file] or file not in taken:
            spans.append(Span(file, taken[file], stop))
    return spans


def rows_by_file(spans: Sequence[Span]) -> Counter[int]:
    """In the order in which the files first come."""
    return Counter({span.file: span.stop for span in spans})
