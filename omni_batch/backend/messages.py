"""What the runner and its backend tell each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import msgspec

from omni_batch.columns.table import Answer
from omni_batch.config import Limits, ModelConfig, Stage
from omni_batch.config.engine import engine_arguments
from omni_batch.errors import RowError
from omni_batch.hardware import engine_runs_on_cpu
from omni_batch.records import Prompt

# vLLM's own limit on `n`. A row that asks for more has failed, and gets one error row.
MAX_SAMPLES = 16_384


@dataclass(frozen=True)
class EngineSpec:
    """All that must be decided before an engine starts. Stages that it `serves` share the engine."""

    model: ModelConfig
    arguments: dict[str, Any]
    pooling: bool
    switches: frozenset[str]  # engine arguments that the prompts need turned on
    layers: frozenset[int]  # to capture. The model must return the inner ones, and a GPU needs room for all
    scores_tokens: bool

    @classmethod
    def of(cls, stage: Stage) -> Self:
        prompt = stage.prompt
        switches = {
            "enable_prompt_embeds": prompt.embeds,
            "enable_mm_embeds": prompt.image_embeds or prompt.audio_embeds or prompt.video_embeds,
            "enable_lora": stage.model.adapters,
        }
        free_layers = {-1} if engine_runs_on_cpu() else set()
        return cls(
            stage.model.model_copy(update={"adapter": None}),
            engine_arguments(stage.engine),
            stage.kind.pools,
            frozenset(name for name, needed in switches.items() if needed) - stage.engine.keys(),
            frozenset(layer for each in stage.embeddings.values() for layer in each.layers) - free_layers,
            stage.kind.scores_tokens,
        )

    @classmethod
    def shared_by(cls, stages: Sequence[Stage]) -> Self:
        """The engine for the first stage, and for as many of the following as use the same model."""
        spec = cls.of(stages[0])
        for stage in stages[1:]:
            other = cls.of(stage)
            both = replace(
                spec,
                switches=spec.switches | other.switches,
                layers=spec.layers | other.layers,
                scores_tokens=spec.scores_tokens or other.scores_tokens,
            )
            if not both.serves(stage):
                break
            spec = both
        return spec

    def serves(self, stage: Stage) -> bool:
        other = self.of(stage)
        same = (self.model, self.arguments, self.pooling) == (other.model, other.arguments, other.pooling)
        has_all = self.switches >= other.switches and self.layers >= other.layers
        return same and has_all and self.scores_tokens >= other.scores_tokens


@dataclass(frozen=True)
class StageSettings:
    """How the rows of one stage are computed. The worker answers with `Widths` or a `JobError`."""

    stage: Stage
    include: frozenset[str]
    limits: Limits


@dataclass(frozen=True)
class Launch:
    """The first message to a worker."""

    engine: EngineSpec
    settings: StageSettings
    later: list[StageSettings]  # checked now, so that a mistake in the last stage is found at once
    rows: int  # about how many are to come
    memory_bytes: int  # this worker's share of the machine
    window_bytes: int


class ClipPiece(NamedTuple):
    """A stretch of one of a row's clips, short enough for the model to transcribe."""

    clip: int  # index into the prompt's media
    start: int  # in samples, at the model's rate
    stop: int
    language_token: int | None = None  # that the model detected in the row's first piece


class Work(NamedTuple):
    """One prompt for a render process."""

    request_id: int
    prompt: Prompt
    identity: str  # of its row; seeds come from this
    piece: ClipPiece | None = None  # to transcribe; by default the first
    affinity: int = 0  # the same for requests that share a prefix or media, or else 0


class Result(msgspec.Struct, frozen=True, gc=False):
    """What became of a prompt: an answer for each sample, or an error."""

    request_id: int
    samples: list[Answer] = msgspec.field(default_factory=list)
    error: RowError | None = None
    remaining: Sequence[ClipPiece] = ()  # of a long clip, whose first piece `samples` answer


@dataclass(frozen=True)
class Report:
    """The engine's sign of life, sent once it has loaded and then as it steps."""

    results: list[Result]
    waited_s: float = 0  # since the last report, with nothing to compute
    again: list[int] = field(default_factory=list)  # requests to render once more, for a try with no cache
    # Since the last report: `steps`, and `stepped` requests in them; `prompt_tokens`, and `cached_tokens`
    # among them; `preemptions`.
    load: Mapping[str, int] = field(default_factory=dict)
