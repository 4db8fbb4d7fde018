"""responses.jsonl: the answers to an OpenAI batch file, in the shape that `vllm run-batch` gives them."""

import json
import tempfile
import time
from collections.abc import Iterator
from http import HTTPStatus
from itertools import groupby
from operator import itemgetter

from omni_batch.arrow.python import to_python
from omni_batch.columns.schema import stage_fields
from omni_batch.columns.table import Widths
from omni_batch.config import Stage
from omni_batch.export.response_bodies import BODIES, Json, Origin
from omni_batch.plan import Plan
from omni_batch.prompts.batch_lines import canonical_url, url_objection
from omni_batch.prompts.values import without_nulls
from omni_batch.store.layout import RESPONSES
from omni_batch.store.ledger import INDEX

_COLUMNS = (
    *("generation", "reasoning", "finish_reason", "logprobs", "prompt_logprobs", "embedding"),
    *("tool_calls", "score", "speech"),
    *("num_prompt_tokens", "num_output_tokens", "error", "error_stage", "filtered"),
)
_ROWS_AT_ONCE = 256


def export_responses(plan: Plan) -> None:
    """Write one line for each request of a complete job, in order. Other sources have no such file."""
    if plan.source.format != "openai_batch":
        return
    created = int(time.time())
    with tempfile.NamedTemporaryFile(prefix="omni_batch-responses-") as file:
        for index, (request, samples) in enumerate(zip(_requests(plan), _answers(plan), strict=True)):
            line = _line(plan, f"{plan.digest[:12]}-{index}", created, request, samples)
            file.write(line.encode(errors="backslashreplace") + b"\n")
        file.flush()
        plan.folder.upload(RESPONSES, file.name)


def _requests(plan: Plan) -> Iterator[Json]:
    """From the source, since the output need not keep these columns."""
    names = ["custom_id", "url", "body"]
    for batch in plan.source.read(range(plan.source.num_rows), names):
        for values in zip(*(to_python(batch.table[name]) for name in names), strict=True):
            yield dict(zip(names, values, strict=True))


def _answers(plan: Plan) -> Iterator[list[Json]]:
    """The samples of each row."""
    job, stage = plan.job, plan.job.stages[-1]
    present = {field.name for field in stage_fields(job, stage, Widths())}
    names = {job.prefix(stage) + name: name for name in _COLUMNS if job.prefix(stage) + name in present}
    for part in plan.ledger(len(job.stages) - 1).read(range(plan.source.num_rows), [*names, INDEX]):
        batches = part.rename_columns(names).to_batches(_ROWS_AT_ONCE)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from (list(samples) for _, samples in groupby(rows, itemgetter(INDEX)))


def _line(plan: Plan, name: str, created: int, request: Json, samples: list[Json]) -> str:
    custom_id = request["custom_id"] or ""  # a line that is not JSON has none

    def line(error: Json | None, body: Json | None) -> str:
        response = {"status_code": error["code"] if error else 200, "request_id": f"req_{name}", "body": body}
        head = {"id": f"batch_req_{name}", "custom_id": custom_id}
        whole = {**head, "response": response, "error": error and {"error": error}}
        return json.dumps(whole, ensure_ascii=False, default=str)

    stage = plan.job.stages[-1]
    try:
        if error := _error(stage, request["url"], samples):
            return line(error, None)
        asked = request["body"] if isinstance(request["body"], dict) else {}
        body = BODIES[canonical_url(request["url"])]
        return line(None, body(Origin(name, created, stage.model.name), without_nulls(asked), samples))
    except Exception as cause:  # a request may hold anything, if a function or a template stood in for it
        message = f"the answer is in data/, but cannot be written as a response to this request: {cause}"
        return line(_error_of(HTTPStatus.INTERNAL_SERVER_ERROR, message), None)


def _error(stage: Stage, url: str | None, samples: list[Json]) -> Json | None:
    status, failed = HTTPStatus.BAD_REQUEST, next((each for each in samples if each["error"]), None)
    if failed:
        message = failed["error"]
        status = HTTPStatus.INTERNAL_SERVER_ERROR if failed["error_stage"] == "engine" else status
    elif objection := url_objection(url, stage.kind):
        message = objection
    elif all(each.get("filtered") for each in samples):
        message = "the job's function filtered this request out."
    else:
        return None
    return _error_of(status, message)


def _error_of(status: HTTPStatus, message: str) -> Json:
    kind = "BadRequestError" if status == HTTPStatus.BAD_REQUEST else "InternalServerError"
    return {"message": message, "type": kind, "param": None, "code": status.value}
