"""The ways a job goes wrong. Each has its own consequence, so none stands in for another."""

import difflib
from collections.abc import Iterable
from typing import Literal

ErrorStage = Literal["read", "template", "decode", "render", "validate", "engine", "function"]


class JobError(Exception):
    """The job itself is wrong. Raised before any weights load; exit status 2."""


class RunError(Exception):
    """The run cannot go on (storage, the engine, too many bad rows); exit status 1."""


class Stopped(Exception):
    """The run stopped early with its work committed, and running it again resumes it; exit status 75."""


class RowError(Exception):
    """One row is bad. It becomes an error row and the job goes on."""

    def __init__(self, stage: ErrorStage, message: str) -> None:
        super().__init__(stage, message)
        self.stage = stage
        self.message = message

    def __str__(self) -> str:
        return self.message


def suggest(name: str, known: Iterable[str]) -> str:
    """The sentence to append to a message about an unknown name; empty if nothing is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
