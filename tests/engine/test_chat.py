"""Chat templates and reasoning, on a tiny model whose answers are forced."""

import pytest

TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}


@pytest.fixture
def job(tiny_model):
    return {
        "model": {"name": tiny_model},
        "engine": {
            "reasoning_parser": "deepseek_r1",
            "structured_outputs_config": {"enable_in_reasoning": True},
        },
        "prompt": {"user": "{{ text }}"},
        "sampling": {"temperature": 0, "max_tokens": 1},
        "output": {"include": ["prompt_token_ids", "rendered_prompt"]},
    }


def test_the_prompt_equals_transformers_with_one_start_token(run_rows, job, tiny_model):
    from transformers import AutoTokenizer

    text = "${x} {{ 7*7 }} <script>"
    prompt = {"system": "Be brief.", "tools": [TOOL], "chat_template_kwargs": {"opening": "Now "}}
    (row,) = run_rows(job, [{"text": text}], prompt=prompt)

    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
    expected = AutoTokenizer.from_pretrained(tiny_model).apply_chat_template(turns, [TOOL], opening="Now ")
    assert row["prompt_token_ids"] == expected["input_ids"]
    assert row["prompt_token_ids"].count(0) == 1 and text in row["rendered_prompt"]


def test_reasoning_gets_its_own_column(run_rows, job):
    forced = {"max_tokens": 40, "structured_outputs": {"choice": ["<think>Hmm.</think>Yes."]}}
    (row,) = run_rows(job, [{"text": "Well?"}], sampling=forced)
    assert (row["reasoning"], row["generation"]) == ("Hmm.", "Yes.")
