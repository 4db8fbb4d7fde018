"""`retry`: each sample that is not accepted is drawn again, in the running batch."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from blake3 import blake3

from omni_batch.arrow.python import to_python
from omni_batch.backend.messages import Result
from omni_batch.columns.arrays import result_columns
from omni_batch.columns.schema import graded_fields
from omni_batch.columns.table import Answer, Widths
from omni_batch.config import Job
from omni_batch.pipeline.grading import Grader
from omni_batch.pipeline.groups import Steps
from omni_batch.pipeline.order import Request
from omni_batch.pipeline.postprocess import stored_message
from omni_batch.records import Prompt
from omni_batch.secrets import redactor


class Retries:
    def __init__(
        self, job: Job, number: int, grader: Grader, one_try: Callable[[Prompt, str], Steps]
    ) -> None:
        """`one_try` takes a prompt and a suffix for its seeds."""
        self._job, self._stage, self._grader, self._one_try = job, job.stages[number], grader, one_try

    def __call__(self, row: Request) -> Steps:
        retry, prompt = self._stage.retry, row.valid_prompt
        assert retry is not None
        result = yield from self._one_try(prompt, "")
        samples = self._graded(row, result.samples, 1)
        for attempt in range(2, retry.attempts + 1):
            rejected = [place for place, sample in enumerate(samples) if sample.accepted is False]
            if not rejected:
                break
            sampling = _with_new_seed(prompt.sampling or {}, attempt) | retry.sampling | {"n": len(rejected)}
            result = yield from self._one_try(replace(prompt, sampling=sampling), f":try {attempt}")
            drawn = self._graded(row, result.samples, attempt)
            if error := result.error:
                message = stored_message(error, redactor(self._job))
                drawn = [Answer(error=message, error_stage=error.stage) for _ in rejected]
            for place, sample in zip(rejected, drawn, strict=False):
                samples[place] = sample
        return Result(result.request_id, samples) if samples else result

    def _graded(self, row: Request, samples: list[Answer], attempt: int) -> list[Answer]:
        """Rows that share a request agree in all that the grader reads, so the first stands for them all."""
        if not samples:
            return []
        job, prefix = self._job, self._job.prefix(self._stage)
        samples = [msgspec.structs.replace(sample, attempts=attempt) for sample in samples]
        own = result_columns(job, self._grader.answering, Widths(), samples)
        own = self._grader.graded(row.carried.take(np.full(len(samples), row.positions[0])), own)
        added = {field.name: to_python(own[field.name]) for field in graded_fields(job, self._stage)}
        for place, sample in enumerate(samples):
            if (error := own[prefix + "error"][place].as_py()) is not None:
                samples[place] = Answer(error=error, error_stage=own[prefix + "error_stage"][place].as_py())
                continue
            sample.accepted = own[prefix + "accepted"][place].as_py()
            sample.filtered = prefix + "filtered" in own and own[prefix + "filtered"][place].as_py()
            sample.graded = {name: values[place] for name, values in added.items()}
        return samples


def _with_new_seed(sampling: dict[str, Any], attempt: int) -> dict[str, Any]:
    """A row's own seed is used as it is, and would give every try the same draw."""
    if sampling.get("seed") is None:
        return sampling
    return sampling | {"seed": int.from_bytes(blake3(f"{sampling['seed']}:{attempt}".encode()).digest(7))}
