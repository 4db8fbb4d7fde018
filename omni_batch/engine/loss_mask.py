"""Finding the assistant's tokens in a rendered conversation, with no help from its chat template.

Rendering the conversation turn by turn does not find them, since templates rewrite earlier turns, as when
they drop past thinking. So it is rendered whole with a marker for every other role's content. What lies
between two markers is the template's own text around an answer, and short probes show which part that is.
"""

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from omni_batch.errors import RowError
from omni_batch.records import Prompt

MARKER = "zq0turn0qz"
MAX_FRAMES = 4096

Message = dict[str, Any]
_ANSWER, _QUESTION = ({"role": role, "content": MARKER} for role in ("assistant", "user"))
_THOUGHT = _ANSWER | {"reasoning": "zq", "reasoning_content": "zq"}


@dataclass(frozen=True)
class _Frame:
    """What the template writes around an answer at one place in a conversation."""

    openings: tuple[str, ...]  # from the content before it to the end of its role header; the longest first
    closings: tuple[str, ...]  # from its content to a user's, and to the end of the conversation
    stops: tuple[str, ...]  # the tokens that may end it


class _Turns(NamedTuple):
    """Consecutive assistant turns as text, from their role header on, and the spans of that to score."""

    text: str
    spans: list[tuple[int, int]]


class LossMask:
    def __init__(self, as_text: Callable[[Prompt], str], tokenizer: Any, stop_ids: Sequence[int]) -> None:
        self._as_text, self._tokenizer = as_text, tokenizer
        self._stops = tuple(tokenizer.decode([token], skip_special_tokens=False) for token in stop_ids)
        added = getattr(tokenizer, "added_tokens_decoder", {}).values()
        self._special = [token.content for token in added if token.special]
        self._frames: dict[Hashable, _Frame] = {}

    def __call__(self, prompt: Prompt, text: str | None, token_ids: list[int]) -> np.ndarray:
        """`token_ids` are those of `text`, with each media placeholder expanded."""
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            raise _unknown("the tokenizer does not say where its tokens lie (try engine.tokenizer_mode=hf)")
        answers = self._answers(prompt)
        text = text or self._text(prompt, prompt.messages or [])
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        plain, (begins, ends) = encoded["input_ids"], np.array(encoded["offset_mapping"]).T

        def tokens_of(start: int, stop: int) -> slice:
            return slice(np.searchsorted(ends, start, "right"), np.searchsorted(begins, stop))

        mask, stretches = np.zeros(len(plain), bool), []
        for place, answer in zip(_places(text, [each.text for each in answers]), answers, strict=True):
            stretches.append(tokens_of(place, place + len(answer.text)))
            for start, stop in answer.spans:
                mask[tokens_of(place + start, place + stop)] = True
        if plain == token_ids:
            return mask
        expanded = np.zeros(len(token_ids), bool)
        places = _places(_letters(token_ids), [_letters(plain[each]) for each in stretches])
        for place, stretch in zip(places, stretches, strict=True):
            expanded[place : place + stretch.stop - stretch.start] = mask[stretch]
        return expanded

    def _answers(self, prompt: Prompt) -> list[_Turns]:
        skeleton = [_marked(message) for message in prompt.messages or ()]
        between = self._text(prompt, skeleton).split(MARKER)
        if len(between) != 1 + sum(message["role"] != "assistant" for message in skeleton):
            raise _unknown("the template does not write each turn once")
        answers, place, markers = [], 0, 0
        for is_answer, run in groupby(skeleton, lambda message: message["role"] == "assistant"):
            count = len(list(run))
            if is_answer:
                answers.append(self._turns(prompt, skeleton[:place], count, between[markers]))
            else:
                markers += count
            place += count
        if not answers:
            raise RowError("render", "the conversation has no assistant turn to score")
        return answers

    def _turns(self, prompt: Prompt, before: list[Message], count: int, text: str) -> _Turns:
        frame = self._frame(prompt, before)
        opening = next((each for each in frame.openings if text.startswith(each)), None)
        if opening is None:
            raise _unknown("an assistant turn does not begin with the template's role header")
        is_last = len(before) + count == len(prompt.messages or ())
        start, stop, spans = len(opening), _end_of_turn(text, frame, is_last), []
        if stop < start:
            raise _unknown("an assistant turn has no end-of-turn token")
        if count > 1:
            joint = self._text(prompt, [*before, _ANSWER, _ANSWER, _QUESTION]).split(MARKER)[-3]
            bodies = text[start:stop].split(joint) if joint else []
            if len(bodies) != count:
                raise _unknown("consecutive assistant turns cannot be told apart")
            for body in bodies[:-1]:
                spans.append((start, start + len(body) + _stop_length(joint, frame.stops)))
                start += len(body) + len(joint)
        # Space before the header may be trimmed, or join a media placeholder's tokens.
        skipped = len(opening) - len(opening.lstrip())
        return _Turns(text[skipped:stop], [(a - skipped, b - skipped) for a, b in [*spans, (start, stop)]])

    def _frame(self, prompt: Prompt, before: list[Message]) -> _Frame:
        key = (tuple(each["role"] for each in before), repr(prompt.chat_template_kwargs), bool(prompt.tools))
        if key in self._frames:
            return self._frames[key]
        *_, opening, closing, _ = self._text(prompt, [*before, _ANSWER, _QUESTION]).split(MARKER)
        last_closing = self._text(prompt, [*before, _ANSWER]).rpartition(MARKER)[2]
        openings: tuple[str, ...] = (opening,)
        if before:
            asking, idle = (self._text(prompt, before, asks).rpartition(MARKER)[2] for asks in (True, False))
            # The header is what a model is given before it answers, less any thinking that only this opens.
            if asking != idle or asking.strip() == opening.strip():
                thinking = self._text(prompt, [*before, _THOUGHT]).split(MARKER)[-2]
                shared = {_shared_opening(asking, other) for other in (asking, opening, thinking)}
                openings = tuple(sorted(shared, key=len, reverse=True))
        stops = self._stops
        if not any(stop in closing for stop in stops):
            stops += tuple(token for token in self._special if closing.lstrip().startswith(token))
        frame = _Frame(openings, (closing, last_closing), stops)
        if len(self._frames) >= MAX_FRAMES:
            self._frames.clear()
        if before:  # otherwise the opening holds this row's tools
            self._frames[key] = frame
        return frame

    def _text(self, prompt: Prompt, messages: list[Message], asks: bool = False) -> str:
        return self._as_text(as_written(replace(prompt, messages=messages), asks))


def as_written(prompt: Prompt, asks: bool = False) -> Prompt:
    """The conversation with no header for a further answer."""
    arguments = (prompt.chat_template_kwargs or {}) | {"add_generation_prompt": asks}
    return replace(prompt, chat_template_kwargs=arguments)


def _marked(message: Message) -> Message:
    if message["role"] != "assistant":
        return message | {"content": MARKER}
    if isinstance(parts := message["content"], list) and any(part["type"] != "text" for part in parts):
        raise _unknown("an assistant turn holds media")
    return message


def _shared_opening(asking: str, other: str) -> str:
    """In whole tags, since `<think>` and `</think>` begin alike."""
    shared = commonprefix([asking, other])  # noqa: RUF071
    return shared if shared == asking else re.sub(r"<[^<>\s]*$", "", shared)


def _end_of_turn(text: str, frame: _Frame, is_last: bool) -> int:
    """`text` ends with an answer and whatever the template writes up to the next turn's content."""
    if text.endswith(closing := frame.closings[is_last]):
        return len(text) - len(closing) + _stop_length(closing, frame.stops)
    # A tool call, or the result after it, is framed in its own way.
    return max((text.rfind(stop) + len(stop) for stop in frame.stops if stop in text), default=-1)


def _stop_length(closing: str, stops: Sequence[str]) -> int:
    """Up to the end of its first stop token. A template of plain text ends a turn with a line break."""
    ends = [closing.index(stop) + len(stop) for stop in stops if stop in closing]
    length = min(ends, default=len(closing) - len(closing.lstrip()))
    if closing and not length:
        raise _unknown("an assistant turn has no end-of-turn token")
    return length


def _places(whole: str, parts: list[str]) -> list[int]:
    """Where each part lies, in order. Searching from either end must find the same places."""
    places, start, stop = [], 0, len(whole)
    for part in parts:
        if (start := whole.find(part, start)) < 0:
            raise _unknown("the template writes an assistant turn in a way that depends on the other turns")
        places.append(start)
        start += len(part)
    for place, part in zip(places[::-1], parts[::-1], strict=True):
        if (stop := whole.rfind(part, 0, stop)) != place:
            raise _unknown("another turn quotes an assistant turn, role header and all")
    return places


def _letters(token_ids: list[int]) -> str:
    """A character for each token, so that text's own search finds a run of them."""
    return "".join(map(chr, token_ids))


def _unknown(reason: str) -> RowError:
    return RowError("render", f"the assistant's tokens cannot be found: {reason}. Use prompt.answer.")
