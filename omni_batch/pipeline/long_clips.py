"""Transcription: a clip that is too long for the model is a request for each piece, and one answer."""

import re
from collections.abc import Sequence

from omni_batch.backend.messages import Result
from omni_batch.columns.embeddings import finished_embedding
from omni_batch.columns.table import COLUMNS, Answer
from omni_batch.config import Stage
from omni_batch.errors import RowError
from omni_batch.pipeline.groups import Step, Steps, with_totals
from omni_batch.records import Prompt

# Chinese and Japanese characters and punctuation, which are written with no spaces between them.
_UNSPACED = re.compile("[\u3000-\u30ff\u3400-\u9fff\uff00-\uff9f]")


def piece_by_piece(stage: Stage, prompt: Prompt, seed_suffix: str = "") -> Steps:
    """The backend answers the first piece, and says where the others are and what language it heard."""
    (first,) = results = yield [Step(prompt, seed_suffix)]
    if first.remaining:
        results += yield [Step(prompt, seed_suffix, piece) for piece in first.remaining]
    if failed := next((result for result in results if result.error), None):
        return failed
    samples = zip(*(result.samples for result in results), strict=True)
    try:
        return Result(first.request_id, [_joined(stage, pieces) for pieces in samples])
    except RowError as error:
        return Result(first.request_id, error=error)


def _joined(stage: Stage, pieces: Sequence[Answer]) -> Answer:
    answer = with_totals(pieces)
    answer.generation = joined_text([piece.generation or "" for piece in pieces])
    answer.rendered_prompt = answer.rendered_prompt and "".join(each.rendered_prompt or "" for each in pieces)
    for name in COLUMNS:
        if isinstance(getattr(answer, name), list):  # token ids, logprobs and segments
            setattr(answer, name, [item for piece in pieces for item in getattr(piece, name)])
    if first := pieces[0].speech:
        durations = [(piece.speech or {})["duration_s"] for piece in pieces]
        seconds = None if None in durations else sum(durations)
        answer.speech = first | {"duration_s": seconds, "segments": answer.segments}
    answer.embeddings = {
        name: finished_embedding(name, embedding, [(piece.embeddings or {})[name] for piece in pieces])
        for name, embedding in stage.embeddings.items()
    }
    return answer


def joined_text(texts: Sequence[str]) -> str:
    joined = ""
    for text in filter(None, texts):
        is_spaced = joined and not _UNSPACED.search(joined[-1] + text[0])
        joined += " " + text if is_spaced else text
    return joined
