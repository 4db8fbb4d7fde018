"""In a render process: a `Prompt` to what the engine takes, with its media decoded and processed."""

import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import cv2
import msgspec
import torch
from msgspec import field
from vllm.config import ModelConfig
from vllm.inputs import split_enc_dec_input
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.renderers import ChatParams
from vllm.renderers.inputs.preprocess import parse_model_prompt
from vllm.utils.jsontree import json_iter_leaves
from vllm.utils.mistral import is_mistral_tokenizer
from vllm.utils.torch_utils import set_default_torch_num_threads

from omni_batch.backend.messages import ClipPiece, StageSettings, Work
from omni_batch.config.engine import whole_number
from omni_batch.engine.likelihood import Likelihood, Scored
from omni_batch.engine.long_text import shortened
from omni_batch.engine.loss_mask import as_written
from omni_batch.engine.media import MediaLoader
from omni_batch.engine.media_checks import ClipCheck, check_placeholders
from omni_batch.engine.parameters import has_labels
from omni_batch.engine.parsing import Chat
from omni_batch.engine.pixel_layout import convert_layouts_with_opencv
from omni_batch.engine.short_texts import tokenized_together
from omni_batch.engine.speech import LanguageSlot, Transcriber
from omni_batch.engine.template_check import TemplateCheck
from omni_batch.errors import RowError, suggest
from omni_batch.media.allowance import Allowance
from omni_batch.omni.payload import from_raw_bytes, raw_bytes, to_torch, unpack
from omni_batch.omni.renderer import PAYLOAD_KEYS
from omni_batch.records import Prompt, Speech

MAX_MESSAGE_CHARS = 600  # a processor's error can quote the row's pixels

TENSOR_REDUCERS: dict[type, Callable[[Any], Any]] = {
    torch.Tensor: lambda t: (
        from_raw_bytes,
        (pickle.PickleBuffer(raw_bytes(t).data), tuple(t.shape), t.dtype),
    )
}


class Rendered(msgspec.Struct, gc=False):
    """A rendered row. It has several pieces when two texts are compared, or choices are scored."""

    request_id: int
    identity: str
    sampling: dict[str, Any] | None
    adapter: str | None
    priority: int
    pieces: list[dict[str, Any]] = field(default_factory=list)
    truncated: bool = False
    language: LanguageSlot | None = None  # for the model to fill, before it transcribes
    times: tuple[float, float] = (0, 0)  # of a piece within its recording
    remaining: list[ClipPiece] = field(default_factory=list)  # of a long clip, after this first piece
    scored: Scored | None = None
    chat: Chat = Chat()
    speech: Speech | None = None
    num_bytes: int = 0  # of one sample, without its media
    samples: int = 1
    media_bytes: dict[str, int] = field(default_factory=dict)  # by each item's hash


def _measure(request: Rendered) -> None:
    for piece in request.pieces:
        _, decoder = split_enc_dec_input(piece)
        request.num_bytes += 40 * len(decoder.get("prompt_token_ids") or ())  # each a Python int in a list
        request.num_bytes += sum(len(pickle.dumps(decoder[key])) for key in PAYLOAD_KEYS if key in decoder)
        request.num_bytes += getattr(decoder.get("prompt_embeds"), "nbytes", 0)
        for modality, items in decoder.get("mm_kwargs", {}).items():
            for name, item in zip(decoder["mm_hashes"][modality], items, strict=True):
                leaves = json_iter_leaves(item.get_data())
                request.media_bytes[name] = sum(getattr(leaf, "nbytes", 0) for leaf in leaves)


def one_thread() -> Any:
    """A process that has started OpenMP's threads cannot fork a child that uses torch."""
    return set_default_torch_num_threads(1)


def load_processor(renderer: Any) -> None:
    """Load transformers' processor once, for the engine and for every render process that is forked later.

    vLLM keeps one for each tokenizer object. The renderer's own is a pool for threads, which we have no use
    for, and which transformers would copy whole several times.
    """
    if renderer.mm_processor:
        renderer.mm_processor = MULTIMODAL_REGISTRY.create_processor(renderer.model_config)
        with one_thread(), suppress(Exception):  # some models have none; the engine reports a broken one
            renderer.mm_processor.info.get_hf_processor()


class RowRenderer:
    def __init__(
        self, renderer: Any, context: Callable[[], int] | None = None, allowance: Allowance | None = None
    ) -> None:
        """`context` gives the engine's `max_model_len`, which it may lower as it loads to fit its memory."""
        self._renderer = renderer
        self._context = context or (lambda: renderer.model_config.max_model_len)
        self._model: ModelConfig = renderer.model_config
        self._media, self._allowance = MediaLoader(renderer, allowance), allowance
        self._check_clips = ClipCheck()
        self._tokenized: dict[str, dict[str, Any]] = {}  # for the current batch
        self._template_checks: dict[str | None, TemplateCheck] = {}
        self._likelihoods: dict[str | None, Likelihood] = {}  # by chat template, as those are
        self._transcribers: dict[tuple[str | None, bool], Transcriber] = {}
        # A chat template brings its own start token.
        self._chat_tokenizing = renderer.default_chat_tok_params.with_kwargs(add_special_tokens=False)
        self._template_tokenizes = (
            is_mistral_tokenizer(renderer.tokenizer) or self._model.enable_prompt_embeds
        )

    def use_one_core(self) -> None:
        os.environ["OMP_NUM_THREADS"] = "1"  # vLLM sets torch's threads from this around each media item
        torch.set_num_threads(1)
        cv2.setNumThreads(1)
        if self._renderer.mm_processor:
            convert_layouts_with_opencv()

    def render(self, settings: StageSettings, works: list[Work]) -> Iterator[Rendered | RowError]:
        # Truncation leaves at least half of the context, so it never has to cut these.
        context = self._context() if settings.stage.prompt.truncate else self._model.max_model_len
        self._tokenized = tokenized_together(self._renderer, works, context // 2)
        for request_id, prompt, identity, piece, _ in works:
            adapter = prompt.adapter or settings.stage.model.adapter
            request = Rendered(request_id, identity, prompt.sampling, adapter, prompt.priority)
            if prompt.chat_template_kwargs or prompt.tools:
                request.chat = Chat.of(prompt)
            try:
                if settings.stage.kind.scores_tokens:
                    self._fill_to_score(request, settings, prompt)
                else:
                    self._fill(request, settings, prompt, piece)
                samples = (settings.stage.sampling | (request.sampling or {})).get("n")
                request.samples = whole_number(samples, 1)
                _measure(request)
                yield request
            except RowError as error:
                yield error
            except MemoryError:
                raise
            except Exception as error:  # templates and processors raise anything at all
                yield RowError("render", f"{type(error).__name__}: {error}"[:MAX_MESSAGE_CHARS])
        self._media.forget()
        for transcriber in self._transcribers.values():
            transcriber.forget()

    def chat(self, settings: StageSettings, prompt: Prompt, extras: dict[str, Any], tokenizing: Any) -> Any:
        params = self._chat_params(settings.stage.prompt.chat_template, prompt)
        # skip_mm_cache picks vLLM's cache that keeps whole items here, and assumes nothing of the engine.
        _, (rendered,) = self._renderer.render_chat(
            [prompt.messages], params, tokenizing, prompt_extras=extras, skip_mm_cache=True
        )
        return rendered

    def _chat_params(self, template: str | None, prompt: Prompt) -> ChatParams:
        arguments = {"add_generation_prompt": True, "tokenize": self._template_tokenizes}
        if prompt.tools:
            arguments["tools"] = prompt.tools
        return ChatParams(
            chat_template=template,
            chat_template_kwargs=arguments | (prompt.chat_template_kwargs or {}),
            tool_choice=(prompt.tool_use or {}).get("tool_choice"),
        )

    def _check_template(self, template: str | None, prompt: Prompt) -> None:
        if template not in self._template_checks:
            name = "prompt.chat_template" if template else f"the chat template of {self._model.tokenizer}"
            self._template_checks[template] = TemplateCheck(partial(self._chat_text, template), name)
        self._template_checks[template](prompt)

    def _chat_text(self, template: str | None, prompt: Prompt) -> str:
        _, rendered = self._renderer.render_messages(prompt.messages, self._chat_params(template, prompt))
        return rendered.get("prompt") or self._renderer.tokenizer.decode(rendered["prompt_token_ids"])

    def _fill(
        self, request: Rendered, settings: StageSettings, prompt: Prompt, clip_piece: ClipPiece | None
    ) -> None:
        config, adapters = settings.stage.prompt, settings.stage.model.adapters
        if (name := request.adapter) is not None and name not in adapters:
            raise RowError("validate", f"adapter {name!r} is not in model.adapters.{suggest(name, adapters)}")
        extras = dict(prompt.extras or {})
        if "mm_processor_kwargs" in extras:
            extras["mm_processor_kwargs"] = unpack(extras["mm_processor_kwargs"])
        if prompt.is_speech:
            self._transcription(request, settings, prompt, clip_piece, extras)
            return
        prompt = shortened(prompt, self._renderer.tokenizer, self._model.max_model_len, config.truncate)
        if prompt.media:
            prompt, media = self._media.load(prompt, settings)
            extras |= media
        elif self._model.is_encoder_decoder and self._renderer.mm_processor:
            raise RowError("validate", "this model needs media, and the row has none")
        if prompt.messages is not None:
            self._check_template(config.chat_template, prompt)
        compared = prompt.text_pair is not None and not has_labels(self._model)
        texts = [prompt.text, prompt.text_pair] if compared else [prompt.text]
        for text in texts:
            part = replace(prompt, text=text, text_pair=None) if compared else prompt
            render = partial(self._within_context, request, settings, part)
            request.pieces.append(piece := render(extras))
            if prompt.media:
                check_placeholders(piece, extras["multi_modal_data"])
                self._check_clips(piece, extras, render)

    def _fill_to_score(self, request: Rendered, settings: StageSettings, prompt: Prompt) -> None:
        if prompt.messages is not None and prompt.continuations is None:
            prompt = as_written(prompt)
        self._fill(request, settings, prompt, None)
        if request.remaining:
            raise RowError("render", "a transcript is scored against one clip that the model takes whole")
        if (template := settings.stage.prompt.chat_template) not in self._likelihoods:
            as_text = partial(self._chat_text, template)
            self._likelihoods[template] = Likelihood(self._renderer, as_text, self._context)
        requests = self._likelihoods[template](settings.stage, prompt, request.pieces[0])
        request.pieces, request.scored, request.truncated = requests
        request.sampling = None  # such as an OpenAI body's; nothing is sampled

    def _transcription(
        self, request: Rendered, settings: StageSettings, prompt: Prompt, piece: ClipPiece | None, extras: Any
    ) -> None:
        config = settings.stage.prompt
        request.speech = speech = prompt.speech_options(config.language, config.timestamps)
        if (key := (speech.language, speech.timestamps)) not in self._transcribers:
            self._transcribers[key] = Transcriber(self._renderer, *key, self._allowance)
        transcriber = self._transcribers[key]
        if piece is None:
            piece, *request.remaining = transcriber.split(prompt, settings.limits)
        request.pieces = [transcriber.render(prompt, piece, extras, settings.limits)]
        request.times = transcriber.times(prompt, piece)
        if piece.language_token is None:
            request.language = transcriber.language_slot(request.pieces[0])

    def _within_context(self, request: Rendered, settings: StageSettings, prompt: Prompt, extras: Any) -> Any:
        chat = prompt.messages is not None
        tokenizing = self._chat_tokenizing if chat else self._renderer.default_cmpl_tok_params
        if (side := settings.stage.prompt.truncate) is None:
            return self._piece(settings, prompt, extras, tokenizing)
        room = self._context()
        if settings.stage.kind.generates:
            room -= min((settings.stage.sampling | (prompt.sampling or {})).get("max_tokens") or 1, room // 2)
        piece = self._piece(settings, prompt, extras, replace(tokenizing, max_total_tokens=None))
        if settings.stage.kind.scores_tokens:  # cut later, together with what is scored
            return piece
        _, decoder = split_enc_dec_input(piece)
        if len(decoder["prompt_embeds" if piece["type"] == "embeds" else "prompt_token_ids"]) <= room:
            return piece
        request.truncated = True
        # With no side named, the tokenizer cuts on its own side, and keeps its special tokens.
        side = None if side == self._renderer.tokenizer.truncation_side else side
        cut = replace(tokenizing, truncate_prompt_tokens=room, truncation_side=side)
        piece = self._piece(settings, prompt, extras, cut)
        piece.pop("prompt", None)  # the text before the cut
        return piece

    def _piece(self, settings: StageSettings, prompt: Prompt, extras: dict[str, Any], tokenizing: Any) -> Any:
        if prompt.messages is not None:
            return self.chat(settings, prompt, extras, tokenizing)
        if prompt.text_pair is not None:
            return self._pair(settings, prompt, extras, tokenizing)
        given = {
            "prompt": prompt.text,
            "prompt_token_ids": prompt.token_ids,
            "prompt_embeds": prompt.embeds and to_torch(prompt.embeds),
        }
        raw = {key: value for key, value in given.items() if value is not None}
        if raw.keys() == {"prompt"} and not prompt.media:
            raw = self._tokenized.get(prompt.text or "", raw)
        parsed = parse_model_prompt(self._model, raw | extras)
        return self._renderer.render_cmpl([parsed], tokenizing, skip_mm_cache=True)[0]

    def _pair(self, settings: StageSettings, prompt: Prompt, extras: dict[str, Any], tokenizing: Any) -> Any:
        from vllm.entrypoints.pooling.scoring.utils import compress_token_type_ids

        text, tokens = self._scorer.get_score_prompt(
            prompt.text, prompt.text_pair, tokenizing.get_encode_kwargs(), settings.stage.prompt.chat_template
        )
        types = tokens.pop("token_type_ids", None)
        piece = self._renderer.render_cmpl([tokens | extras | {"prompt": text}], tokenizing)[0]
        return piece | {"second_text_start": compress_token_type_ids(types)} if types else piece

    @cached_property
    def _scorer(self) -> Any:
        from vllm.entrypoints.pooling.scoring.io_processor import CrossEncoderIOProcessor
        from vllm.renderers.chat_utils import ChatTemplateConfig

        return CrossEncoderIOProcessor(self._renderer.config, self._renderer, ChatTemplateConfig())
