"""Texts that are tokenized together come out as they do one by one."""

import pytest

from omni_batch.errors import RowError
from omni_batch.records import Prompt
from tests.models import EMBEDDER, TEXT
from tests.rendering import Ours

pytestmark = pytest.mark.release

TEXTS = [
    "Plain.",
    " MIXED Case,  spaces ",
    "\u4e09 \U0001f600",
    "[SEP] <|im_end|>",
    "a " * 140,
    "a b" * 600,
    " ",
]


@pytest.mark.parametrize(("model", "truncate"), [(EMBEDDER, "right"), (TEXT, None)])
def test_a_batch_gives_the_tokens_of_single_rows(model, truncate):
    def outcome(request):
        if isinstance(request, RowError):
            return request.message
        (piece,) = request.pieces
        return piece["prompt_token_ids"], piece.get("prompt"), request.truncated

    ours = Ours(model, {"max_model_len": 256}, messages=None, text="any", truncate=truncate)
    prompts = [Prompt(text=text) for text in TEXTS]

    together = ours.render(*prompts)

    assert list(map(outcome, together)) == [outcome(*ours.render(prompt)) for prompt in prompts]
