"""Where an input row becomes several. A *branch* is one piece, or one earlier sample, as a stage's input."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from omni_batch.config.engine import whole_number


@dataclass(frozen=True)
class Branching:
    """What follows for one stage from its own keys and those of the stages before it."""

    prefix: str  # of its columns
    draws: int  # samples of each request, unless a row says otherwise
    splits: bool
    retries: bool
    follows_branches: bool  # the stage before it may give an input row several output rows
    has_branches: bool  # it may have several requests for an input row
    carries: bool  # its parts hold the earlier stages' columns too, as positions no longer tell their rows
    split_stages: tuple[int, ...]  # whose pieces its rows are for; none from before a gather

    @property
    def multiplies(self) -> bool:
        return self.has_branches or self.draws > 1


def stage_prefix(output_prefix: str, name: str) -> str:
    return output_prefix + (f"{name}_" if name else "")


def branchings(output_prefix: str, stages: Iterable[Mapping[str, Any]]) -> list[Branching]:
    """From a job's stages, or from those of a stored plan."""
    found: list[Branching] = []
    for number, stage in enumerate(stages):
        last = found[-1] if found else None
        follows, splits = bool(last and last.multiplies), bool(stage.get("split"))
        inherits = follows and not stage.get("gather")
        draws = whole_number(stage["sampling"].get("n"), 1)
        found.append(
            Branching(
                prefix=stage_prefix(output_prefix, stage["name"]),
                draws=draws,
                splits=splits,
                retries=bool(stage.get("retry")),
                follows_branches=follows,
                has_branches=splits or inherits,
                carries=bool(last and last.carries) or splits or draws > 1,
                split_stages=(*(last.split_stages if last and inherits else ()), *[number] * splits),
            )
        )
    return found
