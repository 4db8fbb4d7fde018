"""Whisper's timestamp tokens, read as segments."""

import re
from statistics import fmean
from typing import Any

WITHOUT, FIRST = "<|notimestamps|>", "<|0.00|>"
TIMESTAMP = re.compile(r"<\|\d+\.\d\d\|>")
_TOKEN_S = 0.02


def check_has_timestamps(tokenizer: Any) -> None:
    if tokenizer is None or not {WITHOUT, FIRST} <= tokenizer.get_vocab().keys():
        raise ValueError("timestamps need a model with Whisper's timestamp tokens.")


def segments(
    tokenizer: Any, token_ids: list[int], start_s: float, stop_s: float, logprobs: list[float] | None = None
) -> list[dict[str, Any]]:
    """Of the piece between these times in its recording. The prompt ends with the first timestamp."""
    first, found = tokenizer.convert_tokens_to_ids(FIRST), []
    opened = start_s
    words: list[int] = []
    for place, token in enumerate([*token_ids, None]):
        if token is not None and token < first:
            words.append(token)
            continue
        # The model sometimes names a time in the silence that pads its window, or one that it has passed.
        time = stop_s if token is None else min(max(start_s + (token - first) * _TOKEN_S, opened), stop_s)
        if text := tokenizer.decode(words, skip_special_tokens=True).strip():
            found.append({"start": round(opened, 3), "end": round(time, 3), "text": text})
            if logprobs:
                found[-1] |= {"tokens": words, "avg_logprob": fmean(logprobs[place - len(words) : place])}
        opened, words = time, []
    return found
