"""Every reasoning parser that vLLM registers, on an answer in its model's format."""

import re
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
from openai_harmony import HarmonyEncodingName, load_harmony_encoding
from transformers import AutoTokenizer
from vllm import SamplingParams
from vllm.reasoning import ReasoningParserManager

from omni_batch.config import Stage
from omni_batch.doctor.models import byte_tokenizer
from omni_batch.engine.parsing import Chat, Parser
from tests.models import TEXT

pytestmark = pytest.mark.release

THINK = "<think>Hmm.</think>Yes."
MUSE = " to=self<|message|>Hmm.<|eom|><|start|>assistant to=user<|message|>Yes."
COHERE = "<|START_THINKING|>Hmm.<|END_THINKING|><|START_{0}|>Yes.<|END_{0}|>"
ANSWERS = {
    "cohere_command3": COHERE.format("RESPONSE"),
    "cohere_command4": COHERE.format("TEXT"),
    "ergo": "<ctrl1>Hmm.<ctrl2>Yes.",
    "gemma4": "<|channel>thought\nHmm.<channel|>Yes.",
    "granite": "Here is my thought process:Hmm.Here is my response:Yes.",
    "hunyuan_a13b": "<think>\nHmm.\n</think>\n<answer>\nYes.\n</answer>",
    "inkling": "<|content_thinking|>Hmm.<|end_message|><|message_model|><|content_text|>Yes.<|end_message|>",
    "k2_horizon": "<ifm|think>Hmm.</ifm|think>Yes.",
    "kimi_k3": "Hmm.<|close|>think<|sep|><|open|>response<|sep|>Yes.<|close|>response<|sep|>",
    "minimax_m3": "<mm:think>Hmm.</mm:think>Yes.",
    "mistral": "[THINK]Hmm.[/THINK]Yes.",
    "muse": MUSE,
    "muse_glimmer": MUSE,
    "musespark": MUSE,
    "openai_gptoss": (
        "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.<|return|>"
    ),
    "plamo3": "<|plamo:begin_think:plamo|>Hmm.<|plamo:end_think:plamo|>Yes.",
    "ripple": "<think>\nHmm.</think>\nYes.",
    "seed_oss": "<seed:think>Hmm.</seed:think>Yes.",
    "step3": "Hmm.</think>Yes.",  # its template opens the reasoning
}
THINKING = {"enable_thinking": True, "thinking": True, "reasoning_effort": "high"}
REFUSED = {"minimax_m2_append_think"}
REFUSED |= {"beam", "hf"}  # which need a response template in the tokenizer's configuration
REFUSED |= set() if find_spec("cohere_melody") else {"cohere_command3", "cohere_command4"}


def reasoning(name, tokenizer, model_type="llama", **engine):
    config = SimpleNamespace(model_type=model_type)
    model = SimpleNamespace(model="the-model", hf_config=config, hf_text_config=config, hf_overrides={})
    stage = Stage(model={"name": "any"}, engine={"reasoning_parser": name, **engine}, prompt={"user": "any"})
    return Parser(SimpleNamespace(tokenizer=tokenizer, model_config=model), stage)


def split(parser, tokenizer, answer, arguments):
    """The answer goes through the tokenizer, as it does on its way out of the engine."""
    params = SamplingParams()
    parser.adjust(params, Chat(arguments))
    ids = tokenizer.encode(answer, add_special_tokens=False)
    text = tokenizer.decode(ids, skip_special_tokens=params.skip_special_tokens)
    return tuple(each and each.strip() for each in parser.parse(text, ids, [], Chat(arguments))[:2])


def tokenizer_for(name, answer, special):
    markers = [*re.findall(r"<[^<>]+>|\[/?THINK\]", answer), "[TOOL_CALLS]", "<assistant>"]
    if name in ("olmo3", "hunyuan_a13b"):  # whose markers are ordinary text
        return AutoTokenizer.from_pretrained(TEXT)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(markers, special_tokens=special)
    return tokenizer


@pytest.mark.parametrize("special", [False, True], ids=["plain-markers", "special-markers"])
@pytest.mark.parametrize("name", sorted(set(ReasoningParserManager.list_registered()) - {"openai_gptoss"}))
def test_each_parser_splits_its_models_answer_or_is_refused(name, special):
    answer = ANSWERS.get(name, THINK)
    tokenizer = tokenizer_for(name, answer, special)
    if name in REFUSED:
        with pytest.raises(ValueError, match=name):
            reasoning(name, tokenizer)
    else:
        assert split(reasoning(name, tokenizer), tokenizer, answer, THINKING) == ("Hmm.", "Yes.")


def test_gpt_oss_is_split_by_its_channels():
    harmony = load_harmony_encoding(HarmonyEncodingName.HARMONY_GPT_OSS)
    parser = reasoning("openai_gptoss", byte_tokenizer(), "gpt_oss")
    ids = harmony.encode(ANSWERS["openai_gptoss"], allowed_special="all")

    assert parser.parse("analysisHmm.assistantfinalYes.", ids, [], Chat())[:2] == ("Hmm.", "Yes.")
    assert parser.parse("analysisHmm.", ids[:6], [], Chat())[:2] == ("Hmm.", "")


@pytest.mark.parametrize(("name", "model_type"), [("openai_gptoss", "llama"), ("deepseek_r1", "gpt_oss")])
def test_a_parser_for_another_kind_of_model_is_refused(name, model_type):
    with pytest.raises(ValueError, match="cannot parse the answers of the-model"):
        reasoning(name, byte_tokenizer("<think>", "</think>"), model_type)


def test_the_rows_own_template_arguments_reach_the_parser():
    tokenizer = byte_tokenizer("<think>", "</think>")
    parser = reasoning("qwen3", tokenizer)
    assert split(parser, tokenizer, "Yes.", {"enable_thinking": False}) == (None, "Yes.")
    assert split(parser, tokenizer, "Hmm.", None) == ("Hmm.", "")


def test_tool_calls_are_parsed_after_the_reasoning_and_can_be_forced():
    tokenizer = byte_tokenizer("<think>", "</think>")
    parser, params = reasoning("qwen3", tokenizer, tool_call_parser="hermes"), SamplingParams()
    chat = Chat(tools=[{"name": "f", "parameters": {"type": "object"}}])
    answer = "<think>Hmm.</think>" + '<tool_call>{"name": "f", "arguments": {"n": 1}}</tool_call>' * 2
    thought, text, (first, second) = parser.parse(answer, [], [], chat)
    assert (thought, text, first["function"]) == ("Hmm.", "", {"name": "f", "arguments": '{"n": 1}'})
    assert first["id"] != second["id"]
    only_one = chat._replace(tool_use={"parallel_tool_calls": False})
    assert parser.parse(answer, [], [], only_one).tool_calls == [first]
    assert not parser.parse(answer, [], [], chat._replace(tool_use={"tool_choice": "none"})).tool_calls
    parser.adjust(params, chat._replace(tool_use={"tool_choice": "required"}))
    assert params.structured_outputs
