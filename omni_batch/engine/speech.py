"""Transcription prompts: the model's own, for a clip or for one piece of a clip that is too long for it."""

import inspect
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from vllm.config import ModelConfig
from vllm.config.speech_to_text import SpeechToTextParams
from vllm.inputs import split_enc_dec_input
from vllm.model_executor.model_loader import get_model_cls
from vllm.model_executor.models import supports_transcription
from vllm.multimodal.audio import split_audio
from vllm.renderers.inputs.preprocess import extract_target_prompt, parse_model_prompt

from omni_batch.backend.messages import ClipPiece
from omni_batch.config import Limits
from omni_batch.engine import timestamps
from omni_batch.engine.media import MediaLoader
from omni_batch.engine.media_checks import check_placeholders
from omni_batch.errors import RowError
from omni_batch.media.allowance import Allowance
from omni_batch.media.decode import decode_audio
from omni_batch.records import Media, Prompt, Speech


@dataclass(frozen=True, slots=True)
class LanguageSlot:
    """The place in a prompt whose token the model must choose first, and the tokens to choose from."""

    position: int
    token_ids: list[int]

    def question(self, rendered: dict[str, Any]) -> dict[str, Any]:
        """The prompt up to the slot."""
        return _with_tokens(rendered, rendered["decoder_prompt"]["prompt_token_ids"][: self.position])

    def filled(self, rendered: dict[str, Any], token: int) -> dict[str, Any]:
        tokens = list(rendered["decoder_prompt"]["prompt_token_ids"])
        tokens[self.position] = token
        return _with_tokens(rendered, tokens)


class Transcriber:
    def __init__(
        self, renderer: Any, language: str | None, has_timestamps: bool, allowance: Allowance | None = None
    ) -> None:
        self._has_timestamps = has_timestamps
        if has_timestamps:
            timestamps.check_has_timestamps(renderer.tokenizer)
        self._loader = MediaLoader(renderer, allowance)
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
        self._decoded: tuple[str | None, np.ndarray] | None = None  # the latest clip, by its digest

    def split(self, prompt: Prompt, limits: Limits) -> list[ClipPiece]:
        """The row's clips, cut at quiet moments."""
        if not prompt.media:
            raise RowError("validate", "the row has no audio to transcribe")
        config, pieces = self._config, []
        for index, media in enumerate(prompt.media):
            parts = [samples := self._samples(media, limits)]
            if config.allow_audio_chunking:
                parts = split_audio(
                    samples,
                    int(config.sample_rate),
                    config.max_audio_clip_s,
                    config.overlap_chunk_second,
                    config.min_energy_split_window_size,
                )
            pieces += [ClipPiece(index, *span) for span in pairwise(accumulate(map(len, parts), initial=0))]
        return pieces

    def render(
        self, prompt: Prompt, piece: ClipPiece, extras: dict[str, Any], limits: Limits
    ) -> dict[str, Any]:
        media = prompt.media[piece.clip]
        samples = self._samples(media, limits)[piece.start : piece.stop]
        speech = prompt.speech or Speech()
        if speech.translates and self._english_only:
            raise RowError("validate", f"{self._model.model} knows only English, and does not translate.")
        params = SpeechToTextParams(
            samples,
            self._config,
            self._model,
            self._language,
            hotwords=speech.hotwords,
            task_type="translate" if speech.translates else "transcribe",
            request_prompt=speech.hint,
            to_language=speech.to_language and self._class.validate_language(speech.to_language),
        )
        raw = self._class.get_generation_prompt(params)
        if self._english_only:  # vLLM writes tokens that these models were never trained on
            decoder = raw["decoder_prompt"]
            decoder["prompt"] = decoder["prompt"].replace("<|en|><|transcribe|>", "")
        if self._has_timestamps:
            decoder = raw["decoder_prompt"]
            decoder["prompt"] = decoder["prompt"].replace(timestamps.WITHOUT, timestamps.FIRST)
        parsed = parse_model_prompt(self._model, raw)
        target = extract_target_prompt(self._model, parsed)
        target.update(extras, multi_modal_uuids={"audio": [f"{media.digest}-{piece.start}"]})
        (rendered,) = self._renderer.render_cmpl([parsed], skip_mm_cache=True)
        check_placeholders(rendered, {"audio": [samples]})
        if piece.language_token is not None and (slot := self.language_slot(rendered)):
            return slot.filled(rendered, piece.language_token)
        return rendered

    def times(self, prompt: Prompt, piece: ClipPiece) -> tuple[float, float]:
        """Where the piece lies in its recording, in seconds."""
        excerpt, rate = prompt.media[piece.clip].excerpt, self._config.sample_rate
        offset = excerpt.start if excerpt else 0
        return offset + piece.start / rate, offset + piece.stop / rate

    def language_slot(self, rendered: dict[str, Any]) -> LanguageSlot | None:
        _, decoder = split_enc_dec_input(rendered)
        for position, token in enumerate(decoder["prompt_token_ids"]):
            if token in self._candidates:
                return LanguageSlot(position, self._candidates)
        return None

    def forget(self) -> None:
        self._decoded = None
        self._loader.forget()

    def _samples(self, media: Media, limits: Limits) -> np.ndarray:
        """A clip's pieces come one after another, so it is decoded once for each batch of them."""
        if self._decoded is None or self._decoded[0] != media.digest:
            self.forget()
            samples, _ = decode_audio(media, int(self._config.sample_rate), limits, self._loader.reserve)
            self._decoded = media.digest, samples
        return self._decoded[1]


def transcript(model: ModelConfig, text: str) -> str:
    """The answer without the marks that the model puts around it."""
    clean = get_model_cls(model).post_process_output
    arguments = [model] if "model_config" in inspect.signature(clean).parameters else []  # not in vLLM 0.32
    return clean(text, *arguments).strip()


def _with_tokens(rendered: dict[str, Any], tokens: list[int]) -> dict[str, Any]:
    decoder = {key: value for key, value in rendered["decoder_prompt"].items() if key != "prompt"}
    return {**rendered, "decoder_prompt": {**decoder, "prompt_token_ids": tokens}}
