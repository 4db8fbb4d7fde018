"""Separating an answer from its reasoning with one of vLLM's parsers, called as vLLM's server calls it."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from vllm import SamplingParams

from omni_batch.config import Stage
from omni_batch.config.engine import splits_reasoning

Arguments = dict[str, Any] | None  # a row's own, for the chat template

# Its purpose is to leave the reasoning in the answer.
_NEVER_SPLITS = {"minimax_m2_append_think": "minimax_m2"}


class Reasoning:
    """A parser keeps state and reads the row's template arguments, so each use gets a new one."""

    def __init__(self, renderer: Any, stage: Stage) -> None:
        """Raises ValueError if the parser cannot work with this model."""
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
        from vllm.parser import ParserManager

        name = stage.engine["reasoning_parser"]
        if name in _NEVER_SPLITS:
            raise ValueError(f"{name} does not separate the reasoning. Use {_NEVER_SPLITS[name]}.")
        self._tokenizer, self._model = renderer.tokenizer, renderer.model_config
        self._defaults, self._request_class = stage.prompt.chat_template_kwargs, ChatCompletionRequest
        self._is_special = cache(self._decoding_drops)
        try:
            self._parser_class = ParserManager.get_parser(
                reasoning_parser_name=name,
                is_harmony=self._model.hf_config.model_type == "gpt_oss",
                tokenizer=self._tokenizer,
            )
            self.adjust(SamplingParams(), None)
            self.split("", [], [], None)
        except Exception as error:
            raise ValueError(f"{name} cannot parse the answers of {self._model.model}: {error}") from error

    def adjust(self, params: SamplingParams, arguments: Arguments) -> None:
        """Have the engine give the answer in the form that the parser reads."""
        parser, request = self._parser(arguments)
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

    def inform(self, engine_request: Any, arguments: Arguments) -> None:
        """Structured output begins where reasoning ends, so the engine needs the row's arguments too."""
        if engine_request.sampling_params.structured_outputs:
            parser, request = self._parser(arguments)
            engine_request.reasoning_parser_kwargs = {"chat_template_kwargs": request.chat_template_kwargs}
            engine_request.reasoning_ended = parser.is_reasoning_end(engine_request.prompt_token_ids or [])

    def split(
        self, text: str, token_ids: Sequence[int], prompt_token_ids: Sequence[int], arguments: Arguments
    ) -> tuple[str | None, str]:
        parser, request = self._parser(arguments)
        parser.set_prompt_token_ids(prompt_token_ids)
        reasoning, answer, _ = parser.parse(text, request, model_output_token_ids=token_ids)
        return reasoning, answer or ""

    def _parser(self, arguments: Arguments) -> tuple[Any, Any]:
        arguments = self._defaults | (arguments or {})
        parser = self._parser_class(self._tokenizer, chat_template_kwargs=arguments, model_config=self._model)
        return parser, self._request_class(messages=[], chat_template_kwargs=arguments)

    def _decoding_drops(self, marker: str) -> bool:
        """Some tokenizers count `</think>` among their special tokens, which answers usually leave out."""
        ids, decode = self._tokenizer.encode(marker, add_special_tokens=False), self._tokenizer.decode
        return decode(ids, skip_special_tokens=True) != decode(ids, skip_special_tokens=False)


def reasoning_of(renderer: Any, stage: Stage) -> Reasoning | None:
    wanted = stage.kind.generates and splits_reasoning(stage.engine)
    return Reasoning(renderer, stage) if wanted else None
