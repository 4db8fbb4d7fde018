import json
import random
import re

import pyarrow as pa
import pytest

from omni_batch.errors import RowError


def cell(name):
    return {"bytes": name.encode(), "path": "ignored.jpg"}


def user(content):
    return {"role": "user", "content": content}


def test_the_cauldron(build, shown):
    pairs = [{"user": "Q1", "assistant": "A1", "source": "x"}, {"user": "Q2", "assistant": "A2"}]
    columns = {"images": [[cell("a"), cell("b")], [], None], "texts": [pairs] * 3}
    both, empty, null = build(columns, messages="texts", images="images")
    assert shown(both) == [("user", "[a][b]Q1"), ("assistant", "A1"), ("user", "Q2")]
    assert empty == null
    assert (empty.messages[0], empty.media) == (user("Q1"), ())


def test_llava(build, shown):
    turns = [("system", "S"), ("human", "What?\n<image>"), ("gpt", "An <image> tag"), ("human", "So?")]
    conversation = [{"from": role, "value": text} for role, text in [*turns, ("gpt", "old")]]
    (prompt,) = build({"image": ["coco/1.jpg"], "turns": [conversation]}, messages="turns", images="image")
    expected = [
        ("system", "S"),
        ("user", "What?[coco/1.jpg]"),
        ("assistant", "An <image> tag"),
        ("user", "So?"),
    ]
    assert shown(prompt) == expected
    assert (prompt.media[0].content, prompt.media[0].digest) == (None, None)


def test_mmmu(build, shown):
    columns = {f"image_{n}": [None] * 3 for n in range(1, 8)}
    columns |= {"image_1": [cell("a"), None, cell("a")], "image_2": [cell("b"), cell("b"), None]}
    columns |= {
        "question": ["Is <image 2> like", "In <image 2>:", "In <image 2>:"],
        "options": ["['<image 1>', '<image 2>']", "x", "x"],
    }
    images = [f"image_{n}" for n in range(1, 8)]
    both, second, missing = map(shown, build(columns, user="{{ question }} {{ options }}", images=images))
    assert both == [("user", "Is [b] like ['[a]', '<image 2>']")]
    assert second == [("user", "In [b]: x")]
    assert "<image 2>, which the row lacks" in missing


def test_ultrachat(build, shown):
    turns = [{"role": "system", "content": "own"}, user("Q"), {"role": "assistant", "content": "A"}]
    columns = {"messages": [turns, turns[1:2]]}
    assert [prompt.messages for prompt in build(columns, messages="messages")] == [turns[:2], turns[1:2]]
    for prompt in build(columns, messages="messages", system="job's"):
        assert shown(prompt) == [("system", "job's"), ("user", "Q")]


def test_librispeech(build):
    prompt, silent = build({"audio": [cell("flac"), None], "text": ["A", "B"]}, audio="audio")
    assert (prompt.messages, prompt.text) == (None, None)
    assert [(item.modality, item.content) for item in prompt.media] == [("audio", b"flac")]
    assert "no audio to transcribe" in silent.message


def test_webdataset(build, shown):
    columns = {"__key__": ["0"], "jpg": [cell("a")], "txt": ["a cat"]}
    assert shown(build(columns, user="Is it {{ txt }}?", images="jpg")[0]) == [("user", "[a]Is it a cat?")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("hi", "[a][b][s]hi"),
        ("<audio> in <image> or <image>?", "[s] in [a] or [b]?"),
        ("see\n<image>\nnow", "[s]see[a][b]now"),
        ("<image 2> <image>", "[s][b] [a]"),
        ("<image_2>", "[a][s][b]"),
        ("a <video> tag", "[a][b][s]a <video> tag"),
    ],
)
def test_markers(build, shown, text, expected):
    columns = {
        "q": [text],
        "i": [["a", None, "b"] if "2" not in text else ["a", "b"]],
        "s": ["s"],
        "v": [None],
    }
    (prompt,) = build(columns, user="{{ q }}", images="i", audio="s", video="v")
    assert shown(prompt) == [("user", expected)]


def test_a_marker_never_takes_another_rows_media(build, shown):
    columns = {"q": ["<image>", "<image>", "<image><image>"], "i": ["a", None, "c"]}
    first, bare, short = map(shown, build(columns, user="{{ q }}", images="i"))
    assert (first, bare) == ([("user", "[a]")], [("user", "<image>")])
    assert "2 places for <image>; the row has 1" in short


def test_every_item_is_placed_once_and_no_word_is_lost(build, shown):
    generator = random.Random(0)
    pieces = ["w1", "w2", "<image>", "<image 1>", "<image 3>", "<audio>", "<video>"]
    texts = [["".join(generator.choices(pieces, k=generator.randrange(4))) for _ in "ab"] for _ in range(500)]
    images = [[f"i{n}" for n in range(generator.randrange(5))] for _ in texts]
    columns = {"m": [list(map(user, turns)) for turns in texts], "i": images, "s": ["s"] * len(texts)}
    for turns, names, prompt in zip(
        texts, images, build(columns, messages="m", images="i", audio="s"), strict=True
    ):
        given = "".join(turns)
        numbers = set(map(int, re.findall(r"<image (\d)>", given)))
        needed = max([*numbers, len(numbers) + given.count("<image>")])
        assert isinstance(prompt, RowError) == (0 < len(names) < needed or given.count("<audio>") > 1)
        if not isinstance(prompt, RowError):
            result = "".join(text for _, text in shown(prompt))
            assert sorted(re.findall(r"\[(\w+)\]", result)) == [*names, "s"]
            assert re.findall(r"w\d|<video>", result) == re.findall(r"w\d|<video>", given)


def test_content_parts(build, shown):
    parts = [
        {"type": "text", "text": "1"},
        {"type": "image_url", "image_url": {"url": "https://photos.test/a", "detail": "low"}},
        {"type": "input_image", "image_url": "data:image/png;base64,Yg=="},
        {"type": "image", "text": None, "index": 0},
        {"type": "input_audio", "input_audio": {"data": "ZA==", "format": "wav"}},
        {"type": "video", "video": "e.mp4"},
        {"audio_url": "f.wav"},
        "2",
    ]
    (prompt,) = build({"m": [json.dumps([user(parts)])], "i": [b"c"]}, messages="m", images="i")
    assert shown(prompt) == [("user", "1[https://photos.test/a][b][c][d][e.mp4][f.wav]2")]
    assert [item.modality for item in prompt.media] == ["image"] * 3 + ["audio", "video", "audio"]


def test_padding_and_json_give_the_clean_prompt(build):
    def turns(arguments):
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
        return [
            user([{"type": "text", "text": "Q"}, {"type": "image_url", "image_url": {"url": "a"}}]),
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": [{"type": "text", "text": "R"}], "tool_call_id": "1"},
        ]

    rows = [turns({"x": 1}), turns({"y": "é"})]
    padded = pa.array(rows)
    as_text = [json.dumps(row) for row in rows]
    nested = pa.array([[json.dumps(turn) for turn in row] for row in rows]).cast(pa.list_(pa.json_()))
    clean = build({"m": as_text}, messages="m")
    for column in (padded, pa.array(as_text, pa.json_()), nested):
        assert build({"m": column}, messages="m") == clean
    assert clean[1].messages[1:] == [
        {**turns('{"y": "é"}')[1], "content": ""},
        {"role": "tool", "content": "R", "tool_call_id": "1"},
    ]


def test_a_dict_of_lists_is_a_conversation(build):
    (prompt,) = build({"m": [{"from": ["human", "gpt"], "value": ["Q", "A"]}]}, messages="m")
    assert prompt.messages == [user("Q")]


def test_sharegpt_function_calls(build):
    turns = [("human", "Q"), ("function_call", '{"name": "f", "arguments": {"x": 1}}'), ("observation", "R")]
    (prompt,) = build({"m": [[{"from": role, "value": text} for role, text in turns]]}, messages="m")
    assert prompt.messages[1]["tool_calls"][0]["function"] == {"name": "f", "arguments": '{"x": 1}'}
    assert prompt.messages[2] == {"role": "tool", "content": "R"}


@pytest.mark.parametrize(
    ("conversation", "cause"),
    [
        ([{"from": "narrator", "value": "x"}], "unknown role 'narrator'"),
        ([{"speaker": "a"}], "['speaker']"),
        ([user(None)], "no content"),
        ([], "null or empty"),
        ([{"role": "assistant", "content": "A"}], "nothing before"),
        ([user([{"type": "file", "file": {}}])], "type 'file'"),
        ([user([{"type": "image"}])], "the row has none"),
        ([user([{"type": "image_embeds", "image_embeds": "gASV"}])], "never loaded"),
    ],
)
def test_a_bad_conversation_names_its_cause(build, conversation, cause):
    bad, broken, good = build({"m": [json.dumps(conversation), "[{", json.dumps([user("Q")])]}, messages="m")
    assert cause in bad.message
    assert "column 'm'" in broken.message and "not valid JSON" in broken.message
    assert good.messages == [user("Q")]
