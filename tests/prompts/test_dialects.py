"""Rows as other tools write them, and what a row may not lose on its way to a prompt."""

import base64
import io
import json

import pyarrow as pa
import pytest
from PIL import Image

from omni_batch.errors import JobError
from omni_batch.prompts.embedded import embeds_media
from omni_batch.prompts.rewrite import with_answers

ASKED = {"role": "user", "content": "Hi"}


def test_llama_factorys_parts_are_read_and_written_back(build):
    def turn(role, **parts):
        return {"role": role, "content": [{"type": kind, "value": value} for kind, value in parts.items()]}

    call = {"name": "f", "arguments": {"a": 1}}
    turns = [
        turn("user", image_url="a.jpg", text="Hi"),
        turn("assistant", reasoning="Hm", tool_call=json.dumps(call)),
        turn("tool", text="1"),
        turn("assistant", text="Old"),
    ]
    (prompt,) = build({"c": [turns]}, messages="c")
    assert [media.location for media in prompt.media] == ["a.jpg"]
    assert prompt.messages == [
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hi"}]},
        {
            "role": "assistant",
            "content": "",
            "reasoning_content": "Hm",
            "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}],
        },
        {"role": "tool", "content": "1"},
    ]
    assert with_answers(turns, ["New"]) == [*turns[:3], turn("assistant", text="New")]


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"messages": [ASKED], "prompt": "Bye"}, "both messages and prompt"),
        ({"prompt": "Hi", "tools": [{"name": "f"}]}, "no place for tools"),
        ({"prompt": "Hi", "documents": [{"text": "a"}]}, "no place for documents"),
        ({"messages": [{**ASKED, "tools": [{"name": "f"}]}]}, "a turn holds 'tools'"),
        ({"messages": [{"user": "Hi", "bot": "Hello"}, {"user": "Bye"}]}, "should be in `assistant`"),
        ({"messages": [{**ASKED, "content": [{"type": "text", "text": "a", "image": "b"}]}]}, "also holds"),
        ({"messages": [{**ASKED, "content": [{"type": "image", "source": {"data": "a"}}]}]}, "in 'source'"),
    ],
)
def test_what_cannot_reach_the_model_is_a_row_error(build, request_, message):
    (error,) = build({"r": [json.dumps(request_)]}, request="r")
    assert message in error.message


def test_a_raw_prompt_cannot_take_the_jobs_system_turn(build):
    chat, raw = build({"r": [json.dumps({"messages": [ASKED]}), "Hi"]}, request="r", system="Be brief.")
    assert len(chat.messages) == 2 and "no place for a system turn" in raw.message


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF"])
def test_bare_base64_is_decoded_and_a_path_is_not(build, format):
    file = io.BytesIO()
    Image.new("RGB", (2, 2)).save(file, format)
    text, path = base64.b64encode(file.getvalue()).decode(), "/data/blobs/" + "0a" * 32
    cells = [text, base64.encodebytes(file.getvalue()).decode(), str([text, text]), path]
    one, wrapped, several, named = build({"image": cells}, user="Hi", images="image")
    assert [media.content for media in (*one.media, *wrapped.media, *several.media)] == [file.getvalue()] * 4
    assert named.media[0].location == path
    assert [embeds_media([cell]) for cell in cells] == [True, True, True, False]


@pytest.mark.parametrize(
    ("prompt", "advice"),
    [
        ({"user": "{question}"}, "{{ question }}"),
        ({"text": "Q:\\n{ question!r}"}, "{{ question }}"),
        ({"user": "Hi", "system": "Greet {first name}."}, '{{ row["first name"] }}'),
    ],
)
def test_a_column_in_single_braces_is_refused(build, prompt, advice):
    with pytest.raises(JobError) as refusal:
        build({"question": ["a"], "first name": ["b"]}, **prompt)
    assert advice in str(refusal.value)


@pytest.mark.parametrize(
    "text",
    ["\\boxed{answer}", "{other}", '{"answer": 1}', "{% raw %}{answer}{% endraw %}", "{{ q }} {answer}"],
)
def test_other_braces_are_text(build, text):
    (prompt,) = build(pa.table({"q": ["a"], "answer": ["b"]}), text=text)
    assert prompt.text == text.replace("{{ q }}", "a").replace("{% raw %}", "").replace("{% endraw %}", "")


def test_an_empty_template_file_is_refused(build, tmp_path):
    (tmp_path / "user.txt").write_text("\n")
    with pytest.raises(JobError, match="is empty"):
        build({"q": ["a"]}, user_file=str(tmp_path / "user.txt"))
