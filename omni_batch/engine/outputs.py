"""From vLLM's outputs for the pieces of one sample to that sample's columns."""

from typing import Any

import numpy as np
from vllm import PoolingRequestOutput, RequestOutput, SamplingParams

from omni_batch.backend.messages import StageSettings
from omni_batch.config import Embedding
from omni_batch.engine.media import encoder_column_width, encoder_width
from omni_batch.engine.reasoning import Arguments, Reasoning
from omni_batch.engine.speech import transcript
from omni_batch.errors import RowError


class Outputs:
    def __init__(self, renderer: Any, settings: StageSettings, reasoning: Reasoning | None) -> None:
        self._renderer, self._stage, self._include = renderer, settings.stage, settings.include
        self._reasoning = reasoning

    def columns(
        self, outputs: list[Any], captures: list[dict[str, Any]], params: Any, arguments: Arguments
    ) -> dict[str, Any]:
        prompt_ids = [token for output in outputs for token in output.prompt_token_ids]
        generates = self._stage.task == "generate"
        columns = self._generated(outputs, params, arguments) if generates else self._pooled(outputs)
        columns["num_prompt_tokens"] = len(prompt_ids)
        if "prompt_token_ids" in self._include:
            columns["prompt_token_ids"] = prompt_ids
        if "rendered_prompt" in self._include:
            texts = (
                getattr(output, "prompt", None) or self._renderer.tokenizer.decode(output.prompt_token_ids)
                for output in outputs
            )
            columns["rendered_prompt"] = "".join(texts)
        for name, embedding in self._stage.embeddings.items():
            columns[name] = _embedding(name, embedding, [capture[name] for capture in captures])
            if embedding.of == "encoder":
                columns[name] = [self._widened(name, item) for item in columns[name]]
        return columns

    def _widened(self, name: str, item: np.ndarray) -> np.ndarray:
        """Beside stacked image features, audio has zeros for the further layers, as it has in the model."""
        model = self._renderer.model_config
        width = encoder_column_width(model, self._stage)
        if item.shape[-1] not in (width, encoder_width(model, "audio")):
            raise RowError("engine", f"embedding {name!r}: this model's encoder is not {width} wide")
        return np.pad(item, [(0, 0)] * (item.ndim - 1) + [(0, width - item.shape[-1])])

    def _generated(
        self, outputs: list[RequestOutput], params: SamplingParams, arguments: Arguments
    ) -> dict[str, Any]:
        answers = [output.outputs[0] for output in outputs]
        reasons = [answer.finish_reason for answer in answers]
        if "error" in reasons:
            raise RowError("engine", "the engine could not finish the request; its log says why")
        token_ids = [token for answer in answers for token in answer.token_ids]
        columns = {
            "generation": answers[0].text,
            "finish_reason": next((reason for reason in reasons if reason != "stop"), "stop"),
            "num_output_tokens": len(token_ids),
        }
        if self._stage.prompt.transcribes:
            columns["generation"] = transcript(self._renderer.model_config, [each.text for each in answers])
        if self._reasoning:
            columns["reasoning"], columns["generation"] = self._reasoning.split(
                columns["generation"], token_ids, outputs[0].prompt_token_ids, arguments
            )
        if "output_token_ids" in self._include:
            columns["output_token_ids"] = token_ids
        if "logprobs" in self._include:
            columns["logprobs"] = [
                row for each in answers for row in _logprobs(each.token_ids, each.logprobs, params.logprobs)
            ]
        if "prompt_logprobs" in self._include:
            columns["prompt_logprobs"] = [
                row
                for each in outputs
                for row in _logprobs(each.prompt_token_ids, each.prompt_logprobs, params.prompt_logprobs)
            ]
        return columns

    def _pooled(self, outputs: list[PoolingRequestOutput]) -> dict[str, Any]:
        if errors := [output.error for output in outputs if output.error]:
            raise RowError("engine", str(errors[0]))
        first, *rest = (output.outputs.data.float().numpy() for output in outputs)
        columns: dict[str, Any] = {"num_output_tokens": 0}
        if self._stage.task == "embed":
            return columns | {"embedding": first}
        if self._stage.task == "classify":
            label = self._renderer.model_config.hf_config.id2label[int(first.argmax())]
            return columns | {"label": label, "probabilities": first}
        return columns | {"score": float(_unit(first) @ _unit(rest[0]) if rest else first.item())}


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


def _embedding(name: str, embedding: Embedding, pieces: list[list[tuple[int, bytes, int]]]) -> Any:
    """Each piece holds (positions, float32 bytes, width): once for `hidden`, once an item for `encoder`."""
    items = [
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
    return items if embedding.of == "encoder" else items[0]


def _joined(name: str, embedding: Embedding, pieces: list[tuple[int, np.ndarray]]) -> np.ndarray | None:
    if not pieces:
        return None
    counts, arrays = zip(*pieces, strict=True)
    value = np.concatenate(arrays)
    if embedding.pool != "none":
        value = value[-1] if embedding.pool == "last" or len(value) == 1 else np.average(value, 0, counts)
    with np.errstate(over="ignore"):
        value = (_unit(value) if embedding.normalize else value).astype(embedding.dtype)
    if not np.isfinite(value).all():
        raise RowError("engine", f"embedding {name!r} is not finite as {embedding.dtype}")
    return value


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
