"""The omni layers used directly from Python, with no engine."""

import asyncio
import os
from unittest import mock

import numpy as np
import pytest
import torch
from vllm import EngineArgs, SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest
from vllm.renderers import ChatParams
from vllm.renderers.hf import HfRenderer
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from omni_batch.omni import OmniProcessor, additional_information, omni_renderer
from tests.models import SPEECH, VISION
from tests.reference import opened, photos

pytestmark = pytest.mark.release

PAYLOADS = {
    "additional_information": {
        "voice": torch.arange(6.0).view(2, 3).bfloat16(),
        "tags": ["a", 1],
        "rate": 0.5,
    },
    "model_intermediate_buffer": {"step": 3},
    "negative_prompt": "blurry",
    "negative_prompt_embeds": torch.ones(1, 2),
    "cache_salt": "tenant",
}


def build(model, **arguments):
    # Making a config for a CPU sets LD_PRELOAD and more, which later tests' workers would inherit.
    with mock.patch.dict(os.environ):
        return omni_renderer(EngineArgs(model, enforce_eager=True, **arguments).create_engine_config())


@pytest.fixture(scope="module")
def text(tiny_model):
    return build(tiny_model, enable_prompt_embeds=True)


@pytest.fixture(scope="module")
def vision():
    arguments = {"enable_lora": True, "enable_tower_connector_lora": True, "mm_processor_cache_gb": 0}
    return build(VISION, mm_processor_kwargs={"do_image_splitting": False}, **arguments)


def request(renderer, rendered, params=None, **arguments):
    processor = OmniProcessor(renderer.config, renderer)
    return processor.process_inputs("id", rendered, params or SamplingParams(), ("generate",), **arguments)


def test_it_extends_the_renderer_that_vllm_picks(text):
    assert isinstance(text, HfRenderer)


@pytest.mark.parametrize("how", ["chat", "chat_async", "cmpl", "cmpl_async"])
def test_omni_keys_survive_every_way_of_rendering(text, how):
    if how.startswith("chat"):
        params = ChatParams(chat_template_kwargs={"tokenize": False})
        result = getattr(text, f"render_{how}")(
            [[{"role": "user", "content": "Hi"}]], params, prompt_extras=PAYLOADS
        )
    else:
        result = getattr(text, f"render_{how}")([{"prompt": "Hi", **PAYLOADS}])
    result = asyncio.run(result) if how.endswith("async") else result
    (rendered,) = result[1] if how.startswith("chat") else result

    assert all(rendered[key] is value for key, value in PAYLOADS.items())
    assert "Hi" in rendered["prompt"]
    assert rendered["prompt_token_ids"].count(text.tokenizer.bos_token_id) == 1


def test_payloads_reach_the_decoder_of_an_encoder_decoder_model():
    renderer = build(SPEECH)
    encoder = {"prompt": "", "multi_modal_data": {"audio": (np.zeros(1600, np.float32), 16_000)}, **PAYLOADS}
    prompt = {"encoder_prompt": encoder, "decoder_prompt": {"prompt": "<|startoftranscript|>"}}

    made = request(renderer, renderer.render_cmpl([prompt])[0])

    assert additional_information(made.sampling_params)["rate"] == 0.5
    assert made.cache_salt == "tenant"


@pytest.mark.parametrize("arguments", [{"do_resize": True}, {}])
def test_processor_arguments_alone_go_through_the_multimodal_processor(vision, arguments):
    plain, with_arguments = vision.render_cmpl(
        [{"prompt": "Hi"}, {"prompt": "Hi", "mm_processor_kwargs": arguments}]
    )
    assert (plain["type"], with_arguments["type"]) == ("token", "multimodal")
    assert plain["prompt_token_ids"] == with_arguments["prompt_token_ids"]


def test_payloads_cross_vllms_process_border_intact(text):
    embeds = torch.randn(3, 128)
    params = SamplingParams(max_tokens=None, extra_args={"own": 1})
    made = request(text, text.render_cmpl([{"prompt_embeds": embeds, **PAYLOADS}])[0], params, priority=3)

    arrived = MsgpackDecoder(EngineCoreRequest).decode(MsgpackEncoder().encode(made))

    information, sent = additional_information(arrived.sampling_params), PAYLOADS["additional_information"]
    assert information["voice"].dtype == torch.bfloat16 and information["voice"].equal(sent["voice"])
    assert (information["tags"], arrived.sampling_params.extra_args["negative_prompt"]) == (
        ["a", 1],
        "blurry",
    )
    assert arrived.prompt_embeds.equal(embeds.to(text.model_config.dtype))
    assert (arrived.priority, arrived.cache_salt, arrived.sampling_params.max_tokens) == (
        3,
        "tenant",
        512 - 3,
    )
    assert (params.max_tokens, params.extra_args) == (None, {"own": 1})


def test_media_come_in_prompt_order_under_ids_that_differ_by_adapter(vision):
    images = [opened(photos()[name]) for name in ("cat", "coffee")]
    prompt = {
        "prompt": "<image><image>",
        "multi_modal_data": {"image": images},
        "multi_modal_uuids": {"image": ["c", "a"]},
    }
    (rendered,) = vision.render_cmpl([prompt])

    plain = request(vision, rendered)
    adapted = request(vision, rendered, lora_request=LoRARequest("tuned", 1, "anywhere"))

    assert [item.identifier.removeprefix("uuid:") for item in plain.mm_features] == ["c", "a"]
    for own, shared in zip(adapted.mm_features, plain.mm_features, strict=True):
        assert own.identifier != shared.identifier and own.mm_hash == shared.mm_hash


def test_vllms_checks_run_and_raw_prompts_are_refused(text):
    with pytest.raises(VLLMValidationError, match="out of vocabulary"):
        request(text, text.render_cmpl([{"prompt_token_ids": [10**6]}])[0])
    with pytest.raises(TypeError, match="rendered prompt"):
        request(text, {"prompt": "Hi"})
