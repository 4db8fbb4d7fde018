"""Dataset and model text, made safe to show."""

import re

# Control characters but newline and tab, overrides of writing direction, and halves of surrogate pairs.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """With the characters that a terminal or a browser would obey written as Python escapes."""
    return _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], text)
