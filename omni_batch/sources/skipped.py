"""What a source holds that gives no row, counted so that the user can be told."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

MAX_EXAMPLES = 5
# What operating systems and tools leave beside data. Nobody expects rows from these.
_HOUSEKEEPING = re.compile(
    r"""(^|/)(
        \._[^/]* | \.DS_Store | __MACOSX | Thumbs\.db | desktop\.ini
        | \.git\w* | \.cache | \.huggingface | \.ipynb_checkpoints | \.omni_batch
        | _SUCCESS | _metadata | _common_metadata | [^/]*\.crc | (README|LICENSE)(\.md|\.txt)?
    )(/|$)""",
    re.VERBOSE | re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class Skipped:
    count: int = 0
    examples: tuple[str, ...] = ()

    @classmethod
    def files(cls, names: Iterable[str]) -> Skipped:
        counted = sorted(name for name in names if not _HOUSEKEEPING.search(name))
        return cls(len(counted), tuple(counted[:MAX_EXAMPLES]))

    def __add__(self, other: Skipped) -> Skipped:
        return Skipped(self.count + other.count, (*self.examples, *other.examples)[:MAX_EXAMPLES])
