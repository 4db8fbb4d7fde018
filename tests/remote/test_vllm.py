"""Against vLLM's own commands: `vllm serve` as an endpoint, and `vllm run-batch` on the same batch files."""

import base64
import json

import pyarrow.parquet as pq
import pytest
from openai import types
from openai.types.audio import Transcription, Translation
from openai.types.responses import Response

import omni_batch
from omni_batch.config.load import ROOT
from omni_batch.doctor.models import byte_tokenizer
from omni_batch.remote.endpoint import Endpoint
from tests.models import EMBEDDER, SPEECH
from tests.remote.serve import Command, Served

ARGUMENTS = {
    "type": "object",
    "properties": {"n": {"enum": [1, 2]}},
    "required": ["n"],
    "additionalProperties": False,
}
FUNCTION = {"name": "f", "description": "d", "parameters": ARGUMENTS, "strict": True}
TOOLS = [{"type": "function", "function": FUNCTION}]
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "temperature": 0, "max_tokens": 8}
# A random model would fill a forced call with white space, and never end it.
TERSE = dict.fromkeys(byte_tokenizer().encode(" \t\r\n", add_special_tokens=False), -100) | {1: 100}
FORCED = {**CHAT, "logit_bias": TERSE, "max_tokens": 150, "tools": TOOLS, "parallel_tool_calls": False}
PARSING = ("--enable-auto-tool-choice", "--tool-call-parser=hermes")
ENGINE = {"dtype": "float32", "tool_call_parser": "hermes"}
TYPES = {"chat.completion": types.chat.ChatCompletion, "response": Response}


@pytest.fixture(scope="module")
def served(tiny_model):
    server = Served(tiny_model, *PARSING)
    yield server
    server.command.kill()


def write_batch(path, model, requests):
    lines = [
        {"custom_id": str(n), "method": "POST", "url": url, "body": {"model": model, **body}}
        for n, (url, body) in enumerate(requests)
    ]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def bodies(path):
    lines = map(json.loads, path.read_text().splitlines())
    return [line["response"]["body"] or str(line["error"]) for line in lines]


def ours(folder, model, requests, **job):
    source = write_batch(folder.with_suffix(".jsonl"), model, requests)
    base = {"model": {"name": model}, "prompt": {"request": "body"}, "run": {"max_error_rate": 1}}
    omni_batch.run(base, source={"path": source}, output={"path": folder}, **job)
    return bodies(folder / "responses.jsonl")


def both(tmp_path, model, requests, *options, **job):
    """The bodies of our responses, and of vLLM's."""
    source = write_batch(tmp_path / "in.jsonl", model, requests)
    command = Command(
        "run-batch", "-i", source, "-o", tmp_path / "theirs.jsonl", f"--model={model}", *options
    )
    try:
        own = ours(tmp_path / "ours", model, requests, **job)
        command.process.join(200)
    finally:
        command.kill()
    return own, bodies(tmp_path / "theirs.jsonl")


def gist(body):
    (choice,) = body["choices"]
    calls = [
        (c["function"]["name"], json.loads(c["function"]["arguments"]))
        for c in choice["message"].get("tool_calls") or ()
    ]
    return choice["message"]["content"] or "", calls, choice["finish_reason"], body["usage"]["total_tokens"]


def test_chats_tools_and_responses(tmp_path, tiny_model, served, shared_engine):
    chats = [
        {**CHAT, "logprobs": True, "top_logprobs": 2},
        {**CHAT, "tools": TOOLS},
        {**FORCED, "tool_choice": "required"},
        {**FORCED, "tool_choice": {"type": "function", "function": {"name": "f"}}},
    ]
    asked = {"input": "Hello", "temperature": 0, "max_output_tokens": 8}
    forced = {
        "tools": [{"type": "function", **FUNCTION}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }
    requests = [("/v1/chat/completions", body) for body in chats]
    further = [
        ("/v1/responses", asked),
        ("/v1/responses", {**asked, **forced, "logit_bias": TERSE, "max_output_tokens": 150}),
        ("/v1/responses", {**asked, "instructions": "Hm"}),
        ("/v1/completions", {"prompt": "Hello", "temperature": 0, "max_tokens": 4, "logprobs": 1}),
        ("/v1/chat/completion", CHAT),
        ("/v1/chat/completions", {**CHAT, "messages": [{"role": "user", "content": "x" * 600}]}),
    ]
    own, theirs = both(tmp_path, tiny_model, requests, *PARSING, engine=ENGINE)
    assert list(map(gist, own)) == list(map(gist, theirs))
    assert [len(gist(body)[1]) for body in own] == [0, 0, 1, 1]

    local = ours(tmp_path / "local", tiny_model, requests + further, engine=ENGINE)
    served.wait()
    remote = ours(tmp_path / "remote", tiny_model, requests + further, **{"model.endpoint": served.url})
    for found in (local, remote):
        assert list(map(gist, found[:4])) == list(map(gist, theirs))
        *_, plain, call, instructed = (TYPES[body["object"]].model_validate(body) for body in found[:7])
        assert (plain.output_text, plain.status) == (gist(own[0])[0], "incomplete")
        assert (call.output[-1].name, json.loads(call.output[-1].arguments)) == gist(own[2])[1][0]
        assert instructed.usage.input_tokens == plain.usage.input_tokens + len("system: Hm\n")
        assert types.Completion.model_validate(found[7]).choices[0].text == local[7]["choices"][0]["text"]
        logprobs = [
            [t["logprob"] for t in each[0]["choices"][0]["logprobs"]["content"]] for each in (found, theirs)
        ]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)
        assert "unknown url '/v1/chat/completion'" in found[8] and "BadRequestError" in found[9]


def test_a_server_that_is_killed_in_mid_job_and_restarted(tmp_path, tiny_model, served, caplog, monkeypatch):
    def poll_and_restart(*arguments, **options):
        reports = poll(*arguments, **options)
        if any(report.results for report in reports):
            monkeypatch.undo()
            served.command.kill()
            served.start()
        return reports

    poll = Endpoint.poll
    monkeypatch.setattr(Endpoint, "poll", poll_and_restart)
    job = {
        "model": {"name": tiny_model, "endpoint": served.url},
        "source": {"data": [{"q": n} for n in range(80)]},
        "prompt": {"user": "{{ q }}"},
        "sampling": {"temperature": 0, "max_tokens": 24, "ignore_eos": True},
    }
    served.wait()
    broken = omni_batch.run(job, output={"path": tmp_path / "broken"})
    whole = omni_batch.run(job, output={"path": tmp_path / "whole"})
    assert f"{served.url} is down" in caplog.text
    assert broken["errors"] == 0 and broken.dataset().to_table() == whole.dataset().to_table()


def test_embeddings_scores_and_rankings(tmp_path):
    documents = ["Paris is in France.", "Cats purr.", "France has a capital."]
    requests = [
        ("/v1/embeddings", {"input": documents}),
        ("/score", {"queries": "Where is Paris?", "documents": documents}),
        ("/v1/score", {"text_1": documents[:2], "text_2": documents[1:]}),
        ("/v2/rerank", {"query": "Where is Paris?", "documents": documents, "top_n": 2}),
    ]
    with omni_batch.keep_engine():
        own, theirs = both(tmp_path, EMBEDDER, requests, task="embed", engine={"dtype": "float32"})
        paired = ours(tmp_path / "score", EMBEDDER, requests, task="score", engine={"dtype": "float32"})
    vectors = types.CreateEmbeddingResponse.model_validate(own[0])
    for found, expected in zip(vectors.data, theirs[0]["data"], strict=True):
        assert found.embedding == pytest.approx(expected["embedding"], abs=1e-3)
    assert vectors.usage.prompt_tokens == theirs[0]["usage"]["prompt_tokens"]
    assert "needs `task: embed`" in paired[0]
    for found in (own, paired):
        for body, expected in zip(found[1:3], theirs[1:3], strict=True):
            assert body["data"] == [
                each | {"score": pytest.approx(each["score"], abs=1e-3)} for each in expected["data"]
            ]
        for result, expected in zip(found[3]["results"], theirs[3]["results"], strict=True):
            assert (result["index"], result["document"]["text"]) == (
                expected["index"],
                expected["document"]["text"],
            )


def test_transcriptions_and_translations(tmp_path):
    clip = pq.read_table(ROOT / "jobs/data/speech.parquet")["audio"][0].as_py()["bytes"]
    audio = {"file_url": "data:audio/wav;base64," + base64.b64encode(clip).decode(), "language": "en"}
    requests = [
        ("/v1/audio/transcriptions", audio),
        ("/v1/audio/translations", audio),
        ("/v1/audio/transcriptions", {**audio, "response_format": "verbose_json"}),
    ]
    own, theirs = both(tmp_path, SPEECH, requests, engine={"dtype": "float32", "max_num_seqs": 4})
    assert [body["text"] for body in own] == [body["text"].strip() for body in theirs]
    assert Transcription.model_validate(own[0]).usage.seconds == theirs[0]["usage"]["seconds"]
    assert Translation.model_validate(own[1]).text
    assert (own[2]["language"], own[2]["duration"]) == (
        "en",
        pytest.approx(float(theirs[2]["duration"]), abs=0.01),
    )
    for found, expected in zip(own[2]["segments"], theirs[2]["segments"], strict=True):
        assert found.keys() == expected.keys() and found["tokens"] == expected["tokens"]
