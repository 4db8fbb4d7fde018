"""Which files in the output folder this tool wrote, and when it may delete them."""

from omni_batch.errors import JobError
from omni_batch.io.folder import STATE, TEMPORARY, Folder
from omni_batch.store.layout import (
    CARD,
    CARD_MARK,
    DATA,
    DERIVED,
    EXPORT,
    EXPORTED,
    LEASES,
    OVERWRITE,
    PART_NAME,
    PLAN,
    STAGES,
    parse_span,
)

# What OVERWRITE holds, so that a command with run.overwrite can tell that it is being run again.
_CLEARING, _RUNNING = b"clearing", b"running"


def foreign_entries(folder: Folder) -> list[str]:
    """What a folder with no plan holds, leaving aside what file systems and desktops put there."""
    return [name for name in folder.entries() if not name.startswith(".") and name != "lost+found"]


def has_rows(folder: Folder) -> bool:
    """Whether any row of any stage is committed."""
    parts = filter(PART_NAME.fullmatch, folder.sizes(DATA))
    return any(parse_span(name[5:]) for name in parts) or bool(folder.sizes(STAGES))


def is_unfinished(folder: Folder, rows: int) -> bool:
    """Whether the job here, of that many rows, was stopped on its way and not while it was being deleted."""
    if state := _overwrite_state(folder):
        return state == _RUNNING
    return sum(len(parse_span(name[5:])) for name in folder.sizes(DATA) if PART_NAME.fullmatch(name)) < rows


def is_overwriting(folder: Folder) -> bool:
    """Whether a command with run.overwrite began the job here, and has not come to its end."""
    return _overwrite_state(folder) == _RUNNING


def begin_overwriting(folder: Folder) -> None:
    folder.write(OVERWRITE, _RUNNING)


def end_overwriting(folder: Folder) -> None:
    folder.delete([OVERWRITE])


def clear(folder: Folder) -> None:
    """Delete everything but the plan, so that whatever survives a crash still matches the plan."""
    data = [name for name in folder.sizes(DATA) if not name.startswith(".")]
    if foreign := [name for name in data if not PART_NAME.fullmatch(name)]:
        raise JobError(
            f"output.path: {folder} holds {DATA}/{foreign[0]}, which omni_batch did not write and which "
            "would be read as output. Move it, or choose another folder. Nothing was deleted."
        )
    folder.write(OVERWRITE, _CLEARING)
    folder.delete([*DERIVED] if has_own_card(folder) else [*DERIVED, CARD])
    for name in folder.sizes(EXPORTED):
        delete_export(folder, name)
    state = [f"{STATE}/{name}" for name in folder.sizes(STATE)]
    folder.delete([name for name in state if not name.startswith((PLAN, LEASES, OVERWRITE, TEMPORARY))])
    folder.delete([f"{DATA}/{name}" for name in data])
    folder.delete([OVERWRITE])


def delete_export(folder: Folder, name: str) -> None:
    subtitles = [each for each in folder.sizes(f"{EXPORT}/{name}") if each.endswith((".srt", ".vtt"))]
    folder.delete([f"{EXPORT}/{name}.jsonl", *(f"{EXPORT}/{name}/{each}" for each in subtitles)])


def _overwrite_state(folder: Folder) -> bytes | None:
    try:
        return folder.read(OVERWRITE)
    except FileNotFoundError:
        return None


def has_own_card(folder: Folder) -> bool:
    """Whether README.md is the user's, and so is neither replaced nor deleted."""
    try:
        return CARD_MARK.encode() not in folder.read(CARD)
    except FileNotFoundError:
        return False
