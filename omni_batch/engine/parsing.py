"""An answer's reasoning and tool calls, from vLLM's parsers, called as vLLM's server calls them."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, Self

from blake3 import blake3
from vllm import SamplingParams

from omni_batch.config import Stage
from omni_batch.config.engine import splits_reasoning
from omni_batch.prompts.openai import as_function_tool
from omni_batch.records import Prompt

# Its purpose is to leave the reasoning in the answer.
_NEVER_SPLITS = {"minimax_m2_append_think": "minimax_m2"}
_RANDOM_ID = "chatcmpl-tool-"  # other ids have a form that the model's template insists on


class Chat(NamedTuple):
    """What the parsers read of a row."""

    arguments: dict[str, Any] | None = None  # its own, for the chat template
    tools: list[dict[str, Any]] | None = None
    tool_use: dict[str, Any] | None = None
    earlier_calls: int = 0  # some models number their calls

    @classmethod
    def of(cls, prompt: Prompt) -> Self:
        calls = sum(len(each.get("tool_calls", ())) for each in prompt.messages or ()) if prompt.tools else 0
        return cls(prompt.chat_template_kwargs, prompt.tools, prompt.tool_use, calls)

    @property
    def names_a_function(self) -> bool:
        return isinstance((self.tool_use or {}).get("tool_choice"), dict)


class Parsed(NamedTuple):
    reasoning: str | None
    text: str
    tool_calls: list[dict[str, Any]]


class Parser:
    """vLLM's parsers keep state and read the row's settings, so each use gets a new one."""

    def __init__(self, renderer: Any, stage: Stage) -> None:
        """Raises ValueError if a parser cannot work with this model."""
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
        from vllm.parser import ParserManager

        reasoning, tools = (stage.engine.get(key) or None for key in ("reasoning_parser", "tool_call_parser"))
        if reasoning in _NEVER_SPLITS:
            raise ValueError(f"{reasoning} does not separate the reasoning. Use {_NEVER_SPLITS[reasoning]}.")
        self._splits_reasoning, self._reads_calls = bool(reasoning), bool(tools)
        self._tokenizer, self._model = renderer.tokenizer, renderer.model_config
        self._defaults, self._request_class = stage.prompt.chat_template_kwargs, ChatCompletionRequest
        self._is_special = cache(self._decoding_drops)
        try:
            self._parser_class = ParserManager.get_parser(
                tool_parser_name=tools,
                reasoning_parser_name=reasoning,
                enable_auto_tools=self._reads_calls,
                is_harmony=self._model.hf_config.model_type == "gpt_oss",
                tokenizer=self._tokenizer,
            )
            chat = Chat(tools=stage.prompt.tools)
            self.adjust(SamplingParams(), chat)
            self.parse("", [], [], chat)
        except Exception as error:
            names = " with ".join(map(str, filter(None, (reasoning, tools))))
            raise ValueError(f"{names} cannot parse the answers of {self._model.model}: {error}") from error

    def adjust(self, params: SamplingParams, chat: Chat) -> None:
        """Have the engine give the answer in the form that the parser reads, and any call that is forced."""
        if not (self._splits_reasoning or chat.tools):
            return
        parser, request = self._parser(chat)
        request.structured_outputs = params.structured_outputs
        request = parser.adjust_request(request)
        params.structured_outputs = request.structured_outputs
        markers = (
            getattr(parser.reasoning_parser, f"reasoning_{side}_str", None) for side in ("start", "end")
        )
        has_special_markers = any(map(self._is_special, filter(None, markers)))
        for option in ("skip_special_tokens", "spaces_between_special_tokens"):
            if has_special_markers or getattr(request, option) is False:
                setattr(params, option, False)

    def inform(self, engine_request: Any, chat: Chat) -> None:
        """Structured output begins where reasoning ends, so the engine needs the row's arguments too."""
        if self._splits_reasoning and engine_request.sampling_params.structured_outputs:
            parser, request = self._parser(chat)
            engine_request.reasoning_parser_kwargs = {"chat_template_kwargs": request.chat_template_kwargs}
            engine_request.reasoning_ended = parser.is_reasoning_end(engine_request.prompt_token_ids or [])

    def parse(
        self, text: str, token_ids: Sequence[int], prompt_token_ids: Sequence[int], chat: Chat
    ) -> Parsed:
        if not (self._splits_reasoning or chat.tools):
            return Parsed(None, text, [])
        parser, request = self._parser(chat)
        if request.tools:  # some parsers note on the request how they have constrained the answer
            request = self._parser(chat)[0].adjust_request(request)
        parser.set_prompt_token_ids(prompt_token_ids)
        reasoning, answer, calls = parser.parse(
            text, request, enable_auto_tools=self._reads_calls, model_output_token_ids=token_ids
        )
        if request.tools and not (reasoning or answer or calls):  # a forced call that was cut off
            answer = text
        calls = (calls or [])[: 1 if request.parallel_tool_calls is False else None]
        origin = f"{prompt_token_ids}{token_ids}" if calls else ""
        return Parsed(reasoning, answer or "", [_call(each, f"{origin}{n}") for n, each in enumerate(calls)])

    def _parser(self, chat: Chat) -> tuple[Any, Any]:
        arguments = self._defaults | (chat.arguments or {})
        request = self._request_class(messages=[], chat_template_kwargs=arguments, **self._tools(chat))
        if chat.earlier_calls:
            request.messages = [{"role": "assistant", "tool_calls": [{}] * chat.earlier_calls}]
        parser = self._parser_class(
            self._tokenizer, request.tools, chat_template_kwargs=arguments, model_config=self._model
        )
        return parser, request

    def _tools(self, chat: Chat) -> dict[str, Any]:
        if not (self._reads_calls and chat.tools):
            return {}
        return {"tools": list(map(as_function_tool, chat.tools)), **(chat.tool_use or {})}

    def _decoding_drops(self, marker: str) -> bool:
        """Some tokenizers count `</think>` among their special tokens, which answers usually leave out."""
        ids, decode = self._tokenizer.encode(marker, add_special_tokens=False), self._tokenizer.decode
        return decode(ids, skip_special_tokens=True) != decode(ids, skip_special_tokens=False)


def parser_of(renderer: Any, stage: Stage) -> Parser | None:
    wanted = stage.kind.calls_tools or (stage.kind.generates and splits_reasoning(stage.engine))
    return Parser(renderer, stage) if wanted else None


def _call(call: Any, origin: str) -> dict[str, Any]:
    """A random id gives way to a hash of `origin`, so that a greedy job gives the same rows again."""
    is_random = not call.id or call.id.startswith(_RANDOM_ID)
    name = f"call_{blake3(origin.encode()).hexdigest(12)}" if is_random else call.id
    return {"id": name, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
