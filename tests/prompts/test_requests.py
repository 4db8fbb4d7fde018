import base64
import copy
import json
import pickle
import random

import numpy as np
import pyarrow as pa
import pytest
from blake3 import blake3

from omni_batch.arrow.tensors import from_numpy
from omni_batch.config.schema import Limits
from omni_batch.errors import RowError
from omni_batch.records import Prompt

CHAT = [{"role": "user", "content": "Q"}]
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "default": None}}}


def as_json(*values):
    def encode(value):
        if isinstance(value, bytes):
            return f"data:;base64,{base64.b64encode(value).decode()}"
        data = base64.b64encode(value.tobytes()).decode()
        return {"__tensor__": data, "shape": value.shape, "dtype": value.dtype.name}

    return pa.array([json.dumps(value, default=encode) for value in values], pa.json_())


@pytest.mark.parametrize("form", ["request", "messages"])
def test_openai_batch(build, form):
    schema = {"type": "object"}
    settings = {"temperature": 0, "n": 2, "stop": ["."], "seed": 7}
    chat = {
        **settings,
        "model": "any",
        "messages": CHAT,
        "tools": [TOOL],
        "top_p": None,
        "max_completion_tokens": 9,
        "logprobs": True,
        "top_logprobs": 3,
        "logit_bias": {"5": -100},
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}},
    }
    bodies = as_json(
        chat,
        {"prompt": "Once", "logprobs": 0, "response_format": {"type": "json_object"}},
        {"prompt": [[1, 2]], "logprobs": False},
        {"input": ["a text"], "dimensions": 8},
    )
    translated = {
        "max_tokens": 9,
        "logprobs": 3,
        "logit_bias": {5: -100},
        "structured_outputs": {"json": schema},
    }
    assert build({"body": bodies}, **{form: "body"}) == [
        Prompt(messages=CHAT, tools=[TOOL], sampling=settings | translated),
        Prompt(text="Once", sampling={"logprobs": 0, "structured_outputs": {"json_object": True}}),
        Prompt(token_ids=[1, 2]),
        Prompt(text="a text", sampling={"dimensions": 8}),
    ]


def test_only_the_messages_form_drops_a_final_answer(build):
    turns = [*CHAT, {"role": "assistant", "content": "A"}]
    columns = {"body": as_json({"messages": turns})}
    assert build(columns, request="body")[0].messages == turns
    assert build(columns, messages="body")[0].messages == CHAT


def test_vllm_dicts_with_and_without_media(build):
    extras = {
        "mm_processor_kwargs": {"mean": [0.5]},
        "cache_salt": "s",
        "additional_information": {"ids": [1]},
    }
    requests = [
        {"prompt": "<|image|> <image>", "multi_modal_data": {"image": [b"a", b"b"]}, **extras},
        {"prompt": "plain"},
        {"prompt_token_ids": [1, 2], "prompt": "their text"},
        {"prompt_embeds": [[1.0, 2.0]], "negative_prompt_embeds": [[3.0, 4.0]]},
    ]
    prompts = build({"r": requests}, request="r")
    assert prompts == build({"r": as_json(*requests)}, request="r")
    assert (prompts[0].text, prompts[0].extras) == ("<|image|> <image>", extras)
    assert [item.digest for item in prompts[0].media] == [blake3(b"a").hexdigest(), blake3(b"b").hexdigest()]
    assert prompts[1:3] == [Prompt(text="plain"), Prompt(token_ids=[1, 2])]
    assert prompts[3].embeds == from_numpy(np.float32([[1, 2]]))
    assert prompts[3].extras == {"negative_prompt_embeds": from_numpy(np.float32([[3, 4]]))}


SAMPLES, FRAMES = np.zeros(20, np.float32), np.zeros((4, 6, 6, 3), np.uint8)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ({"audio": (SAMPLES, 8000)}, [((20,), 8000, False)]),
        ({"audio": [(SAMPLES, 8000), (SAMPLES, 16000)]}, [((20,), 8000, False), ((20,), 16000, False)]),
        ({"audio": [SAMPLES, SAMPLES]}, [((20,), None, False)] * 2),
        ({"audio": np.stack([SAMPLES, SAMPLES])}, [((2, 20), None, False)]),
        ({"video": (FRAMES, {"fps": 30, "total_num_frames": 60})}, [((4, 6, 6, 3), 2, False)]),
        ({"video": list(FRAMES)}, [((4, 6, 6, 3), None, False)]),
        ({"video": [FRAMES, FRAMES]}, [((4, 6, 6, 3), None, False)] * 2),
        ({"image": FRAMES}, [((6, 6, 3), None, False)] * 4),
        ({"image": np.zeros((2, 5, 64), np.float16)}, [((5, 64), None, True)] * 2),
    ],
)
def test_arrays_in_a_request(build, data, expected):
    (prompt,) = build({"r": as_json({"prompt": "p", "multi_modal_data": data})}, request="r")
    assert [(item.content.shape, item.rate, item.is_embedding) for item in prompt.media] == expected


def test_an_explicit_encoder_and_decoder_prompt(build):
    encoder = {"prompt": "", "multi_modal_data": {"audio": "a.wav"}}
    explicit, single = build(
        {"r": as_json({"encoder_prompt": encoder, "decoder_prompt": "<|s|>"}, encoder | {"prompt": "<|s|>"})},
        request="r",
    )
    assert explicit == single and single.media[0].location == "a.wav"


def test_uuids_are_checked_and_never_replace_the_hash(build):
    rows = [
        ([b"a"], "u"),
        ([b"a", b"b"], ["u", None]),
        ([b"b"], ["u"]),
        ([b"a"], ["u", "v"]),
        ([None], ["u"]),
    ]
    requests = [
        {"prompt": "p", "multi_modal_data": {"image": images}, "multi_modal_uuids": {"image": uuids}}
        for images, uuids in rows
    ]
    first, again, clash, too_many, no_data = build({"r": as_json(*requests)}, request="r")
    assert (first.media[0].uuid, first.media[0].digest) == ("u", blake3(b"a").hexdigest())
    assert again.media[0] == first.media[0]
    assert "'u' already names a different image" in clash.message
    assert "2 uuids for 1 items" in too_many.message
    assert "1 uuids for 0 items" in no_data.message


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (None, "none of messages"),
        ({"prompt": "p", "temprature": 0}, "Did you mean 'temperature'"),
        ({"input": ["a", "b"]}, "2 prompts"),
        ({"prompt_embeds": "gASV"}, "never loaded"),
        ({"prompt_token_ids": [1, None]}, "no null"),
        ({"prompt": "p", "multi_modal_data": {"images": "a"}}, "Did you mean 'image'"),
        ({"prompt": "p", "multi_modal_data": {"video": ["data:image/png;base64,"]}}, "still images"),
        ({"prompt": "p", "multi_modal_data": {"image": "data:;base64,a"}}, "not base64"),
        ({"messages": CHAT, "tool_choice": "required"}, "tool_choice"),
        ({"messages": CHAT, "chat_template_kwargs": {"chat_template": "x"}}, "own chat template"),
    ],
)
def test_a_bad_request_names_its_cause(build, request_, cause):
    assert cause in build({"r": as_json(request_)}, request="r")[0].message


def test_no_damage_to_a_request_escapes_its_row(build):
    call = {"id": "1", "function": {"name": "f", "arguments": {}}}
    parts = [
        {"type": "text", "text": "<image>"},
        {"type": "image_url", "image_url": {"url": "a"}, "uuid": "u"},
    ]
    sound = {
        "messages": [{"role": "user", "content": parts}, {"role": "assistant", "tool_calls": [call]}],
        "multi_modal_data": {
            "image": ["a"],
            "audio": [[0.5], 8000],
            "video": {"frames": [[[[1]]]], "fps": 1},
        },
        "multi_modal_uuids": {"image": ["v"]},
        "response_format": {"type": "json_schema", "json_schema": {"schema": {}}},
        **{"tools": [TOOL], "logit_bias": {"1": 1}, "chat_template_kwargs": {}, "mm_processor_kwargs": {}},
    }
    junk = [None, 0, -1.5, 10**30, True, "", "x\ud800", "[]", [], [None], [[]], {}, {"__tensor__": 1}, [{}]]
    generator, requests = random.Random(0), []
    for _ in range(2000):
        requests.append(copy.deepcopy(sound))
        value = requests[-1]
        while True:
            parent, key = (
                value,
                generator.choice(list(value) if isinstance(value, dict) else range(len(value))),
            )
            value = parent[key]
            if not isinstance(value, list | dict) or not value or generator.random() < 0.3:
                break
        parent[key] = generator.choice(junk)
    results = pickle.loads(pickle.dumps(build({"r": as_json(*requests)}, request="r")))
    assert {type(result) for result in results} == {Prompt, RowError}
    assert all(result.message.encode() for result in results if isinstance(result, RowError))


def test_token_ids_and_text_pairs(build):
    ids, null = build({"ids": [[1, 2], None], "i": ["a", "b"]}, token_ids="ids", images="i")
    assert (ids.token_ids, ids.media[0].location) == ([1, 2], "a")
    assert "column 'ids'" in null.message
    assert build({"a": ["q"], "b": ["d"]}, text="{{ a }}", text_pair="{{ b }}") == [
        Prompt(text="q", text_pair="d")
    ]


def test_per_row_settings_go_over_the_jobs(build):
    bias = pa.map_(pa.int64(), pa.float64())
    columns = {
        "sampling": pa.array(
            [{"logit_bias": [(5, 1.0)]}, None], pa.struct({"seed": pa.int8(), "logit_bias": bias})
        ),
        "adapter": ["sql", None],
        "tools": [json.dumps([TOOL]), None],
        "chat_template_kwargs": ['{"think": true}', ""],
        "mm_processor_kwargs": [{"tiles": 1}, {"tiles": None}],
        "cache_salt": [7, None],
        "priority": [-1, None],
    }
    job = {"tools": [{"name": "job's"}], "chat_template_kwargs": {"think": False, "date": "x"}}
    own, default = build(columns, user="Q", per_row={name: name for name in columns}, **job)
    assert default == Prompt(messages=CHAT, **job)
    assert own == Prompt(
        messages=CHAT,
        sampling={"logit_bias": {5: 1.0}},
        adapter="sql",
        tools=[TOOL],
        chat_template_kwargs={"think": True, "date": "x"},
        extras={"mm_processor_kwargs": {"tiles": 1}, "cache_salt": "7"},
        priority=-1,
    )


def test_size_limits_refuse_only_the_large_row(build):
    columns = {"i": [bytes(100), bytes(1000), bytes(100)]}
    for key in ("max_row_bytes", "max_media_bytes"):
        small, large, again = build(columns, Limits(**{key: 500}), user="Q", images="i")
        assert key in large.message
        assert small == again and small.media[0].content == bytes(100)
