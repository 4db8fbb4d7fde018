"""Each family's prompts, pixels and audio features against `LLM.chat`'s."""

import base64
import json

import pytest
from vllm.multimodal.inputs import nested_tensors_equal

from omni_batch.doctor.models import save_tiny_qwen_vl
from omni_batch.errors import RowError
from omni_batch.media.identity import with_content
from omni_batch.records import Media, Prompt
from tests import families
from tests.reference import encoded, movie, opened, photos, tone
from tests.rendering import Ours, PromptsOfLLM

pytestmark = pytest.mark.release

MISTRAL = {"tokenizer_mode": "mistral", "config_format": "mistral"}
WITH_SOUND = {"mm_processor_kwargs": {"use_audio_in_video": True}}
FILES = {
    "cat": ("image", "png", encoded(opened(photos()["cat"]).resize((90, 60)))),
    "rocket": ("image", "png", encoded(opened(photos()["rocket"]).resize((40, 70)))),
    "tone": ("audio", "wav", tone(1.5)),
    "long tone": ("audio", "wav", tone(9)),
    "movie": ("video", "mp4", movie(seconds=6)),
}


def save_qwen_vl_with_few_frames(folder):
    save_tiny_qwen_vl(folder)
    config = json.loads((folder / "processor_config.json").read_text())
    config["video_processor"]["max_frames"] = 6
    (folder / "processor_config.json").write_text(json.dumps(config))
    return str(folder)


FAMILIES = {
    "qwen3-vl": (save_qwen_vl_with_few_frames, {}, [["cat", "rocket"], ["movie", "cat"]]),
    "qwen3-omni": (families.save_qwen3_omni, {}, [["cat", "tone", "movie"], ["long tone"]]),
    "qwen3-omni-with-sound": (families.save_qwen3_omni, WITH_SOUND, [["movie"], ["cat", "movie"]]),
    "gemma3": (families.save_gemma3, {}, [["cat"], ["rocket", "cat"]]),
    "pixtral": (families.save_pixtral, MISTRAL, [["cat"], ["rocket", "cat"]]),
    "voxtral": (families.save_voxtral, MISTRAL, [["tone"], ["long tone", "tone"]]),
    "mixture-of-experts": (families.save_mixture_of_experts, {}, []),
    "hybrid": (families.save_hybrid, {}, []),
}


def turns(parts):
    earlier = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]
    return [*earlier, {"role": "user", "content": [*parts, {"type": "text", "text": "What is this?"}]}]


def our_prompt(names):
    media = tuple(with_content(Media(FILES[name][0]), FILES[name][2]) for name in names)
    return Prompt(messages=turns({"type": each.modality} for each in media), media=media)


def their_part(name):
    modality, format, content = FILES[name]
    data = base64.b64encode(content).decode()
    if modality == "audio":
        return {"type": "input_audio", "input_audio": {"data": data, "format": format}}
    return {"type": f"{modality}_url", f"{modality}_url": {"url": f"data:{modality}/{format};base64,{data}"}}


def tensors(prompt):
    items = sorted(prompt.get("mm_kwargs", {}).items())
    return [[sorted(item.get_data().items()) for item in each] for _, each in items]


@pytest.mark.parametrize("family", FAMILIES)
def test_prompts_equal_llm_chats(family, tmp_path):
    save, engine, rows = FAMILIES[family]
    model = save(tmp_path)
    ours, theirs = Ours(model, engine), PromptsOfLLM(model, mm_processor_cache_gb=0, **engine)

    for names in [[], *rows]:
        (request,) = ours.render(our_prompt(names))
        (expected,) = theirs.chat(
            turns(map(their_part, names)),
            use_tqdm=False,
            mm_processor_kwargs=engine.get("mm_processor_kwargs") if "movie" in names else None,
        )

        assert not isinstance(request, RowError), request
        (found,) = request.pieces
        assert found["prompt_token_ids"] == expected["prompt_token_ids"]
        assert found.get("mm_placeholders") == expected.get("mm_placeholders")
        for our_items, their_items in zip(tensors(found), tensors(expected), strict=True):
            for our_item, their_item in zip(our_items, their_items, strict=True):
                for (key, value), (_, other) in zip(our_item, their_item, strict=True):
                    assert nested_tensors_equal(value, other), (names, key)


@pytest.mark.parametrize("family", [name for name, (_, _, rows) in FAMILIES.items() if rows])
def test_an_item_with_no_placeholder_is_an_error(family, tmp_path):
    save, engine, rows = FAMILIES[family]
    raw = Prompt(text="No placeholder.", media=our_prompt(rows[0]).media)
    (outcome,) = Ours(save(tmp_path), engine).render(raw)
    assert isinstance(outcome, RowError) and outcome.stage == "render" and "place" in outcome.message
