"""Cutting a huge text before it is tokenized, which would take about 170 bytes for each character."""

from dataclasses import replace
from typing import Any

from omni_batch.errors import RowError
from omni_batch.records import Prompt

HUGE_CHARS = 1 << 19
CHARS_A_TOKEN = 6  # a first guess, a little above the usual
# A cut may change the tokens beside it, so it is made at least this far beyond what the model will see.
SPARE_TOKENS = 64


def shortened(prompt: Prompt, tokenizer: Any, context: int, side: str | None) -> Prompt:
    """With each huge text cut on that side, yet still too long. Truncating it then gives the same tokens."""

    def cut(text: str) -> str:
        length = CHARS_A_TOKEN * (context + SPARE_TOKENS)
        while len(text) > max(length, HUGE_CHARS):
            part = text[-length:] if side == "left" else text[:length]
            if len(tokenizer.encode(part, add_special_tokens=False)) <= context + SPARE_TOKENS:
                length *= 2
            elif side:
                return part
            else:
                raise RowError(
                    "render",
                    f"a text of {len(text):,} characters is longer than the model's context of "
                    f"{context:,} tokens. Shorten it, or set prompt.truncate.",
                )
        return text

    def cut_turn(turn: dict[str, Any]) -> dict[str, Any]:
        if isinstance(content := turn.get("content"), list):
            return turn | {"content": [p | {"text": cut(p["text"])} if "text" in p else p for p in content]}
        return turn | {"content": cut(content)} if content else turn

    if _length(prompt) <= HUGE_CHARS:
        return prompt
    return replace(
        prompt,
        text=prompt.text and cut(prompt.text),
        text_pair=prompt.text_pair and cut(prompt.text_pair),
        messages=prompt.messages and list(map(cut_turn, prompt.messages)),
    )


def _length(prompt: Prompt) -> int:
    length = len(prompt.text or "") + len(prompt.text_pair or "")
    for turn in prompt.messages or ():
        content = turn.get("content") or ""
        length += len(content) if isinstance(content, str) else sum(len(p.get("text", "")) for p in content)
    return length
