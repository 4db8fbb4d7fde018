"""`omni-batch show`: prompts and answers for people, from a finished job or a running one."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
from rich.console import Console
from rich.table import Table
from rich.text import Text

from omni_batch.arrow.python import to_rows
from omni_batch.columns.schema import answer_fields, graded_fields
from omni_batch.columns.table import Widths
from omni_batch.config import Job, Stage
from omni_batch.errors import JobError
from omni_batch.export.prompts import StoredPrompts
from omni_batch.export.report.examples import turns_of
from omni_batch.export.rows import committed_tables
from omni_batch.plan.stored import StoredJob
from omni_batch.records import Prompt
from omni_batch.secrets import redactor
from omni_batch.text import visible

SHOWN_CHARS, BRIEF_CHARS = 4000, 300
_NOTED = ("reasoning", "tool_calls", "attempts", "accepted")

Line = tuple[str, Any]  # a label and a value


def show(
    stored: StoredJob,
    job: Job,
    count: int,
    where: str | None = None,
    errors: bool = False,
    is_brief: bool = False,
) -> None:
    """The rows of the latest stage that has any. `is_brief` leaves out the prompts."""
    console, hide, left = Console(highlight=False), redactor(job), count
    numbers = range(len(job.stages) - 1, -1, -1)
    number = next((each for each in numbers if stored.ledger(each).progress().rows), numbers[0])

    def text(value: Any, style: str = "") -> Text:
        """As `Text`, nothing in it is taken for rich's markup."""
        whole, most = str(value), BRIEF_CHARS if is_brief else SHOWN_CHARS
        cut = f" ... ({len(whole):,} characters)" if len(whole) > most else ""
        return Text(visible(hide(whole[: most + 4096])[:most]) + cut, style)

    for table in committed_tables(stored, number, where, errors) if count else ():
        table = table.slice(0, left)
        prompts = [
            [None] * len(table) if is_brief else _prompts(stored, job, n, table) for n in range(number + 1)
        ]
        for row, *asked in zip(to_rows(table), *prompts, strict=True):
            grid = Table.grid(padding=(0, 2))
            grid.add_column(style="dim", no_wrap=True)
            grid.add_column(overflow="fold")
            for stage, prompt in zip(job.stages, asked, strict=False):
                for label, value in _lines(job, stage, row, prompt):
                    grid.add_row(
                        text(f"{stage.name} {label}".strip()), text(value, "red" * (label == "error"))
                    )
            console.rule(text(_origin(job, row)), align="left", style="dim")
            console.print(grid)
        if not (left := left - len(table)):
            break
    if left == count and not is_brief:
        console.print("No row to show.")


def _prompts(stored: StoredJob, job: Job, number: int, table: pa.Table) -> list[Prompt | None]:
    """A folder may be anyone's, so no function or file that its job names is used just to look at it."""
    prompt = job.stages[number].prompt
    if not prompt.outside_keys and job.prefix(job.stages[number]) + "request_hash" in table.column_names:
        # Media that the output does not keep are left out, and the hash of what remains says nothing.
        kept = {
            key: [n for n in getattr(prompt, key) if n in table.column_names]
            for key in ("images", "audio", "video")
        }
        shown = job.with_prompt_keys(number, kept)
        record = stored.record if shown.stages == job.stages else {}
        with suppress(JobError):
            return StoredPrompts(shown, number, table.schema, record)(table)
    return [None] * len(table)


def _lines(job: Job, stage: Stage, row: dict[str, Any], prompt: Prompt | None) -> Iterator[Line]:
    prefix = job.prefix(stage)
    if prefix + "error" not in row:
        return
    if isinstance(row[prefix + "error"], list):  # a later stage has gathered them
        own = [field.name for field in answer_fields(job, stage, Widths())]
        yield stage.kind.heading, row[own[0]] if stage.kind.generates else f"{len(row[own[0]]):,} gathered"
        return
    if rendered := row.get(prefix + "rendered_prompt"):
        yield "prompt", rendered
    elif prompt:
        yield from turns_of(prompt)
        yield from (
            (media.modality, media.location or f"{media.num_bytes:,} bytes") for media in prompt.media
        )
    if row[prefix + "error"] is not None:
        yield "error", f"{row[prefix + 'error_stage']}: {row[prefix + 'error']}"
    elif row[prefix + "num_prompt_tokens"] is None:
        yield stage.kind.heading, "(filtered out)" if row.get(prefix + "filtered") else "(skipped)"
    else:
        vector = row.get(prefix + "embedding")
        answer = f"{len(vector):,} numbers" if vector else stage.kind.describe(row, prefix)
        yield stage.kind.heading + " (cut off)" * (row.get(prefix + "finish_reason") == "length"), answer
        added = [field.name.removeprefix(prefix) for field in graded_fields(job, stage)]
        yield from (
            (name, value) for name in (*_NOTED, *added) if (value := row.get(prefix + name)) is not None
        )


def _origin(job: Job, row: dict[str, Any]) -> str:
    """The parts of a stage that is not the last do not say where their rows came from."""
    prefix = job.output.prefix
    parts = [row.get("file_name") or row.get(prefix + "source_file")]
    parts += [f"row {row[prefix + 'source_row']}"] if prefix + "source_row" in row else []
    pieces = (row.get(job.prefix(stage) + "piece") for stage in job.stages if stage.split)
    parts += [f"piece {piece}" for piece in pieces if isinstance(piece, int)]
    parts += [f"sample {sample}"] if (sample := row[prefix + "sample"]) else []
    return ", ".join(map(str, filter(None, parts)))
