"""`prompt.regenerate: all`: a conversation's answers, one request after another."""

from collections import deque
from dataclasses import replace

import msgspec

from omni_batch.backend.messages import Result, Work
from omni_batch.columns.table import Answer
from omni_batch.config import Stage
from omni_batch.errors import RowError
from omni_batch.pipeline.order import Request, sampling_option
from omni_batch.pipeline.results import Finished
from omni_batch.records import Prompt


class Turns:
    """An earlier answer that is yet to be made is a message whose content is None."""

    def __init__(self, stage: Stage) -> None:
        self._stage, self._in_sequence = stage, stage.prompt.regenerate == "all"
        self._answered: dict[int, list[Answer]] = {}  # by request id
        self.waiting: deque[list[Request]] = deque()  # batches of next turns, to be sent before new rows

    def work(self, request: Request, identity: str) -> Work:
        if not self._in_sequence:
            return Work(request.id, request.valid_prompt, identity)
        turn = len(self._answered.get(request.id, ()))
        return Work(
            request.id, next_request(request.valid_prompt), f"{identity}:{turn}" if turn else identity
        )

    def advance(self, answered: Finished) -> Finished:
        """The rows that are whole or have failed. The others go on to their next turn."""
        if not self._in_sequence:
            return answered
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
                prompt = _filled(request.valid_prompt, place, samples[-1].generation or "")
                going_on.append(
                    Request(prompt, request.positions, request.digest, request.num_bytes, request.carried)
                )
                self._answered[going_on[-1].id] = samples
        if going_on:
            self.waiting.append(going_on)
        return finished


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


def _merged(turns: list[Answer]) -> Answer:
    """The last turn's answer, with the counts and flags of them all."""
    return msgspec.structs.replace(
        turns[-1],
        answers=[turn.generation for turn in turns],
        finish_reason=next((turn.finish_reason for turn in turns if turn.finish_reason != "stop"), "stop"),
        truncated=any(turn.truncated for turn in turns),
        num_prompt_tokens=sum(turn.num_prompt_tokens or 0 for turn in turns),
        num_output_tokens=sum(turn.num_output_tokens or 0 for turn in turns),
    )
