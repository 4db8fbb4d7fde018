"""The output holds no prompts, so they are built again from its columns, and checked by their hashes."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from omni_batch.columns.schema import earlier_fields
from omni_batch.config import Job
from omni_batch.errors import JobError, RowError
from omni_batch.pipeline.order import request_digest
from omni_batch.plan.hashing import Hashing
from omni_batch.prompts import PromptBuilder
from omni_batch.records import Prompt


class StoredPrompts:
    def __init__(self, job: Job, number: int, schema: pa.Schema, record: Mapping[str, Any]) -> None:
        """`schema` is the output's, and `record` its stored plan. Raises JobError if they are not enough."""
        stage, salts = job.stages[number], record.get("salts")
        self._hashing = Hashing(bytes.fromhex(salts[number]), False) if salts else None
        self._hash_column = job.prefix(stage) + "request_hash"
        if any(each.gather for each in job.stages[number + 1 :]):
            raise JobError("a later stage gathers this stage's answers.")
        # An input column that has the name of a later column is in the output as input_NAME.
        earlier = earlier_fields(job, number).names
        self._names = {name: name for name in schema.names}
        for name in set(schema.names) - set(earlier):
            self._names[name] = f"input_{name}" if f"input_{name}" in schema.names else name
        view = pa.schema([schema.field(stored).with_name(name) for name, stored in self._names.items()])
        try:
            self._builder = PromptBuilder(stage.prompt, view, job.limits, job.run.stall_timeout_s, stage.kind)
        except JobError as error:
            raise JobError(f"the output must keep the prompt's columns; see output.keep. {error}") from None
        for each in (job.stages[n].split for n in job.branching(number).split_stages):
            if each and each.column in self._builder.columns and (each.cuts_media or each.column in earlier):
                raise JobError(f"the output does not hold the pieces of {each.column!r}.")
        self.columns = [self._hash_column, *(self._names[name] for name in self._builder.columns)]

    def __call__(self, table: pa.Table) -> list[Prompt | None]:
        """None for a row whose prompt does not come out as the one that was answered."""
        inputs = {name: table[self._names[name]] for name in self._builder.columns}
        prompts = self._builder.build(pa.table(inputs) if inputs else table)
        return list(map(self._checked, prompts, table[self._hash_column].to_pylist()))

    def _checked(self, prompt: Prompt | RowError, digest: str | None) -> Prompt | None:
        if isinstance(prompt, RowError):
            return None
        # Media that are not embedded are hashed by their content, which is not fetched again.
        if not self._hashing or not digest or any(media.content is None for media in prompt.media):
            return prompt
        hashed = self._hashing.prepared(prompt)
        assert isinstance(hashed, Prompt)
        return prompt if request_digest(hashed, self._hashing.salt)[0][:16] == digest[:16] else None
