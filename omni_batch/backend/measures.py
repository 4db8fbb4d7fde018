"""What a dry run and its rendering process tell each other."""

from dataclasses import dataclass

from omni_batch.backend.messages import StageSettings, Work
from omni_batch.columns.table import Widths
from omni_batch.errors import RowError


@dataclass(frozen=True)
class Order:
    stages: list[StageSettings]  # all are checked
    works: list[Work]  # for the first
    num_as_text: int  # how many of them are wanted as text
    seconds: float  # for rendering, after which the remaining works are left out
    rows: int
    memory_bytes: int


@dataclass(frozen=True)
class Measure:
    """One request, as the engine would take it."""

    prompt_tokens: int
    shared_tokens: int  # in whole cache blocks that an earlier request begins with too
    max_output_tokens: int  # of each sample
    samples: int
    media_items: int
    media_tokens: int
    truncated: bool
    text: str | None


@dataclass(frozen=True)
class Findings:
    widths: list[Widths]  # by stage
    contexts: list[int]  # each stage's max_model_len
    outcomes: dict[int, Measure | RowError]  # by request id
