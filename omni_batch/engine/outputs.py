"""From vLLM's outputs for the pieces of one sample to that sample's answer."""

import re
from typing import Any

import numpy as np
from vllm import PoolingRequestOutput, RequestOutput, SamplingParams

from omni_batch.backend.messages import StageSettings
from omni_batch.columns.embeddings import finished_embedding
from omni_batch.columns.table import Answer
from omni_batch.engine.likelihood import read_scores
from omni_batch.engine.media import encoder_column_width, encoder_width
from omni_batch.engine.parameters import model_for_tasks
from omni_batch.engine.parsing import Parser
from omni_batch.engine.render import Rendered
from omni_batch.engine.speech import transcript
from omni_batch.engine.timestamps import TIMESTAMP, segments
from omni_batch.errors import RowError
from omni_batch.records import Speech

_LANGUAGE_TOKEN = re.compile(r"<\|([a-z]{2,3})\|>")


class Outputs:
    def __init__(self, renderer: Any, settings: StageSettings, parser: Parser | None) -> None:
        self._renderer, self._stage, self._include = renderer, settings.stage, settings.include
        self._parser, self._model = parser, model_for_tasks(renderer.model_config)

    def answer(
        self, outputs: list[Any], captures: list[dict[str, Any]], params: Any, request: Rendered
    ) -> Answer:
        if request.scored:
            tokenizer = self._renderer.tokenizer
            answer = read_scores(request.scored, captures, self._stage.top_k, self._include, tokenizer)
            captures = captures[answer.choice :][:1]  # with embeddings, each choice has a request
        else:
            answer = self._read(outputs, params, request)
        if self._stage.embeddings and request.speech:
            answer.embeddings = captures[0]  # to be finished once all of the clip's pieces are in
        elif self._stage.embeddings:
            answer.embeddings = {name: self._embedding(name, captures) for name in self._stage.embeddings}
        return answer

    def _read(self, outputs: list[Any], params: Any, request: Rendered) -> Answer:
        generates = self._stage.kind.generates
        answer = self._generated(outputs[0], params, request) if generates else self._pooled(outputs)
        answer.num_prompt_tokens = sum(len(output.prompt_token_ids) for output in outputs)
        if "prompt_token_ids" in self._include:
            answer.prompt_token_ids = [token for output in outputs for token in output.prompt_token_ids]
        if "rendered_prompt" in self._include:
            answer.rendered_prompt = "".join(
                getattr(output, "prompt", None) or self._renderer.tokenizer.decode(output.prompt_token_ids)
                for output in outputs
            )
        return answer

    def _embedding(self, name: str, captures: list[dict[str, Any]]) -> Any:
        embedding = self._stage.embeddings[name]
        value = finished_embedding(name, embedding, [capture[name] for capture in captures])
        return [self._widened(name, item) for item in value] if embedding.of == "encoder" else value

    def _widened(self, name: str, item: np.ndarray) -> np.ndarray:
        """Beside stacked image features, audio has zeros for the further layers, as it has in the model."""
        model = self._renderer.model_config
        width = encoder_column_width(model, self._stage)
        if item.shape[-1] not in (width, encoder_width(model, "audio")):
            raise RowError("engine", f"embedding {name!r}: this model's encoder is not {width} wide")
        return np.pad(item, [(0, 0)] * (item.ndim - 1) + [(0, width - item.shape[-1])])

    def _generated(self, output: RequestOutput, params: SamplingParams, request: Rendered) -> Answer:
        (sample,) = output.outputs
        if sample.finish_reason == "error":
            raise RowError("engine", "the engine could not finish the request; its log says why")
        token_ids = list(sample.token_ids)
        answer = Answer(sample.text, sample.finish_reason, num_output_tokens=len(token_ids))
        if request.speech:
            self._read_speech(answer, output, request.speech, request.times)
        if self._parser:
            answer.reasoning, answer.generation, answer.tool_calls = self._parser.parse(
                answer.generation or "", token_ids, output.prompt_token_ids, request.chat
            )
            if answer.tool_calls and answer.finish_reason == "stop" and not request.chat.names_a_function:
                answer.finish_reason = "tool_calls"
        if "output_token_ids" in self._include:
            answer.output_token_ids = token_ids
        if "logprobs" in self._include:
            answer.logprobs = _logprobs(token_ids, sample.logprobs, params.logprobs)
        if "prompt_logprobs" in self._include:
            answer.prompt_logprobs = _logprobs(
                output.prompt_token_ids, output.prompt_logprobs, params.prompt_logprobs
            )
        return answer

    def _read_speech(
        self, answer: Answer, output: RequestOutput, speech: Speech, times: tuple[float, float]
    ) -> None:
        (sample,), tokenizer = output.outputs, self._renderer.tokenizer
        answer.generation = transcript(self._renderer.model_config, sample.text)
        if speech.timestamps:
            chosen = zip(sample.token_ids, sample.logprobs or (), strict=False)
            logprobs = [candidates[token].logprob for token, candidates in chosen]
            answer.segments = segments(tokenizer, sample.token_ids, *times, logprobs)
            answer.generation = TIMESTAMP.sub("", answer.generation).strip()
        if "speech" in self._include:
            heard = _LANGUAGE_TOKEN.search(
                tokenizer.decode(output.prompt_token_ids, skip_special_tokens=False)
            )
            language = speech.language or (heard and heard[1])
            answer.speech = {
                "duration_s": times[1] - times[0],
                "language": language,
                "segments": answer.segments,
            }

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
