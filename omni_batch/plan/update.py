"""`run.update`: the job runs in a folder of its own within the output, whose rows then replace the old ones.

Once APPLYING is written there is no way back, and whoever finds it finishes the move. The old rows go before
the plan is replaced and the new ones come after, so the folder only ever holds rows of its plan.
"""

from collections.abc import Callable

from omni_batch.io.folder import STATE, Folder
from omni_batch.plan.record import StoredPlan, edition_of, read_plan
from omni_batch.store.layout import (
    APPLYING,
    CLAIMS,
    DATA,
    DERIVED,
    EVERY_ROW,
    FLAGS,
    FORMAT_VERSION,
    PART_NAME,
    PLAN,
    STAGES,
    UPDATES,
)
from omni_batch.store.lease import Busy, Lease

_ROW_STATE = (STAGES, CLAIMS, FLAGS)


def update_folder(output: Folder, edition: int) -> Folder:
    return output.below(f"{UPDATES}/{edition}")


def unfinished_updates(output: Folder, stored: StoredPlan) -> list[tuple[Folder, StoredPlan]]:
    """Oldest first. Only the last is resumed. The others were abandoned, but their answers are reused."""
    editions = sorted(int(name) for name in output.below(UPDATES).entries() if name.isdecimal())
    folders = [update_folder(output, edition) for edition in editions if edition > edition_of(stored)]
    found = [(folder, read_plan(folder)) for folder in folders]
    return [(folder, plan) for folder, plan in found if plan and plan["format_version"] == FORMAT_VERSION]


def edition_being_applied(output: Folder) -> int | None:
    try:
        return int(output.read(APPLYING))
    except FileNotFoundError:
        return None


def is_being_applied(output: Folder, edition: int) -> bool:
    """Also true once it has been applied."""
    return edition_being_applied(output) == edition or _edition_in(output) == edition


def apply_update(output: Folder, edition: int, rows: int | None = None) -> bool:
    """Move an update of that many rows into place or, with no `rows`, finish a move that was interrupted.

    False if a runner is in the way, or if the update has grown or been given up since.
    """
    if edition_being_applied(output) is None and _edition_in(output) == edition:
        return True
    held = Lease(output, EVERY_ROW)
    try:
        with held.held():
            if (begun := edition_being_applied(output)) is None:
                updates = unfinished_updates(output, read_plan(output) or {})
                if not updates or (edition_of(updates[-1][1]), updates[-1][1]["rows"]) != (edition, rows):
                    return _edition_in(output) == edition
                output.write(APPLYING, str(edition).encode())
            _move_into_place(output, begun or edition, held.check)
            return begun in (None, edition)
    except Busy:
        if rows is None:
            raise
        return False


def _edition_in(output: Folder) -> int:
    return edition_of(read_plan(output) or {})


def _move_into_place(output: Folder, edition: int, check_lease: Callable[[], None]) -> None:
    place = f"{UPDATES}/{edition}"
    if _edition_in(output) != edition:
        plan = output.read(f"{place}/{PLAN}")
        parts = [f"{DATA}/{name}" for name in output.sizes(DATA) if PART_NAME.fullmatch(name)]
        state = [f"{directory}/{name}" for directory in _ROW_STATE for name in output.sizes(directory)]
        for names in (DERIVED, parts, state):
            check_lease()
            output.delete(names)
        check_lease()
        output.write(PLAN, plan)
    directories = (*_ROW_STATE, f"{STATE}/logs", DATA)
    moved = [f"{each}/{name}" for each in directories for name in output.sizes(f"{place}/{each}")]
    output.move({f"{place}/{name}": name for name in moved})
    check_lease()
    output.delete_tree(UPDATES)
    output.delete([APPLYING])
