"""Chat templates, reasoning and object storage, on a tiny model."""

import json

import pytest
import s3fs

import omni_batch

pytestmark = pytest.mark.release

TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}


@pytest.fixture
def job(tiny_model):
    return {
        "model": {"name": tiny_model},
        "engine": {
            "reasoning_parser": "qwen3",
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


def test_a_job_from_s3_to_s3_records_no_credentials(run_rows, job, s3):
    storage = s3fs.S3FileSystem(**s3["storage_options"])
    source = s3 | {"path": s3["path"].replace("/out", "/rows.jsonl")}
    storage.pipe(source["path"], b'{"text": "a"}\n{"text": "b"}\n')

    rows = run_rows(job, source=source, output=s3)

    assert [(row["text"], row["error"]) for row in rows] == [("a", None), ("b", None)]
    written = storage.cat(storage.find(s3["path"]))
    assert {"summary.json", "README.md", "report.html"} <= {name.rpartition("/")[2] for name in written}
    assert not any(s3["storage_options"]["secret"].encode() in content for content in written.values())


def test_reasoning_gets_its_own_column(run_rows, job):
    forced = {"max_tokens": 40, "structured_outputs": {"choice": ["<think>Hmm.</think>Yes."]}}
    (row,) = run_rows(job, [{"text": "Well?"}], sampling=forced)
    assert (row["reasoning"], row["generation"]) == ("Hmm.", "Yes.")


def test_a_row_that_turns_thinking_off_keeps_its_answer(run_rows, job):
    forced = {"max_tokens": 8, "structured_outputs": {"choice": ["Yes."]}}
    data = [{"text": "Well?", "own": '{"enable_thinking": false}'}]
    (row,) = run_rows(job, data, sampling=forced, prompt={"per_row": {"chat_template_kwargs": "own"}})
    assert (row["reasoning"], row["generation"]) == (None, "Yes.")


def test_prompt_logprobs_that_would_read_the_prefix_cache_are_refused(run_rows, job):
    both = {"prompt_logprobs": 1, "skip_reading_prefix_cache": False}
    data = [{"text": "a", "own": json.dumps(both)}]
    (row,) = run_rows(job, data, prompt={"per_row": {"sampling": "own"}}, run={"max_error_rate": 1})
    assert "skip_reading_prefix_cache" in row["error"]
    with pytest.raises(omni_batch.JobError, match="sampling: prompt logprobs need every position"):
        run_rows(job, data, sampling=both)
