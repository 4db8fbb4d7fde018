"""`model.endpoint` against servers that misbehave on purpose."""

import base64
import io
import json
import random
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest
from aiohttp import web
from PIL import Image

import omni_batch
from omni_batch import job
from omni_batch.errors import JobError, RunError
from omni_batch.remote import server
from omni_batch.remote.concurrency import Concurrency
from tests.remote.mock import Mock, error

KEY = "open-sesame-123"


@pytest.fixture
def mock(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(job, "write_report", lambda *_: None)
    monkeypatch.setattr(server, "FIRST_BACKOFF_S", 0.002)
    started = []
    yield lambda *args, **options: started.append(Mock(*args, **options)) or started[-1]
    for each in started:
        each.close()


def run(servers, texts, **overrides):
    base = {
        "model": {"name": "served", "endpoint": [each.url for each in servers]},
        "source": {"data": pa.table({"q": texts})},
        "prompt": overrides.pop("prompt", {"user": "{{ q }}"}),
        "output": {"path": "out"},
        "run": {"max_error_rate": 1},
    }
    summary = omni_batch.run(base, **overrides)
    return summary if summary["status"] == "dry_run" else summary.dataset().to_table().to_pylist()


def numbered(count):
    return [f"row {n}" for n in range(count)]


def assert_answered(rows, texts):
    assert [row["generation"] for row in rows] == [text.upper() for text in texts]


def test_it_imports_no_torch_and_takes_nothing_from_the_environment(mock, monkeypatch):
    named, other = mock(), mock()
    for name in ("OPENAI_BASE_URL", "http_proxy", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, other.url)
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Key: {KEY}")
    monkeypatch.setenv("no_proxy", "")
    Image.new("RGBA", (4, 2), (0, 0, 0, 0)).save("clear.png")
    Path("rows.jsonl").write_text('{"q": "a", "image": "clear.png"}')
    code = (
        "import sys, omni_batch;"
        f"omni_batch.run(dict(model=dict(name='served', endpoint='{named.url}'), output=dict(path='out'),"
        "source=dict(path='rows.jsonl'), prompt=dict(user='{{ q }}', images='image')));"
        "assert not {'torch', 'vllm'} & sys.modules.keys()"
    )
    monkeypatch.setenv("PYTHONPATH", str(Path(omni_batch.__file__).parents[1]))
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
    assert not other.headers and KEY not in str(named.headers)
    ((image, text),) = named.texts
    sent = Image.open(io.BytesIO(base64.b64decode(image["image_url"]["url"].partition(",")[2])))
    assert (sent.size, sent.getpixel((0, 0)), text["text"]) == ((4, 2), (255, 255, 255), "a")


def test_each_key_goes_to_its_own_server_and_is_never_recorded(mock, monkeypatch):
    def quote(text):
        return error(400, f"bad row for {KEY}") if text == "bad" else None

    first, second = mock(quote, key=KEY), mock(quote, key="another-key")
    monkeypatch.setenv("FIRST", KEY)
    monkeypatch.setenv("SECOND", "another-key")
    rows = run([first, second], ["good", "bad"], model={"api_key_env": ["FIRST", "SECOND"]})
    assert (rows[0]["error"], rows[1]["error_stage"]) == (None, "validate") and "for ***" in rows[1]["error"]
    assert KEY not in str(second.headers)
    assert not any(KEY.encode() in file.read_bytes() for file in Path("out").rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"model.api_key_env": "WRONG"}, r"wants another key.*\*\*\*"),
        ({"model.api_key_env": "UNSET"}, "UNSET holds no key"),
        ({"model.api_key_env": "sk-pasted"}, "in capitals.$"),
        ({"model.name": "other"}, "It serves served"),
        ({"model.endpoint": "http://me:pw@127.0.0.1/v1"}, "no password"),
        ({"embeddings": {"e": {}}}, "hidden states"),
        ({"sampling.temprature": 0}, "Did you mean 'temperature'"),
        ({"engine.dtype": "float32"}, "on the server"),
        ({"output.include": ["output_token_ids"]}, "does not give output_token_ids"),
    ],
)
def test_a_wrong_job_is_refused(mock, monkeypatch, overrides, cause):
    monkeypatch.setenv("RIGHT", KEY)
    monkeypatch.setenv("WRONG", "not-the-key")
    with pytest.raises(JobError, match=cause):
        run([mock(key=KEY)], ["a"], **{"model.api_key_env": "RIGHT", **overrides})


def test_a_later_stages_wrong_model_is_found_before_the_first_runs(mock):
    only = mock()
    with pytest.raises(JobError, match="It serves served"):
        run(
            [only],
            ["a"],
            prompt=None,
            stages=[{"name": n, "model": {"name": n}, "prompt": {"user": "a"}} for n in ("served", "other")],
        )
    assert not only.bodies


def test_a_redirect_is_not_followed(mock):
    other = mock()
    with pytest.raises(JobError, match="never followed"):
        run([mock(lambda _: error(307, Location=other.url + "/chat/completions"))], ["a"])
    assert not other.headers


def test_retry_after_is_heeded(mock):
    limited = mock(lambda _: error(429, **{"Retry-After": "0.5"}) if len(limited.times) == 1 else None)
    assert_answered(run([limited], ["a"]), ["a"])
    assert limited.times[1] - limited.times[0] >= 0.5


def test_concurrency_settles_under_a_servers_limit(mock, monkeypatch):
    # Or on a busy machine the limit doubles several times before the first refusal is heard.
    monkeypatch.setattr("omni_batch.remote.concurrency.DOUBLING_S", 600)
    limited = mock(lambda _: error(429) if limited.running >= 20 else None, delay_s=0.02)
    assert_answered(run([limited], numbered(800)), numbered(800))
    assert len(limited.times) < 900


@pytest.mark.parametrize("batch", [8, 300, 3000])
def test_concurrency_grows_to_fill_a_servers_batch(batch):
    now, concurrency = 0.0, Concurrency(8192, 0)
    for _ in range(20_000):
        concurrency.has_room(concurrency.limit, now)
        now += 10 / min(concurrency.limit, batch)
        concurrency.note_answer(100, now)
    assert batch <= concurrency.limit <= max(8 * batch, 1024)


def test_only_a_rows_own_failures_are_its_error(mock):
    chance = random.Random(0)

    def interfere(text):
        if text in ("400", "403", "500"):
            return error(int(text))
        draw = chance.random()
        return error(502) if draw < 0.05 else web.Response(text="<html>") if draw < 0.1 else None

    rows = run([mock(interfere)], [*numbered(200), "400", "403", "500"])
    assert_answered(rows[:200], numbered(200))
    assert [row["error_stage"] for row in rows[200:]] == ["validate", "validate", "engine"]


@pytest.mark.parametrize("status", [429, 503])
def test_a_request_that_alone_is_always_turned_away_is_an_error_row(mock, status):
    only = mock(lambda text: error(status) if text == "huge" else None)
    rows = run([only], [*numbered(20), "huge"], run={"stall_timeout_s": 2})
    assert_answered(rows[:20], numbered(20))
    assert rows[20]["error_stage"] == "engine" and f"HTTP {status}" in rows[20]["error"]


def test_a_long_overload_of_the_whole_server_fails_no_row(mock, monkeypatch):
    monkeypatch.setattr(server, "LONGEST_BACKOFF_S", 0.002)
    busy = mock(lambda _: error(429) if len(busy.times) < 40 else None)
    assert_answered(run([busy], ["a"]), ["a"])


@pytest.mark.parametrize("fault", ["500", "503", "frozen"])
def test_the_others_take_the_rows_of_a_server_that_is_down(mock, fault):
    def interfere(_):
        broken.is_frozen = fault == "frozen"
        return error(500 if broken.is_frozen else int(fault))

    broken = mock(interfere)
    assert_answered(run([broken, mock()], numbered(150), run={"stall_timeout_s": 0.5}), numbered(150))
    assert broken.times


def test_an_outage_ends_the_run_and_another_server_resumes_it(mock):
    failing = mock(lambda _: error(500) if len(failing.bodies) >= 40 else None)
    with pytest.raises(RunError, match="no server has answered"):
        run([failing], numbered(100), run={"stall_timeout_s": 0.5})
    other = mock()
    assert_answered(run([other], numbered(100)), numbered(100))
    assert len(other.bodies) == 60


def test_rows_that_share_a_prefix_go_to_one_server(mock):
    servers = [mock(delay_s=0.01) for _ in range(3)]
    run(servers, [f"{document} " * 200 + str(question) for question in range(5) for document in range(12)])
    seen = [{text.split()[0] for text in each.texts} for each in servers]
    assert all(seen) and sum(map(len, seen)) == 12


def test_duplicates_shards_and_reuse(mock):
    only, texts = mock(), ["a", "a", "b", "c"]
    for shard in ("0/2", "1/2"):
        run([only], texts, sampling={"temperature": 0}, run={"shard": shard})
    rows = run(
        [only], [*texts, "d"], sampling={"temperature": 0}, run={"reuse": "out"}, output={"path": "new"}
    )
    assert_answered(rows, [*texts, "d"])
    assert sorted(only.texts) == ["a", "b", "c", "d"]


def test_samples_and_tries_have_seeds_of_their_own(mock):
    only = mock()
    rows = run([only], ["a", "a"], sampling={"n": 2, "seed": 1}, retry={"until": "false", "attempts": 2})
    assert len(rows) == 4 and len({body["seed"] for body in only.bodies}) == 8


def test_a_try_that_fails_keeps_the_samples_that_were_accepted(mock):
    only = mock(lambda _: error(400) if len(only.times) > 4 else None)
    retry = {"until": "generation[-1] in '02468'"}
    rows = run([only], ["a"], sampling={"n": 4, "seed": 1}, retry=retry)
    good = {f"A{body['seed']}" for body in only.bodies if body["seed"] % 2 == 0}
    assert 0 < len(good) < len(rows) == 4
    assert {row["generation"] for row in rows if row["accepted"]} == good
    assert all(row["accepted"] or row["error_stage"] == "validate" for row in rows)


def test_tool_calls_are_written_back_in_each_layout(mock):
    old = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"old": 0}}}]}
    asked = [{"role": "user", "content": "a"}, old, {"role": "tool", "content": "call again"}]
    layouts = {"typed": asked, "text": json.dumps(asked), "sharegpt": [{"from": "human", "value": "call"}]}
    only, written = mock(), {}
    for name, chat in (layouts | {"bare": [{"role": "user", "content": "call"}]}).items():
        prompt = {"messages": "q", "tools": [{"name": "f"}], "tool_choice": "f"}
        (row,) = run([only], [chat], prompt=prompt, output={"path": name, "conversation": "chat"})
        written[name] = row["chat"]
    calls = [{"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"new": 1}'}}]
    assert only.bodies[0]["tool_choice"] == {"type": "function", "function": {"name": "f"}}
    assert (
        row["tool_calls"] == written["typed"][-1]["tool_calls"] == written["bare"][-1]["tool_calls"] == calls
    )
    assert written["typed"][1]["tool_calls"][0]["function"]["arguments"] == '{"old": 0}'
    assert json.loads(written["text"]) == [*asked, {"role": "assistant", "content": "", "tool_calls": calls}]
    assert written["sharegpt"][-1] == {
        "from": "function_call",
        "value": '{"name": "f", "arguments": {"new": 1}}',
    }


def test_a_dry_run_shows_the_request_and_sends_none(mock, capsys):
    only = mock()
    figures = run([only], ["a"], run={"dry_run": True})
    assert figures["prompts"][0]["text"].startswith("POST chat/completions")
    assert figures["tokens"]["context"] == 999 and not only.bodies
    assert "guessed at 4 bytes a token" in capsys.readouterr().out


def test_each_page_of_a_document_is_sent_as_an_image(mock):
    file, only = io.BytesIO(), mock()
    first, second = (Image.new("RGB", (72, 72), shade) for shade in ("black", "white"))
    first.save(file, "PDF", append_images=[second], save_all=True)
    split = {"column": "q", "by": "pages", "dpi": 72}
    rows = run([only], [file.getvalue(), b"broken"], prompt={"user": "Read.", "images": "q"}, split=split)
    assert [row["error"] is None for row in rows] == [True, True, False]
    pages = [base64.b64decode(parts[0]["image_url"]["url"].partition(",")[2]) for parts in only.texts]
    assert {Image.open(io.BytesIO(page)).getpixel((9, 9))[0] > 128 for page in pages} == {False, True}
