"""Rows that ask for further requests, answered in any order."""

import random

import numpy as np
import pytest

from omni_batch.backend.messages import ClipPiece, Result
from omni_batch.columns.table import Answer
from omni_batch.config import Stage
from omni_batch.errors import RowError
from omni_batch.pipeline.groups import Groups
from omni_batch.pipeline.long_clips import joined_text, piece_by_piece
from omni_batch.pipeline.order import Request
from omni_batch.records import Prompt

STAGE = Stage(
    model={"name": "any"},
    prompt={"audio": "any"},
    embeddings={"mean": {"normalize": True}, "each": {"of": "encoder", "pool": "none"}},
)
BAD = 0


def transcribed(work):
    """The prompt's token ids are its pieces. A piece of value `v` has `v` positions, each `(v, 1)`."""
    values = work.prompt.token_ids
    value = values[work.piece.start if work.piece else 0]
    if value == BAD:
        return Result(work.request_id, error=RowError("engine", "bad piece"))
    captured = [(value, np.array([value, 1], np.float32).tobytes(), 2)]
    samples = [
        Answer(
            f"{value}.{sample}",
            "length" if value == 9 else "stop",
            num_prompt_tokens=4,
            output_token_ids=[value],
            embeddings={"mean": captured, "each": captured},
        )
        for sample in range(2)
    ]
    remaining = [] if work.piece else [ClipPiece(0, start, start + 1) for start in range(1, len(values))]
    return Result(work.request_id, samples, remaining=remaining)


@pytest.mark.parametrize("seed", range(20))
def test_a_long_clip_is_one_result_with_its_pieces_in_order(seed):
    chance = random.Random(seed)
    clips = [chance.choices(range(10), k=chance.randint(1, 5)) for _ in range(8)]
    groups = Groups(lambda row: piece_by_piece(STAGE, row.prompt))
    sent = groups.begin([Request(Prompt(token_ids=clip), [row]) for row, clip in enumerate(clips)])
    finished = []
    while sent:
        request = sent.pop(chance.randrange(len(sent)))
        finished += groups.advance([(request, transcribed(groups.work(request, "")))])
        sent += groups.waiting.pop() if groups.waiting else []

    assert sorted(request.positions[0] for request, _ in finished) == list(range(len(clips)))
    for request, result in finished:
        clip = clips[request.positions[0]]
        assert (result.error is not None, len(result.samples)) == ((True, 0) if BAD in clip else (False, 2))
        for sample, answer in enumerate(result.samples):
            states = np.array([[value, 1] for value in clip])
            mean = np.average(states, 0, clip)
            assert answer.generation == " ".join(f"{value}.{sample}" for value in clip)
            assert answer.finish_reason == ("length" if 9 in clip else "stop")
            assert (answer.num_prompt_tokens, answer.output_token_ids) == (4 * len(clip), clip)
            assert answer.embeddings["mean"] == pytest.approx(mean / np.linalg.norm(mean))
            assert np.array_equal(answer.embeddings["each"], [states])


def test_scripts_with_no_spaces_are_joined_with_none():
    pieces = ["One.", "", "Two.", "\u4e09\u3002", "\u56db", "\ud55c", "\uad6d"]
    assert joined_text(pieces) == "One. Two.\u4e09\u3002\u56db\ud55c \uad6d"
