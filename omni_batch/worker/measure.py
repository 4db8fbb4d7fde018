"""A dry run's process: render and validate prompts as a worker would, and measure them instead of running."""

import os
import pickle
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.utils import length_from_prompt_token_ids_or_embeds

from omni_batch.backend.measures import Findings, Measure, Order
from omni_batch.backend.messages import EngineSpec, Launch, StageSettings, Work
from omni_batch.config import Stage
from omni_batch.engine.capture import BlockLayout, Capture
from omni_batch.engine.checks import checked_renderer, checked_widths
from omni_batch.engine.internals import has_block_sums
from omni_batch.engine.parameters import Parameters
from omni_batch.engine.render import Rendered, RowRenderer
from omni_batch.engine.scoring import TARGETS, cache_hit_limit
from omni_batch.errors import JobError, RowError, RunError
from omni_batch.omni import OmniProcessor


def findings(order: Order) -> Findings:
    stages = [settings.stage for settings in order.stages]
    renderers: list[Any] = []
    spec = None
    for number, settings in enumerate(order.stages):
        if spec is None or not spec.serves(settings.stage):
            spec = EngineSpec.shared_by(stages[number:])
            renderer = checked_renderer(Launch(spec, settings, [], order.rows, order.memory_bytes, 0))
        renderers.append(renderer)
    widths = [checked_widths(*pair) for pair in zip(renderers, order.stages, strict=True)]

    gauge, outcomes = Gauge(renderers[0], order.stages[0]), {}
    rendered = _rendered(renderers[0], order.stages[0], order.works)
    deadline = time.monotonic() + order.seconds
    for count, (work, request) in enumerate(zip(order.works, rendered, strict=True), 1):
        with_text = count <= order.num_as_text
        outcomes[work.request_id] = (
            request if isinstance(request, RowError) else gauge.measure(request, with_text)
        )
        if not with_text and time.monotonic() > deadline:
            break
    return Findings(widths, [renderer.model_config.max_model_len for renderer in renderers], outcomes)


def _rendered(renderer: Any, settings: StageSettings, works: list[Work]) -> Iterator[Rendered | RowError]:
    """Each with all the pieces of a long clip, which a real run asks for once the first is answered."""
    first, later = RowRenderer(renderer), RowRenderer(renderer)
    for work, request in zip(works, first.render(settings, works), strict=True):
        pieces = request.remaining if isinstance(request, Rendered) else []
        parts = [request, *later.render(settings, [work._replace(piece=piece) for piece in pieces])]
        good = [part for part in parts if isinstance(part, Rendered)]
        if len(good) < len(parts):
            yield next(part for part in parts if isinstance(part, RowError))
        else:
            good[0].pieces = [piece for part in good for piece in part.pieces]
            yield good[0]


def _shares_prefixes(config: VllmConfig, stage: Stage) -> bool:
    """A model with recurrent layers shares only blocks of a size that is settled as its weights load."""
    model = config.model_config
    is_recurrent = model.is_hybrid or model.is_attention_free
    if not config.cache_config.enable_prefix_caching or model.is_encoder_decoder or is_recurrent:
        return False
    blocks = BlockLayout(0, config.cache_config.block_size) if has_block_sums(config) else None
    return Capture(stage.embeddings, 1, torch.device("cpu"), blocks).allows_prefix_hits


class Gauge:
    def __init__(self, renderer: Any, settings: StageSettings) -> None:
        self._renderer = renderer
        self._processor = OmniProcessor(renderer.config, renderer)
        self._parameters = Parameters(renderer.model_config, settings)
        self._shares_prefixes = _shares_prefixes(renderer.config, settings.stage)
        self._blocks: set[int] = set()

    def measure(self, request: Rendered, with_text: bool) -> Measure | RowError:
        try:
            params, *others = self._parameters.for_row(request.sampling, request.identity)
            task = "generate" if isinstance(params, SamplingParams) else params.task
            pieces = [self._processor.process_inputs("", each, params, (task,)) for each in request.pieces]
        except Exception as error:  # vLLM's checks, and those of the user's logits processors
            return RowError("validate", str(error))
        context = self._renderer.model_config.max_model_len
        lengths = [
            length_from_prompt_token_ids_or_embeds(p.prompt_token_ids, p.prompt_embeds) for p in pieces
        ]
        media = [item.mm_position for piece in pieces for item in piece.mm_features or ()]
        shared = [
            self._shared_tokens(piece, request.adapter, given.get(TARGETS))
            for piece, given in zip(pieces, request.pieces, strict=True)
        ]
        measure = Measure(
            prompt_tokens=sum(lengths),
            shared_tokens=sum(shared),
            max_output_tokens=sum(
                min(piece.sampling_params.max_tokens, context - length)
                for piece, length in zip(pieces, lengths, strict=True)
                if piece.sampling_params
            ),
            samples=1 + len(others),
            media_items=len(media) // len(pieces),  # the pieces of a clip are one item
            media_tokens=sum(place.get_num_embeds() for place in media),
            truncated=request.truncated,
            text="\n".join(self._decoded(each.prompt_token_ids, each) for each in pieces)
            if with_text
            else None,
        )
        if not request.scored:
            return measure
        # A row counts as its context and longest choice, and shares only what it does with other rows.
        tokens = request.scored.longest
        return replace(
            measure,
            prompt_tokens=len(tokens),
            shared_tokens=shared[0],
            max_output_tokens=0,
            media_tokens=measure.media_tokens // len(pieces),
            text=self._decoded(tokens, pieces[0]) if with_text else None,
        )

    def _shared_tokens(self, piece: Any, adapter: str | None, targets: bytes | None) -> int:
        config, params = self._renderer.config, piece.sampling_params or piece.pooling_params
        if not self._shares_prefixes or params.skip_reading_prefix_cache:
            return 0
        tokens = list(piece.prompt_token_ids or ())
        for item in piece.mm_features or ():
            tokens[item.mm_position.offset] = item.identifier
        size, shared, key = config.cache_config.block_size, 0, hash((adapter, piece.cache_salt))
        # The last token is always computed, and so is each one whose state scores the next.
        limit = min(len(tokens) - 1, cache_hit_limit(targets) if targets else len(tokens))
        for end in range(size, len(tokens) + 1, size):
            key = hash((key, *tokens[end - size : end]))
            shared += size * (end <= limit and key in self._blocks)
            self._blocks.add(key)
        return shared

    def _decoded(self, tokens: list[int], piece: Any) -> str:
        if piece.prompt_embeds is not None:
            return f"[embeddings of shape {list(piece.prompt_embeds.shape)}]"
        if self._renderer.tokenizer is None:
            return str(tokens)
        return str(self._renderer.tokenizer.decode(tokens, skip_special_tokens=False))


def main() -> None:
    """Reads an `Order` from standard input, and writes the answer to the file that the argument names."""
    answer: Findings | Exception
    try:
        answer = findings(pickle.load(sys.stdin.buffer))
    except (JobError, RunError) as error:
        answer = error
    Path(sys.argv[1]).write_bytes(pickle.dumps(answer))
    os._exit(0)  # unloading vLLM takes seconds


if __name__ == "__main__":
    main()
