"""Transcription prompts: the model's own, one for each piece of a clip too long for it."""

import inspect
import re
from dataclasses import dataclass
from typing import Any

from vllm.config import ModelConfig
from vllm.config.speech_to_text import SpeechToTextParams
from vllm.inputs import split_enc_dec_input
from vllm.model_executor.model_loader import get_model_cls
from vllm.model_executor.models import supports_transcription
from vllm.multimodal.audio import split_audio
from vllm.renderers.inputs.preprocess import extract_target_prompt, parse_model_prompt

from omni_batch.config import Limits
from omni_batch.engine.media_checks import check_placeholders
from omni_batch.errors import RowError
from omni_batch.media.decode import Reserve, decode_audio, unlimited
from omni_batch.records import Prompt

# Chinese and Japanese characters and punctuation, which are written with no spaces between them.
_UNSPACED = re.compile("[\u3000-\u30ff\u3400-\u9fff\uff00-\uff9f]")


@dataclass(frozen=True, slots=True)
class LanguageSlot:
    """The place in a prompt whose token the model must choose first, and the tokens to choose from."""

    position: int
    token_ids: list[int]


class Transcriber:
    def __init__(self, renderer: Any, language: str | None) -> None:
        self._renderer, self._model = renderer, renderer.model_config
        self._class = get_model_cls(self._model)
        if not supports_transcription(self._class):
            raise ValueError(f"{self._model.model} does not transcribe by itself. Ask it with prompt.user.")
        self._config = self._class.get_speech_to_text_config(self._model, "transcribe")
        self._candidates: list[int] = []
        self._english_only = self._model.try_get_generation_config().get("is_multilingual") is False
        if self._english_only and language not in (None, "en"):
            raise ValueError(f"{self._model.model} transcribes only English, and language is {language!r}.")
        if self._english_only:
            language = "en"
        elif language is None and self._class.supports_explicit_language_detection:
            self._candidates = self._class.get_language_token_ids(renderer.tokenizer)
            language = "en"  # holds the place
        self._language = self._class.validate_language(language)

    def render(
        self, prompt: Prompt, extras: dict[str, Any], limits: Limits, reserve: Reserve = unlimited
    ) -> list[dict[str, Any]]:
        if not prompt.media:
            raise RowError("validate", "the row has no audio to transcribe")
        config, pieces = self._config, []
        for media in prompt.media:
            samples, _ = decode_audio(media, int(config.sample_rate), limits, reserve)
            clips = [samples]
            if config.allow_audio_chunking:
                clips = split_audio(
                    samples,
                    int(config.sample_rate),
                    config.max_audio_clip_s,
                    config.overlap_chunk_second,
                    config.min_energy_split_window_size,
                )
            for index, clip in enumerate(clips):
                raw = self._class.get_generation_prompt(
                    SpeechToTextParams(clip, config, self._model, self._language)
                )
                if self._english_only:  # vLLM writes tokens that these models were never trained on
                    decoder = raw["decoder_prompt"]
                    decoder["prompt"] = decoder["prompt"].replace("<|en|><|transcribe|>", "")
                parsed = parse_model_prompt(self._model, raw)
                target = extract_target_prompt(self._model, parsed)
                target.update(extras, multi_modal_uuids={"audio": [f"{media.digest}-{index}"]})
                pieces += self._renderer.render_cmpl([parsed], skip_mm_cache=True)
                check_placeholders(pieces[-1], {"audio": [clip]})
        return pieces

    def language_slot(self, piece: dict[str, Any]) -> LanguageSlot | None:
        _, decoder = split_enc_dec_input(piece)
        for position, token in enumerate(decoder["prompt_token_ids"]):
            if token in self._candidates:
                return LanguageSlot(position, self._candidates)
        return None


def transcript(model: ModelConfig, texts: list[str]) -> str:
    """The pieces' answers as one text."""
    clean = get_model_cls(model).post_process_output
    arguments = [model] if "model_config" in inspect.signature(clean).parameters else []  # not in vLLM 0.32
    joined = ""
    for text in filter(None, (clean(each, *arguments).strip() for each in texts)):
        is_spaced = joined and not _UNSPACED.search(joined[-1] + text[0])
        joined += " " + text if is_spaced else text
    return joined


def with_decoder_tokens(piece: dict[str, Any], tokens: list[int]) -> dict[str, Any]:
    decoder = {key: value for key, value in piece["decoder_prompt"].items() if key != "prompt"}
    return {**piece, "decoder_prompt": {**decoder, "prompt_token_ids": tokens}}
