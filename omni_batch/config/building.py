"""The keys that build a dataset: splitting rows, retrying answers, and exports."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from omni_batch.config.function import FunctionConfig
from omni_batch.config.section import Section

_DEFAULT_SIZES = {"pages": 1, "tokens": 256, "seconds": 30, "items": 1}


class Split(Section):
    column: str
    """The column to split. The prompt sees each piece in the cell's place."""
    by: Literal["pages", "tokens", "seconds", "items"]
    """Of a PDF or TIFF, a text, a recording or a list."""
    size: PositiveFloat | None = None
    """Length of a piece; by default 1 page, 256 tokens, 30 seconds or 1 item."""
    overlap: NonNegativeFloat = 0
    """How much of a piece is repeated in the next."""
    dpi: PositiveInt = 150
    """Resolution at which a PDF's pages are drawn."""

    @property
    def length(self) -> float:
        return self.size or _DEFAULT_SIZES[self.by]

    @property
    def step(self) -> float:
        return self.length - self.overlap

    @property
    def cuts_media(self) -> bool:
        return self.by in ("pages", "seconds")

    @model_validator(mode="after")
    def _moves_forward(self) -> Self:
        if self.by != "seconds" and (self.length % 1 or self.overlap % 1):
            raise ValueError(f"size and overlap are whole numbers of {self.by}.")
        if not self.overlap < self.length < float("inf"):
            raise ValueError(f"overlap ({self.overlap:g}) must be less than size ({self.length:g}).")
        return self


def _function_or_expression(value: Any) -> Any:
    is_function = callable(value) or (isinstance(value, str) and re.fullmatch(r"[\w.]+:[\w.]+", value))
    return {"call": value} if is_function else value


class Retry(Section):
    until: Annotated[str | FunctionConfig, BeforeValidator(_function_or_expression)]
    """An expression, or `module:function`, that accepts an answer."""
    attempts: PositiveInt = 3
    """Tries for each sample, the first included. The last is kept."""
    sampling: dict[str, Any] = {}
    """Sampling parameters that change for the second and later tries."""

    @model_validator(mode="after")
    def _keeps_the_columns(self) -> Self:
        if fixed := self.sampling.keys() & {"n", "seed", "logprobs", "prompt_logprobs"}:
            raise ValueError(f"sampling.{min(fixed)} is the stage's, and is the same in every try.")
        return self


class Export(Section):
    layout: Literal["rows", "messages", "preference", "srt", "vtt"] = Field(default="rows", alias="as")
    """What to write."""
    stage: str | None = None
    """The stage whose prompts and answers are written; by default the last."""
    where: str | None = None
    """An expression that selects rows."""
    best: str | None = None
    """An expression that ranks samples. The highest is kept, and for `preference` the lowest too."""

    @model_validator(mode="after")
    def _pairs_are_ranked(self) -> Self:
        if self.layout == "preference" and self.best is None:
            raise ValueError("`as: preference` needs `best`, to tell the chosen answer from the rejected.")
        return self
