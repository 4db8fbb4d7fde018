"""Which files in the output folder this tool wrote, and so may delete."""

from omni_batch.errors import JobError
from omni_batch.sinks.card import has_own_card
from omni_batch.sinks.folder import Folder
from omni_batch.sinks.layout import CARD, DATA, DERIVED, LEASES, PART_NAME, PLAN, STAGES, STATE, TEMPORARY


def foreign_entries(folder: Folder) -> list[str]:
    """What a folder with no plan holds, leaving aside what file systems and desktops put there."""
    return [name for name in folder.entries() if not name.startswith(".") and name != "lost+found"]


def has_rows(folder: Folder) -> bool:
    """Whether any row of any stage is committed."""
    return any(map(PART_NAME.fullmatch, folder.sizes(DATA))) or bool(folder.sizes(STAGES))


def clear(folder: Folder) -> None:
    """Delete all but the plan, which stays until the last so that what remains is always true to it."""
    data = [name for name in folder.sizes(DATA) if not name.startswith(".")]
    if foreign := [name for name in data if not PART_NAME.fullmatch(name)]:
        raise JobError(
            f"output.path: {folder} holds {DATA}/{foreign[0]}, which omni_batch did not write and which "
            "would be read as output. Move it, or choose another folder. Nothing was deleted."
        )
    folder.delete([*DERIVED] if has_own_card(folder) else [*DERIVED, CARD])
    state = [f"{STATE}/{name}" for name in folder.sizes(STATE)]
    folder.delete([name for name in state if not name.startswith((PLAN, LEASES, TEMPORARY))])
    folder.delete([f"{DATA}/{name}" for name in data])
