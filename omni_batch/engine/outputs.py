"""From vLLM's outputs for the pieces of one sample to that sample's answer."""

from typing import Any

import numpy as np
from vllm import PoolingRequestOutput, RequestOutput, SamplingParams

from omni_batch.backend.messages import StageSettings
from omni_batch.columns.table import Answer
from omni_batch.config import Embedding
from omni_batch.engine.media import encoder_column_width, encoder_width
from omni_batch.engine.parameters import model_for_tasks
from omni_batch.engine.reasoning import Arguments, Reasoning
from omni_batch.engine.speech import transcript
from omni_batch.errors import RowError
from omni_batch.tasks import unit


class Outputs:
    def __init__(self, renderer: Any, settings: StageSettings, reasoning: Reasoning | None) -> None:
        self._renderer, self._stage, self._include = renderer, settings.stage, settings.include
        self._reasoning, self._model = reasoning, model_for_tasks(renderer.model_config)

    def answer(
        self, outputs: list[Any], captures: list[dict[str, Any]], params: Any, arguments: Arguments
    ) -> Answer:
        generates = self._stage.kind.generates
        answer = self._generated(outputs, params, arguments) if generates else self._pooled(outputs)
        answer.num_prompt_tokens = sum(len(output.prompt_token_ids) for output in outputs)
        if "prompt_token_ids" in self._include:
            answer.prompt_token_ids = [token for output in outputs for token in output.prompt_token_ids]
        if "rendered_prompt" in self._include:
            answer.rendered_prompt = "".join(
                getattr(output, "prompt", None) or self._renderer.tokenizer.decode(output.prompt_token_ids)
                for output in outputs
            )
        if self._stage.embeddings:
            answer.embeddings = {name: self._embedding(name, captures) for name in self._stage.embeddings}
        return answer

    def _embedding(self, name: str, captures: list[dict[str, Any]]) -> Any:
        embedding = self._stage.embeddings[name]
        items = _items(name, embedding, [capture[name] for capture in captures])
        return [self._widened(name, item) for item in items] if embedding.of == "encoder" else items[0]

    def _widened(self, name: str, item: np.ndarray) -> np.ndarray:
        """Beside stacked image features, audio has zeros for the further layers, as it has in the model."""
        model = self._renderer.model_config
        width = encoder_column_width(model, self._stage)
        if item.shape[-1] not in (width, encoder_width(model, "audio")):
            raise RowError("engine", f"embedding {name!r}: this model's encoder is not {width} wide")
        return np.pad(item, [(0, 0)] * (item.ndim - 1) + [(0, width - item.shape[-1])])

    def _generated(
        self, outputs: list[RequestOutput], params: SamplingParams, arguments: Arguments
    ) -> Answer:
        pieces = [output.outputs[0] for output in outputs]
        reasons = [piece.finish_reason for piece in pieces]
        if "error" in reasons:
            raise RowError("engine", "the engine could not finish the request; its log says why")
        token_ids = [token for piece in pieces for token in piece.token_ids]
        text, reasoning = pieces[0].text, None
        if self._stage.prompt.transcribes:
            text = transcript(self._renderer.model_config, [piece.text for piece in pieces])
        if self._reasoning:
            reasoning, text = self._reasoning.split(text, token_ids, outputs[0].prompt_token_ids, arguments)
        answer = Answer(
            generation=text,
            finish_reason=next((reason for reason in reasons if reason != "stop"), "stop"),
            reasoning=reasoning,
            num_output_tokens=len(token_ids),
        )
        if "output_token_ids" in self._include:
            answer.output_token_ids = token_ids
        if "logprobs" in self._include:
            answer.logprobs = [
                row for each in pieces for row in _logprobs(each.token_ids, each.logprobs, params.logprobs)
            ]
        if "prompt_logprobs" in self._include:
            answer.prompt_logprobs = [
                row
                for each in outputs
                for row in _logprobs(each.prompt_token_ids, each.prompt_logprobs, params.prompt_logprobs)
            ]
        return answer

    def _pooled(self, outputs: list[PoolingRequestOutput]) -> Answer:
        if errors := [output.error for output in outputs if output.error]:
            raise RowError("engine", str(errors[0]))
        vectors = [output.outputs.data.float().numpy() for output in outputs]
        return Answer(num_output_tokens=0, **self._stage.kind.read(vectors, self._model))


def _logprobs(token_ids: list[int], positions: Any, likeliest: int | None) -> list[dict[str, Any]]:
    def entry(token_id: int, found: Any) -> dict[str, Any]:
        return {
            "token_id": token_id,
            "token": found.decoded_token,
            "logprob": found.logprob,
            "rank": found.rank,
        }

    rows: list[dict[str, Any]] = []
    for token_id, candidates in zip(token_ids, positions or (), strict=False):
        if not candidates:  # nothing predicts a prompt's first token
            rows.append({"token_id": token_id})
            continue
        # vLLM adds the chosen token to the likeliest, with a rank that it may share with one of them.
        ranked = sorted((entry(*item) for item in candidates.items()), key=lambda each: each["rank"])
        top = ranked if likeliest == -1 else ranked[:likeliest]
        rows.append(entry(token_id, candidates[token_id]) | {"top": top})
    return rows


def _items(name: str, embedding: Embedding, pieces: list[list[tuple[int, bytes, int]]]) -> list[Any]:
    """Each piece holds (positions, float32 bytes, width): once for `hidden`, once an item for `encoder`."""
    return [
        _joined(
            name,
            embedding,
            [
                (count, np.frombuffer(data, np.float32).reshape(-1, width))
                for count, data, width in item
                if count
            ],
        )
        for item in zip(*pieces, strict=True)
    ]


def _joined(name: str, embedding: Embedding, pieces: list[tuple[int, np.ndarray]]) -> np.ndarray | None:
    if not pieces:
        return None
    counts, arrays = zip(*pieces, strict=True)
    value = np.concatenate(arrays)
    if embedding.pool != "none":
        value = value[-1] if embedding.pool == "last" or len(value) == 1 else np.average(value, 0, counts)
    with np.errstate(over="ignore"):
        value = (unit(value) if embedding.normalize else value).astype(embedding.dtype)
    if not np.isfinite(value).all():
        raise RowError("engine", f"embedding {name!r} is not finite as {embedding.dtype}")
    return value
