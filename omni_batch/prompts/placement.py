"""Where a row's media go among its text: at markers such as `<image>` and `<image 2>`, or else first."""

import re
from dataclasses import dataclass
from typing import Any

from omni_batch.errors import RowError
from omni_batch.records import Media, Modality

# Layouts put a marker on a line of its own, and chat templates add their own separators.
_MARKER = re.compile(r"\n?<(image|audio|video)(?:[ _]?(\d{1,4}))?>\n?")


@dataclass(frozen=True, slots=True)
class Slot:
    """The place for an item of the row's media columns: the one with that number, or else the next."""

    modality: Modality
    number: int | None = None


ContentPart = str | Media | Slot
Message = dict[str, Any]
Items = dict[Modality, list[Media | None]]  # numbered from 1; None where a cell is null


def place_media(messages: list[Message], items: Items) -> tuple[list[Message], tuple[Media, ...]]:
    """The messages as a `Prompt` holds them, and their media in order."""
    items = {modality: found for modality, found in items.items() if any(found)}
    if not items and all(isinstance(message["content"], str) for message in messages):
        return messages, ()
    numbered: set[Slot] = set()
    contents = [_split_at_markers(message, items, numbered) for message in messages]
    fillings = {modality: _share_out(modality, items, contents, numbered) for modality in items}
    unplaced = [item for groups in fillings.values() for item in groups.pop(0)]
    first_user = next((i for i, message in enumerate(messages) if message["role"] == "user"), None)
    if unplaced and first_user is None:
        raise RowError("template", "the row has media, and no user turn to put them in.")

    placed, media = [], []
    for index, (message, content) in enumerate(zip(messages, contents, strict=True)):
        parts: list[str | Media] = list(unplaced) if index == first_user else []
        for part in content:
            if not isinstance(part, Slot):
                parts.append(part)
            elif part.modality in fillings:
                parts += fillings[part.modality].pop(0)
            else:
                raise RowError(
                    "template", f"a content part is an empty {part.modality}, and the row has none."
                )
        media += [part for part in parts if isinstance(part, Media)]
        placed.append({**message, "content": _as_content(parts)})
    return placed, tuple(media)


def _split_at_markers(message: Message, items: Items, numbered: set[Slot]) -> list[ContentPart]:
    """A marker stays text in an answer, in a row without such media, and where its number came before."""
    content = message["content"]
    parts: list[ContentPart] = []
    for part in [content] if isinstance(content, str) else content:
        if not isinstance(part, str) or message["role"] not in ("user", "tool"):
            parts.append(part)
            continue
        start = 0
        for match in _MARKER.finditer(part):
            slot = Slot(match[1], int(match[2]) if match[2] else None)  # type: ignore[arg-type]
            if slot.modality in items and slot not in numbered:
                parts += [part[start : match.start()], slot]
                start = match.end()
                if slot.number is not None:
                    numbered.add(slot)
        parts.append(part[start:])
    return [part for part in parts if part != ""]


def _share_out(
    modality: Modality, items: Items, contents: list[list[ContentPart]], numbered: set[Slot]
) -> list[list[Media]]:
    """The items that no slot takes, then the items for each slot in turn."""
    by_number = {number: item for number, item in enumerate(items[modality], 1) if item}
    rest = [item for number, item in by_number.items() if Slot(modality, number) not in numbered]
    slots = [
        part for parts in contents for part in parts if isinstance(part, Slot) and part.modality == modality
    ]
    open_slots = slots.count(Slot(modality))
    if open_slots > len(rest):
        raise RowError(
            "template", f"the text has {open_slots} places for <{modality}>; the row has {len(rest)}."
        )
    groups = [[] if open_slots else rest]
    for slot in slots:
        if slot.number is None:
            open_slots -= 1
            count = 1 if open_slots else len(rest)  # the last takes all that are left, so order is kept
            groups.append(rest[:count])
            rest = rest[count:]
        elif slot.number in by_number:
            groups.append([by_number[slot.number]])
        else:
            raise RowError("template", f"the text names <{modality} {slot.number}>, which the row lacks.")
    return groups


def _as_content(parts: list[str | Media]) -> str | list[dict[str, str]]:
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) == len(parts):
        return "".join(texts)
    return [{"type": "text", "text": p} if isinstance(p, str) else {"type": p.modality} for p in parts]
