import numpy as np
import pytest

from omni_batch.columns.arrays import result_columns
from omni_batch.columns.table import Answer, Tokens, Widths, column_bytes
from omni_batch.config.engine import whole_number
from omni_batch.plan.sizing import PART_BYTES
from tests.jobs import make_job, planned

TOKENS = Tokens(prompt=300, output=500, media_items=2, media=100)
WIDTHS = Widths(hidden=64, encoder=96, pooled=128)
EVERY_INCLUDE = ["prompt_token_ids", "output_token_ids", "rendered_prompt"]


def logprobs(tokens, alternatives):
    entry = {"token_id": 1, "token": "word", "logprob": -1.0, "rank": 1}
    return [entry | {"top": [entry] * alternatives}] * tokens


def keep(row):
    return True


@pytest.mark.parametrize(
    "stage",
    [
        {
            "prompt": {"messages": "id", "regenerate": "all", "truncate": "left", "function": {"call": keep}},
            "engine": {"reasoning_parser": "qwen3"},
            "sampling": {
                "logprobs": 20,
                "prompt_logprobs": 3,
                "structured_outputs": {"json": {"type": "string"}},
            },
            "embeddings": {
                "pooled": {},
                "states": {"pool": "none", "span": "all", "dtype": "float16"},
                "items": {"of": "encoder"},
                "patches": {"of": "encoder", "pool": "none"},
            },
        },
        {"task": "embed"},
        {"task": "classify"},
        {"task": "score", "prompt": {"text": "a", "text_pair": "b"}},
    ],
)
def test_each_column_is_about_as_large_as_estimated(tmp_path, stage):
    job = make_job(tmp_path, output={"include": EVERY_INCLUDE, "prefix": "new_"}, **stage)
    answer = '"' + "word" * TOKENS.output + '"'
    sample = {
        "generation": answer,
        "answers": [answer],
        "rendered_prompt": "word" * TOKENS.prompt,
        "prompt_token_ids": [1] * TOKENS.prompt,
        "output_token_ids": [1] * TOKENS.output,
        "logprobs": logprobs(TOKENS.output, 20),
        "prompt_logprobs": logprobs(TOKENS.prompt, 3),
        "request_hash": "0" * 32,
        "embedding": np.zeros(128, np.float32),
        "probabilities": np.zeros(128, np.float32),
    }
    embeddings = {
        "pooled": np.zeros(64, np.float32),
        "states": np.zeros((799, 64), np.float16),
        "items": [np.zeros(96, np.float32)] * 2,
        "patches": [np.zeros((50, 96), np.float32)] * 2,
    }
    found = result_columns(job, job.stages[0], WIDTHS, [Answer(**sample, embeddings=embeddings)] * 4)
    sizes = {name: pytest.approx(column.nbytes / 4, rel=0.2, abs=12) for name, column in found.items()}
    assert column_bytes(job, job.stages[0], WIDTHS, TOKENS) == sizes


def test_logprobs_count_towards_a_parts_size_without_being_included_by_name(tmp_path):
    plan = planned(tmp_path, output={"part_rows": None}, sampling={"logprobs": 20, "max_tokens": 1024})
    row = result_columns(plan.job, plan.job.stages[0], WIDTHS, [Answer(logprobs=logprobs(1024, 20))])
    assert PART_BYTES / 2 < plan.part_rows * row["logprobs"].nbytes <= PART_BYTES


@pytest.mark.parametrize("value", ["many", -5, 0, float("nan"), [1], 10**30, None])
def test_a_rows_wrong_option_is_left_for_vllm_to_refuse(value):
    assert whole_number(value, default=7) == 7
