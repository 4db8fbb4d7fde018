"""A dry run's process: render and validate prompts as a worker would, and measure them instead of running."""

import os
import pickle
import sys
import time
from pathlib import Path
from typing import Any

from vllm import SamplingParams
from vllm.utils import length_from_prompt_token_ids_or_embeds

from omni_batch.backend.measures import Findings, Measure, Order
from omni_batch.backend.messages import EngineSpec, Launch, StageSettings
from omni_batch.engine.checks import checked_renderer, checked_widths
from omni_batch.engine.parameters import Parameters
from omni_batch.engine.render import Rendered, RowRenderer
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
    rendered = RowRenderer(renderers[0]).render(order.stages[0], order.works)
    deadline = time.monotonic() + order.seconds
    for count, (work, request) in enumerate(zip(order.works, rendered, strict=True), 1):
        with_text = count <= order.num_as_text
        outcomes[work.request_id] = (
            request if isinstance(request, RowError) else gauge.measure(request, with_text)
        )
        if not with_text and time.monotonic() > deadline:
            break
    return Findings(widths, [renderer.model_config.max_model_len for renderer in renderers], outcomes)


class Gauge:
    def __init__(self, renderer: Any, settings: StageSettings) -> None:
        self._renderer = renderer
        self._processor = OmniProcessor(renderer.config, renderer)
        self._parameters = Parameters(renderer.model_config, settings)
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
        return Measure(
            prompt_tokens=sum(lengths),
            shared_tokens=sum(self._shared_tokens(piece, request.adapter) for piece in pieces),
            max_output_tokens=sum(
                min(piece.sampling_params.max_tokens, context - length)
                for piece, length in zip(pieces, lengths, strict=True)
                if piece.sampling_params
            ),
            samples=1 + len(others),
            media_items=len(media) // len(pieces),  # the pieces of a clip are one item
            media_tokens=sum(place.get_num_embeds() for place in media),
            truncated=request.truncated,
            text="\n".join(map(self._text, pieces)) if with_text else None,
        )

    def _shared_tokens(self, piece: Any, adapter: str | None) -> int:
        config = self._renderer.config
        if not config.cache_config.enable_prefix_caching or config.model_config.is_encoder_decoder:
            return 0
        tokens = list(piece.prompt_token_ids or ())
        for item in piece.mm_features or ():
            tokens[item.mm_position.offset] = item.identifier
        size, shared, key = config.cache_config.block_size, 0, hash((adapter, piece.cache_salt))
        # The last token is always computed.
        for end in range(size, len(tokens), size):
            key = hash((key, *tokens[end - size : end]))
            shared += size * (key in self._blocks)
            self._blocks.add(key)
        return shared

    def _text(self, piece: Any) -> str:
        if piece.prompt_embeds is not None:
            return f"[embeddings of shape {list(piece.prompt_embeds.shape)}]"
        if self._renderer.tokenizer is None:
            return str(piece.prompt_token_ids)
        return str(self._renderer.tokenizer.decode(piece.prompt_token_ids, skip_special_tokens=False))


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
