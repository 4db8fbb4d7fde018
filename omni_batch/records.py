"""What moves through the pipeline. All of it pickles, and none of it needs torch."""

import os
from dataclasses import dataclass, field, replace
from typing import IO, Any, Literal

import pyarrow as pa

from omni_batch.errors import RowError

Modality = Literal["image", "audio", "video"]


class Filtered(RowError):
    """The user's function left the row out. It goes the way of a bad row, but is marked and is no error."""


class Skipped(Filtered):
    """The stage's `when` is false for the row, which goes on to the next stage."""


@dataclass(frozen=True, slots=True)
class Rows:
    """Consecutive rows of one source file, with their media undecoded."""

    file: str
    first_row: int  # within the file
    first_index: int  # within the whole source
    table: pa.Table
    errors: dict[int, str] = field(default_factory=dict)  # by position in `table`, where the row is null


@dataclass(frozen=True, slots=True)
class Tensor:
    """An array as bytes, so that bfloat16 travels too and reading a dataset needs no torch."""

    data: bytes
    shape: tuple[int, ...]
    dtype: str  # as torch names it: "float32", "bfloat16", "uint8"


class ScratchFile:
    """A file with no name, which lasts as long as this object. Other processes get a path to it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._path = file, f"/proc/{os.getpid()}/fd/{file.fileno()}"

    def __str__(self) -> str:
        return self._path

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (self._path,)


@dataclass(frozen=True, slots=True)
class Excerpt:
    """The page, or the seconds, to take of a file."""

    start: float
    stop: float
    dpi: int
    file: ScratchFile | str | None  # where the content is, if it is too large to go with every excerpt
    num_bytes: int  # this excerpt's share of the file

    @property
    def path(self) -> str | None:
        return str(self.file) if self.file else None


@dataclass(frozen=True, slots=True)
class Media:
    """One image, clip or video: encoded bytes, an array, or the place to fetch it from."""

    modality: Modality
    content: bytes | Tensor | None = None  # None until `location` is fetched
    location: str | None = None
    digest: str | None = None  # of all that decides the decoded value; None until there is content
    rate: float | None = None  # of an array: samples or frames a second
    is_embedding: bool = False  # `content` is an encoder's output
    uuid: str | None = None  # the user's own id for it
    excerpt: Excerpt | None = None

    @property
    def num_bytes(self) -> int:
        if self.excerpt:
            return self.excerpt.num_bytes
        return len(self.content.data if isinstance(self.content, Tensor) else self.content or b"")


@dataclass(frozen=True, slots=True)
class Speech:
    """How to transcribe a clip."""

    language: str | None = None  # by default detected
    timestamps: bool = False
    translates: bool = False
    hint: str = ""  # text that the model takes to have come before the clip
    hotwords: str | None = None
    to_language: str | None = None


@dataclass(frozen=True, slots=True)
class Prompt:
    """One row's request, before any model is involved.

    At most one of `messages`, `text`, `token_ids`, `embeds` and `inputs` is set; with none, it is speech.
    In `messages`, a content part `{"type": "image" | "audio" | "video"}` stands for the next of `media`,
    and a content of None for an answer that is to be generated before the turns that follow it.
    """

    messages: list[dict[str, Any]] | None = None
    text: str | None = None
    token_ids: list[int] | None = None
    embeds: Tensor | None = None
    media: tuple[Media, ...] = ()
    text_pair: str | None = None
    continuations: tuple[str, ...] | None = None  # texts to score, each as what follows the prompt
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    sampling: dict[str, Any] | None = None  # over the job's, with the same keys
    adapter: str | None = None  # a key of model.adapters
    priority: int = 0
    graded_on: str | None = None  # with `retry`: a digest of the columns that decide what is accepted
    # Further keys of a vLLM prompt: mm_processor_kwargs, cache_salt, additional_information,
    # model_intermediate_buffer, negative_prompt, negative_prompt_embeds. Arrays in them are Tensors.
    extras: dict[str, Any] | None = None
    tool_use: dict[str, Any] | None = (
        None  # OpenAI's tool_choice and parallel_tool_calls, if not its defaults
    )
    speech: Speech | None = None  # a batch line's own, over the job's
    inputs: tuple[dict[str, Any], ...] | None = None  # to embed or score: each sample's own fields

    @property
    def is_speech(self) -> bool:
        return self.messages is self.text is self.token_ids is self.embeds is self.inputs is None

    def speech_options(self, language: str | None, timestamps: bool) -> Speech:
        """Given the job's."""
        own = self.speech or Speech()
        return replace(own, language=own.language or language, timestamps=own.timestamps or timestamps)
