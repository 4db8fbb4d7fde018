"""`prompt.regenerate: all`: a conversation's answers, one request after another."""

from dataclasses import replace

import msgspec

from omni_batch.backend.messages import Result
from omni_batch.columns.table import Answer
from omni_batch.errors import RowError
from omni_batch.pipeline.groups import Step, Steps, with_totals
from omni_batch.records import Prompt


def turn_by_turn(prompt: Prompt, seed_suffix: str = "") -> Steps:
    """An earlier answer that is yet to be made is a message whose content is None."""
    turns: list[Answer] = []
    while True:
        (result,) = yield [Step(next_request(prompt), seed_suffix + (f":{len(turns)}" if turns else ""))]
        if result.error:
            return result
        if len(result.samples) != 1:
            error = RowError("validate", "prompt.regenerate=all gives a row one sample, so n must be 1.")
            return Result(result.request_id, error=error)
        turns += result.samples
        if (place := _first_open(prompt)) is None:
            return Result(result.request_id, [_merged(turns)])
        if turns[-1].tool_calls:
            cause = (
                f"answer {len(turns)} is a tool call, and the conversation has no result of it to go on from."
            )
            return Result(result.request_id, error=RowError("validate", cause))
        prompt = _filled(prompt, place, turns[-1].generation or "")


def next_request(prompt: Prompt) -> Prompt:
    """The conversation, and its media, up to the first answer that is yet to be made."""
    if prompt.messages is None or (place := _first_open(prompt)) is None:
        return prompt
    messages = prompt.messages[:place]
    parts = [part for each in messages if isinstance(each["content"], list) for part in each["content"]]
    media = prompt.media[: sum("text" not in part for part in parts)]
    # A call is forced on the last turn only.
    tool_use = prompt.tool_use if (prompt.tool_use or {}).get("tool_choice") == "none" else None
    return replace(prompt, messages=messages, media=media, tool_use=tool_use)


def _first_open(prompt: Prompt) -> int | None:
    return next((place for place, each in enumerate(prompt.messages or ()) if each["content"] is None), None)


def _filled(prompt: Prompt, place: int, answer: str) -> Prompt:
    messages = list(prompt.messages or ())
    messages[place] = {**messages[place], "content": answer}
    return replace(prompt, messages=messages)


def _merged(turns: list[Answer]) -> Answer:
    return msgspec.structs.replace(with_totals(turns), answers=[turn.generation for turn in turns])
