"""From prompts to requests, with real tokenizers and processors and no engine."""

import io
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from huggingface_hub import model_info, snapshot_download
from PIL import Image
from transformers import AutoImageProcessor

from omni_batch.engine import long_text, media
from omni_batch.engine.checks import checked_widths
from omni_batch.engine.speech import transcript
from omni_batch.errors import JobError
from omni_batch.media.identity import with_content
from omni_batch.records import Media, Prompt
from tests.models import SPEECH, TEXT, VISION
from tests.reference import tone
from tests.rendering import Ours

pytestmark = pytest.mark.release

TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
QUESTION = {"role": "user", "content": "Is it raining?"}


def test_a_shared_image_is_decoded_and_processed_once_into_the_references_pixels():
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 401, 3), np.uint8)).save(file, "JPEG")
    reference = AutoImageProcessor.from_pretrained(VISION)
    expected = reference([Image.open(file)], return_tensors="pt")["pixel_values"][0]
    ours = Ours(VISION, {"dtype": "float32", "mm_device_do_normalize": False})
    image = Media("image", file.getvalue(), digest="same")
    turns = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": q}]} for q in "abc"]

    kind = type(reference)
    with (
        mock.patch.object(media, "decode_image", wraps=media.decode_image) as decode,
        mock.patch.object(kind, "preprocess", autospec=True, side_effect=kind.preprocess) as process,
    ):
        requests = ours.render(*(Prompt(messages=[turn], media=(image,)) for turn in turns))

    assert (decode.call_count, process.call_count, len(requests)) == (1, 1, 3)
    for request in requests:
        (item,) = request.pieces[0]["mm_kwargs"]["image"]
        assert torch.equal(item.get_data()["pixel_values"], expected)


def test_what_a_template_leaves_out_is_an_error_that_names_it():
    called = [
        QUESTION,
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "No."},
    ]

    plain, tools, calls = Ours(TEXT).render(
        Prompt(messages=[QUESTION]), Prompt(messages=[QUESTION], tools=[TOOL]), Prompt(messages=called)
    )

    assert plain.pieces
    assert f"the chat template of {TEXT} leaves the tools out" in tools.message
    assert "a tool call of turn 2 (assistant)" in calls.message


@pytest.mark.parametrize(
    ("template", "dropped"),
    [
        ("{% for m in messages %}{{ m.content | trim | upper | tojson }}{% endfor %}", None),
        ("{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}", "turn 1 (system)"),
        ("{{ messages[0].content }}{{ messages[-1].content }}", "turn 2 (user)"),
    ],
)
def test_a_template_may_change_a_turn_but_not_drop_it(tiny_model, template, dropped):
    turns = [{"role": role, "content": ' "Quoted" '} for role in ("system", "user", "assistant", "user")]
    (outcome,) = Ours(tiny_model, chat_template=template).render(Prompt(messages=turns))
    assert f"prompt.chat_template leaves {dropped} out" in outcome.message if dropped else outcome.pieces


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_huge_text_is_cut_early_to_the_same_tokens(side, monkeypatch):
    words = np.random.default_rng(0).choice(["one", "twenty-two", " " * 40, "\u4e09", "\n"], 20_000)
    prompts = [Prompt(text=" ".join(words)), Prompt(messages=[{"role": "user", "content": " ".join(words)}])]
    ours = Ours(TEXT, {"max_model_len": 256}, truncate=side)
    whole = ours.render(*prompts)

    monkeypatch.setattr(long_text, "HUGE_CHARS", 1000)
    cut = ours.render(*prompts)

    assert len(long_text.shortened(prompts[0], ours.renderer.tokenizer, 256, side).text) < 10_000
    for early, late in zip(cut, whole, strict=True):
        assert early.truncated and early.pieces[0]["prompt_token_ids"] == late.pieces[0]["prompt_token_ids"]


def test_a_huge_text_is_refused_without_being_tokenized(tiny_model):
    (error,) = Ours(tiny_model).render(Prompt(text="word " * 4_000_000))
    assert "20,000,000 characters" in error.message and "prompt.truncate" in error.message


def test_a_tokenizer_from_another_repository_is_not_asked_for_the_models_commit():
    ours = Ours(TEXT, {"tokenizer": VISION}, revision=model_info(TEXT).sha)
    assert "<image>" in ours.renderer.tokenizer.get_vocab()
    assert ours.renderer.model_config.tokenizer_revision != ours.renderer.model_config.revision


def test_a_text_encoder_decoder_model_is_refused_before_its_weights_load():
    ours = Ours("google/flan-t5-small")
    with pytest.raises(JobError, match="text encoder-decoder"):
        checked_widths(ours.renderer, ours.settings)


def test_english_only_whisper_gets_no_language_or_task_token(tmp_path):
    for file in Path(snapshot_download(SPEECH, allow_patterns=["*.json", "*.txt"])).glob("*.[jt][sx]*"):
        shutil.copy(file, tmp_path)
    config = tmp_path / "generation_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"is_multilingual": False}))
    ours = Ours(str(tmp_path), messages=None, audio="any")

    (request,) = ours.render(Prompt(media=(with_content(Media("audio"), tone(1)),)))

    tokens = ours.renderer.tokenizer.convert_ids_to_tokens(
        request.pieces[0]["decoder_prompt"]["prompt_token_ids"]
    )
    assert tokens == ["<|startoftranscript|>", "<|notimestamps|>"] and request.language is None
    assert transcript(ours.renderer.model_config, " One.") == "One."
