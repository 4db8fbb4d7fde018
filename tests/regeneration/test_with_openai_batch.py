import base64
import json

import numpy as np
import pytest

from omni_batch.config.load import load_job
from omni_batch.export.responses import export_responses
from omni_batch.job import run_job
from omni_batch.plan import make_plan

HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture
def answer(tmp_path):
    """The lines of responses.jsonl, each of which vLLM's own model of such a line has accepted."""
    from vllm.entrypoints.launchers.run_batch import BatchRequestOutput
    from vllm.entrypoints.openai.completion.protocol import CompletionResponse

    def parsed_body(line):
        body = line["response"]["body"]
        if body and body["object"] == "text_completion":  # which run-batch itself does not serve
            return CompletionResponse(**body)
        return BatchRequestOutput(**line).response.body

    def answer(job, requests, **overrides):
        lines = [
            json.dumps({"custom_id": f"r{n}", "method": "POST", "url": url, "body": body}) if url else body
            for n, (url, body) in enumerate(requests)
        ]
        (tmp_path / "batch.jsonl").write_text("\n".join(lines))
        places = {"source.path": tmp_path / "batch.jsonl", "output.path": tmp_path / "out"}
        loaded = load_job(
            {**job, "prompt": {"request": "body"}}, overrides={**places, "run.max_error_rate": 1, **overrides}
        )
        run_job(loaded)
        export_responses(make_plan(loaded, lambda source: None))
        with (tmp_path / "out/responses.jsonl").open() as file:
            responses = list(map(json.loads, file))
        return responses, [type(parsed_body(line)).__name__ for line in responses]

    return answer


def test_chats_completions_and_errors(answer, job):
    requests = [
        ("/v1/chat/completions", {**HELLO, "n": 2, "temperature": 1, "max_tokens": 3}),
        ("/v1/chat/completions", {**HELLO, "logprobs": True, "top_logprobs": 2}),
        ("/v1/completions", {"prompt": "Hello", "logprobs": 1, "prompt_logprobs": 1}),
        ("/v1/completions", {"prompt": "x" * 600}),
        ("/v1/embeddings", {"input": "Hello"}),
        (None, "{not json"),
    ]
    lines, kinds = answer(job, requests, output={"keep": [], "prefix": "new_", "part_rows": 2})
    assert kinds == ["ChatCompletionResponse"] * 2 + ["CompletionResponse"] + ["NoneType"] * 3
    assert [line["custom_id"] for line in lines] == ["r0", "r1", "r2", "r3", "r4", ""]
    assert [line["response"]["status_code"] for line in lines] == [200] * 3 + [400] * 3
    twice, chat, completion = (line["response"]["body"] for line in lines[:3])

    assert [(each["index"], each["logprobs"]) for each in twice["choices"]] == [(0, None), (1, None)]
    assert twice["usage"] == {"prompt_tokens": 23, "completion_tokens": 6, "total_tokens": 29}
    (choice,) = chat["choices"]
    tokens = choice["logprobs"]["content"]
    assert "".join(token["token"] for token in tokens) == choice["message"]["content"]
    assert {len(token["top_logprobs"]) for token in tokens} == {2}
    (choice,) = completion["choices"]
    assert "".join(choice["logprobs"]["tokens"]) == choice["text"]
    assert choice["logprobs"]["text_offset"] == list(range(8))
    assert [each is None for each in choice["prompt_logprobs"]] == [True] + [False] * 5
    assert "task: generate" in lines[4]["error"]["error"]["message"]


def test_other_sources_get_no_file(job, tmp_path):
    loaded = load_job(job, overrides={"source.data": [{"q": "a"}], "output.path": tmp_path})
    export_responses(make_plan(loaded, lambda source: None))
    assert not (tmp_path / "responses.jsonl").exists()


def test_embeddings(answer, job):
    requests = [
        ("/v1/embeddings", {"input": "Hello", "encoding_format": form}) for form in ("float", "base64")
    ]
    lines, kinds = answer({"model": job["model"], "task": "embed"}, requests)
    floats, encoded = (line["response"]["body"]["data"][0]["embedding"] for line in lines)
    assert kinds == ["EmbeddingResponse"] * 2
    assert len(floats) == 128
    assert np.frombuffer(base64.b64decode(encoded), "<f4").tolist() == floats
