"""Requests, payloads and stages on a real language model."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

import omni_batch
from tests.models import TEXT

# float32, so that answers do not depend on which rows share a batch.
ENGINE = {
    "dtype": "float32",
    "max_model_len": 256,
    "enable_prompt_embeds": True,
    "logits_processors": ["omni_batch.examples.steering:Steering"],
}
JOB = {
    "model": {"name": TEXT},
    "engine": ENGINE,
    "prompt": {"user": "{{ text }}"},
    "sampling": {"temperature": 0, "max_tokens": 8},
    "run": {"max_error_rate": 1},
}
QUESTION = [{"text": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(TEXT)


@pytest.fixture(scope="module")
def reference():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(TEXT, dtype=torch.float32).requires_grad_(False)


def test_a_job_with_no_sampling_is_not_cut_at_16_tokens(run_rows):
    job = {key: value for key, value in JOB.items() if key != "sampling"}
    (row,) = run_rows(job, [{"text": "Tell me a story."}], sampling={"min_tokens": 20, "stop": [" "]})
    assert row["num_output_tokens"] >= 20


def test_tokens_answer_and_logprobs_match_transformers(run_rows, tokenizer, reference):
    include = ["prompt_token_ids", "output_token_ids", "prompt_logprobs", "rendered_prompt"]
    (row,) = run_rows(JOB, QUESTION, sampling={"logprobs": 2}, output={"include": include})

    turn = [{"role": "user", "content": QUESTION[0]["text"]}]
    text = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    assert (row["rendered_prompt"], row["prompt_token_ids"]) == (text, ids[0].tolist())
    whole = reference.generate(ids, max_new_tokens=8, do_sample=False)
    assert row["output_token_ids"] == whole[0, ids.shape[1] :].tolist()
    expected = reference(whole).logits[0, :-1].log_softmax(-1).gather(1, whole[0, 1:, None])[:, 0]
    found = [each["logprob"] for each in row["prompt_logprobs"] + row["logprobs"]]
    assert found[0] is None
    np.testing.assert_allclose(found[1:], expected, atol=0.02)
    assert [[top["rank"] for top in each["top"]] for each in row["logprobs"]] == [[1, 2]] * 8


def test_identical_greedy_requests_run_once_and_sampled_ones_do_not(run_rows):
    data = [{"text": "Name a fruit."}] * 4
    greedy = run_rows(JOB, data)
    assert len({row["generation"] for row in greedy}) == 1
    assert (run_rows.summary["rows"], run_rows.summary["rows_computed"]) == (4, 1)

    sampled = run_rows(JOB, data, sampling={"temperature": 1.5})
    assert len({row["generation"] for row in sampled}) > 1
    assert run_rows.summary["rows_computed"] == 4


def test_a_seeded_answer_depends_on_its_row_and_not_on_its_batch(run_rows):
    data, sampling = [{"text": "Name a fruit."}] * 4, {"temperature": 1.5, "seed": 7, "n": 2}
    whole = run_rows(JOB, data, sampling=sampling)
    second_half = run_rows(JOB, data, sampling=sampling, run={"shard": "1/2"})

    assert [(row["source_row"], row["sample"]) for row in whole] == [(r, s) for r in range(4) for s in (0, 1)]
    assert len({row["generation"] for row in whole}) > 4
    assert second_half == whole[4:]


def test_structured_answers_come_typed(run_rows):
    rows = run_rows("extract", engine=ENGINE)
    parsed = run_rows.summary.dataset().schema.field("parsed").type
    assert parsed == pa.struct({"city": pa.string(), "kilograms": pa.int64()})
    assert [row["parsed"] for row in rows] == [json.loads(row["generation"]) for row in rows]
    assert rows[0]["parsed"]["city"] == "Lisbon"


def test_each_row_has_its_own_settings_and_a_wrong_one_is_its_error(run_rows):
    own = [
        {"structured_outputs": {"choice": ["Rome", "Oslo"]}},
        {"structured_outputs": {"regex": r"\d{3}"}},
        {"stop": [" of"]},
        {"temperature": -1, "n": 2},
        {"max_token": 3},
        {"logit_bias": {"99999999": 1}},
        {"logprobs": 1000},
        {"structured_outputs": {"regex": "("}},
        {"stop_token_ids": ["x"]},
        {"allowed_token_ids": list(range(2000))},
        {"extra_args": "x"},
    ]
    data = [
        {**QUESTION[0], "own": json.dumps(each), "salt": str(i), "rank": -i} for i, each in enumerate(own)
    ]

    per_row = {"sampling": "own", "cache_salt": "salt", "priority": "rank"}
    choice, digits, stopped, *wrong = run_rows(JOB, data, prompt={"per_row": per_row})

    assert choice["generation"] in ("Rome", "Oslo")
    assert digits["generation"].isdigit() and len(digits["generation"]) == 3
    assert (stopped["generation"], stopped["finish_reason"]) == ("The capital", "stop")
    assert [row["error_stage"] for row in wrong] == ["validate"] * 9
    assert "Did you mean 'max_tokens'" in wrong[2]["error"]


def test_bad_token_ids_are_row_errors(run_rows):
    job = {**JOB, "prompt": {"token_ids": "ids"}}
    rows = run_rows(job, [{"ids": ids} for ids in ([], [10**6], [-1], [5] * 300, [5, 6])])
    assert [row["error"] is None for row in rows] == [False, False, False, False, True]


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_happens_only_on_request_and_is_flagged(run_rows, tokenizer, side):
    text = " ".join(map(str, range(200)))
    job = {**JOB, "prompt": {"text": "{{ text }}", "truncate": side}}

    long, short = run_rows(job, [{"text": text}, {"text": "Hi"}], output={"include": ["prompt_token_ids"]})

    ids = tokenizer.encode(text)
    assert long["prompt_token_ids"] == (ids[-248:] if side == "left" else ids[:248])
    assert (long["truncated"], short["truncated"]) == (True, False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_prompts_embeddings_give_the_answer_of_its_token_ids(run_rows, tokenizer, reference, dtype):
    ids = tokenizer.encode("The capital of France is")
    embeds = reference.get_input_embeddings().weight[ids].to(dtype)
    broken = [embeds[:, :-1], embeds * float("nan")]

    (expected,) = run_rows({**JOB, "prompt": {"token_ids": "ids"}}, [{"ids": ids}])
    job = {**JOB, "prompt": {"embeds": "embeds", "per_row": {"sampling": "own"}}}
    data = [{"embeds": each, "own": "{}"} for each in (embeds, *broken)]
    data += [
        {"embeds": embeds, "own": json.dumps({key: 2})} for key in ("repetition_penalty", "presence_penalty")
    ]
    good, narrow, nan, repetition, presence = run_rows(job, data)

    assert good["generation"] == expected["generation"]
    assert "[tokens, 576]" in narrow["error"] and "NaN" in nan["error"]
    assert "repetition penalty" in repetition["error"] and presence["error"] is None
    assert run_rows.summary["restarts"] == 0


def test_additional_information_steers_each_rows_answer(run_rows):
    rows = run_rows("steer", engine=ENGINE)
    assert [row["generation"].strip() for row in rows] == [row["word"] for row in rows]


def test_stages_see_earlier_columns_and_carry_errors_forward(run_rows):
    shared = {key: JOB[key] for key in ("model", "engine", "sampling", "run")}
    stages = [
        {"name": "a", "prompt": {"text": "{{ text }}"}, "embeddings": {"inputs": {"pool": "none"}}},
        {"name": "b", "prompt": {"user": "Repeat: {{ a_generation }}"}},
        {"name": "c", "prompt": {"embeds": "a_inputs"}},
    ]
    data = [{"text": "One, two, three,"}, {"text": None}]

    good, bad = run_rows(shared, data, stages=stages, output={"include": ["rendered_prompt"]})

    assert f"Repeat: {good['a_generation']}" in good["b_rendered_prompt"]
    assert good["c_num_prompt_tokens"] == len(good["a_inputs"]) and good["c_error"] is None
    assert bad["a_error"] and bad["a_error"] == bad["b_error"] == bad["c_error"]
    assert run_rows.summary["rows_computed"] == 3
    output = Path(run_rows.summary["job"]["output"]["path"])
    assert sum(log.read_text().count("Initializing a V1") for log in output.glob(".omni_batch/logs/*")) <= 1

    next(output.glob("data/*")).unlink()  # as if it had been killed in the last stage
    again = {"path": output, "include": ["rendered_prompt"]}
    assert run_rows(shared, data, stages=stages, output=again) == [good, bad]
    assert run_rows.summary["rows_computed"] == 1


def test_an_earlier_stage_with_one_sample_refuses_a_rows_own_n(run_rows):
    shared = {key: JOB[key] for key in ("model", "engine", "sampling", "run")}
    stages = [
        {"name": "a", "prompt": {"text": "{{ text }}", "per_row": {"sampling": "own"}}},
        {"name": "b", "prompt": {"text": "{{ a_generation }}"}},
    ]
    data = [{"text": "A, B,", "own": '{"n": 2, "temperature": 1}'}, {"text": "One, two, three,", "own": "{}"}]

    refused, good = run_rows(shared, data, stages=stages)

    assert "the row sets n" in refused["b_error"] and "four" in good["a_generation"]


def test_an_empty_source_gives_an_empty_dataset_of_the_right_schema(run_rows):
    assert run_rows(JOB, pa.table({"text": pa.array([], pa.string())}), embeddings={"vec": {}}) == []
    assert run_rows.summary["status"] == "complete"
    assert run_rows.summary.dataset().schema.field("vec").type == pa.list_(pa.float32(), 576)
    assert run_rows(JOB, []) == []


def test_a_job_whose_rows_all_fail_stops_early_with_the_cause(run_rows):
    data = [{"text": f"{index} " + "word " * 300} for index in range(20_000)]
    with pytest.raises(omni_batch.RunError, match=r"(?s)rows all failed.*maximum context length"):
        run_rows(JOB, data, run={"max_error_rate": 0.01})
