"""The output holds no prompts, so they are built again from its columns, and checked by their hashes."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import pyarrow as pa

from omni_batch.columns.schema import (
    all_stage_fields,
    earlier_fields,
    function_fields,
    identity_fields,
    piece_fields,
)
from omni_batch.config import Job
from omni_batch.errors import JobError, RowError
from omni_batch.pipeline.order import request_digest
from omni_batch.plan.hashing import Hashing
from omni_batch.plan.identity import has_same_prompt
from omni_batch.prompts import PromptBuilder
from omni_batch.records import Prompt


class StoredPrompts:
    def __init__(self, job: Job, number: int, schema: pa.Schema, record: Mapping[str, Any]) -> None:
        """`schema` is the output's, and `record` its stored plan. Raises JobError if they are not enough."""
        stage, salts = job.stages[number], record.get("salts")
        self._hashing = Hashing(bytes.fromhex(salts[number]), False) if salts else None
        self._stage, self._settings = stage, record.get("settings", {})
        self._hash_column = job.prefix(stage) + "request_hash"
        if any(each.gather for each in job.stages[number + 1 :]):
            raise JobError("a later stage gathers this stage's answers.")
        self._names = _output_names(job, number, schema)
        view = pa.schema([schema.field(stored).with_name(name) for name, stored in self._names.items()])
        try:
            self._builder = PromptBuilder(stage.prompt, view, job.limits, job.run.stall_timeout_s, stage.kind)
        except JobError as error:
            raise JobError(f"the output must keep the prompt's columns; see output.keep. {error}") from None
        used = [self._names[name] for name in self._builder.columns]
        _check_splits(job, number, schema, used)
        self.columns = [self._hash_column, *used]

    def __call__(self, table: pa.Table) -> list[Prompt | None]:
        """None for a row whose prompt does not come out as the one that was answered."""
        inputs = {name: table[self._names[name]] for name in self._builder.columns}
        prompts = self._builder.build(pa.table(inputs) if inputs else table)
        return list(map(self._checked, prompts, table[self._hash_column].to_pylist(), strict=True))

    @cached_property
    def _is_unchanged(self) -> bool:
        return has_same_prompt(self._stage, self._settings)

    def _checked(self, prompt: Prompt | RowError, digest: str | None) -> Prompt | None:
        if isinstance(prompt, RowError):
            return None
        # Media that are not embedded are hashed by their content, which is not fetched again.
        if not self._hashing or not digest or any(media.content is None for media in prompt.media):
            return prompt if self._is_unchanged else None
        hashed = self._hashing.prepared(prompt)
        assert isinstance(hashed, Prompt)
        return prompt if request_digest(hashed, self._hashing.salt)[0][:16] == digest[:16] else None


def _output_names(job: Job, number: int, schema: pa.Schema) -> dict[str, str]:
    """The output's name for each column that a stage saw."""
    seen = [*earlier_fields(job, number), *piece_fields(job, job.stages[number])]
    added = [*identity_fields(job), *all_stage_fields(job), *function_fields(job)]
    later = {field.name for field in added} - {field.name for field in seen}
    # A conversation that is written back in place still holds its prompt.
    names = {name: name for name in schema.names if name not in later}
    conversation = [job.output.prefix + job.output.conversation] if job.output.conversation else []
    for name in (*sorted(later), *conversation):
        stored = name
        while f"input_{stored}" in schema.names:  # as `input_names` renames an input on a clash
            names[name] = stored = f"input_{stored}"
    return names


def _check_splits(job: Job, number: int, schema: pa.Schema, used: list[str]) -> None:
    """The output holds a source's text or list as the last stage's pieces, and any other column whole."""
    for splitter in job.branching(len(job.stages) - 1).split_stages:
        split = job.stages[splitter].split
        if not split or _output_names(job, splitter, schema).get(split.column) not in used:
            continue
        is_whole = split.cuts_media or split.column in earlier_fields(job, splitter).names
        if is_whole and splitter <= number:
            raise JobError(f"the output does not hold the pieces of {split.column!r}.")
        if not is_whole and splitter > number:
            raise JobError(f"a later stage splits {split.column!r}, so the output holds only its pieces.")
