"""`prompt.regenerate: all`: a conversation's answers, one request after another."""

from dataclasses import replace
from typing import Any

from omni_batch.backend.messages import Work
from omni_batch.config import Stage
from omni_batch.errors import RowError
from omni_batch.pipeline.order import Request, sampling_option
from omni_batch.pipeline.results import Finished
from omni_batch.records import Prompt, Result


class Turns:
    """An earlier answer that is yet to be made is a message whose content is None."""

    def __init__(self, stage: Stage) -> None:
        self._stage, self._in_sequence = stage, stage.prompt.regenerate == "all"
        self._answered: dict[int, list[dict[str, Any]]] = {}  # by request id

    def work(self, request: Request, identity: str) -> Work:
        if not self._in_sequence:
            return Work(request.id, request.valid_prompt, identity)
        turn = len(self._answered.get(request.id, ()))
        return Work(
            request.id, next_request(request.valid_prompt), f"{identity}:{turn}" if turn else identity
        )

    def advance(self, answered: Finished) -> tuple[Finished, list[Request]]:
        """The rows that are whole or have failed, and those that go on to their next turn."""
        if not self._in_sequence:
            return answered, []
        finished, going_on = [], []
        for request, result in answered:
            samples = [*self._answered.pop(request.id, ()), *result.samples]
            if result.error:
                finished.append((request, result))
            elif sampling_option(self._stage, request.valid_prompt, "n", 1) != 1:
                error = RowError("validate", "prompt.regenerate=all gives a row one sample, so n must be 1.")
                finished.append((request, Result(request.id, error=error)))
            elif (place := _first_open(request.valid_prompt)) is None:
                finished.append((request, Result(request.id, [_merged(samples)])))
            else:
                prompt = _filled(request.valid_prompt, place, samples[-1]["generation"])
                going_on.append(
                    Request(prompt, request.positions, request.digest, request.num_bytes, request.carried)
                )
                self._answered[going_on[-1].id] = samples
        return finished, going_on


def next_request(prompt: Prompt) -> Prompt:
    """The conversation, and its media, up to the first answer that is yet to be made."""
    if prompt.messages is None or (place := _first_open(prompt)) is None:
        return prompt
    messages = prompt.messages[:place]
    parts = [part for each in messages if isinstance(each["content"], list) for part in each["content"]]
    return replace(prompt, messages=messages, media=prompt.media[: sum("text" not in part for part in parts)])


def _first_open(prompt: Prompt) -> int | None:
    return next((place for place, each in enumerate(prompt.messages or ()) if each["content"] is None), None)


def _filled(prompt: Prompt, place: int, answer: str) -> Prompt:
    messages = list(prompt.messages or ())
    messages[place] = {**messages[place], "content": answer}
    return replace(prompt, messages=messages)


def _merged(turns: list[dict[str, Any]]) -> dict[str, Any]:
    """The last turn's columns, with the counts and mishaps of them all."""
    reasons = (turn["finish_reason"] for turn in turns)
    return turns[-1] | {
        "answers": [turn["generation"] for turn in turns],
        "finish_reason": next((reason for reason in reasons if reason != "stop"), "stop"),
        "truncated": any(turn.get("truncated") for turn in turns),
        **{key: sum(turn[key] for turn in turns) for key in ("num_prompt_tokens", "num_output_tokens")},
    }
