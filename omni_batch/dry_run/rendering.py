"""Render the sample in a process of its own, to keep vLLM and its logging out of this one."""

import pickle
import subprocess
import tempfile
import time
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from omni_batch.backend.measures import Findings, Measure, Order
from omni_batch.backend.messages import StageSettings, Work
from omni_batch.columns.table import included
from omni_batch.config import Job
from omni_batch.dry_run.sample import FIRST_ROWS, InputSample
from omni_batch.errors import RowError, RunError
from omni_batch.hardware import granted_memory_bytes
from omni_batch.io.child import module_command, with_our_path
from omni_batch.pipeline.multi_turn import next_request
from omni_batch.pipeline.several_inputs import single_inputs
from omni_batch.records import Prompt
from omni_batch.remote.checks import check_endpoints
from omni_batch.remote.measure import measure
from omni_batch.worker.environment import worker_environment

RENDER_S = 15
USUAL_CONTEXT = 1 << 17  # for a server that does not say


def render(job: Job, sample: InputSample) -> Findings:
    check_endpoints(job)
    stages = [StageSettings(stage, included(job, stage), job.limits) for stage in job.stages]
    requests = [each for each in sample.requests[: sample.fetched] if isinstance(each.prompt, Prompt)]
    inputs = [
        (each.id, prompt) for each in requests for prompt in single_inputs(next_request(each.valid_prompt))
    ]
    works = [Work(number, prompt, "") for number, (_, prompt) in enumerate(inputs)]
    first_inputs = sum(len(each.valid_prompt.inputs or [0]) for each in requests[:FIRST_ROWS])
    found = Findings([], [], {})
    if local := [each for each in stages if not each.stage.model.endpoint]:
        own = works if local[0] is stages[0] else []
        found = _in_a_process(
            job, Order(local, own, first_inputs, RENDER_S, len(sample.rows), granted_memory_bytes())
        )
    for number, settings in enumerate(stages):
        if settings.stage.model.endpoint:
            _add_served(found, number, settings, [] if number else works)
    outcomes: dict[int, Measure | RowError] = {}
    for number, outcome in found.outcomes.items():
        request_id = inputs[number][0]
        outcomes[request_id] = _summed(outcomes[request_id], outcome) if request_id in outcomes else outcome
    return replace(found, outcomes=outcomes)


def _add_served(found: Findings, number: int, settings: StageSettings, works: list[Work]) -> None:
    from omni_batch.remote.endpoint import glance  # `openai` is slow to import

    widths, context = glance(settings)
    found.widths.insert(number, widths)
    found.contexts.insert(number, context or USUAL_CONTEXT)
    deadline = time.monotonic() + RENDER_S
    for work in takewhile(lambda _: time.monotonic() < deadline, works):
        found.outcomes[work.request_id] = measure(settings, work, found.contexts[number])


def _summed(first: Measure | RowError, other: Measure | RowError) -> Measure | RowError:
    """Combine the measures of two inputs of one request."""
    if isinstance(first, RowError) or isinstance(other, RowError):
        return first if isinstance(first, RowError) else other
    return replace(first, prompt_tokens=first.prompt_tokens + other.prompt_tokens, samples=first.samples + 1)


def _in_a_process(job: Job, order: Order) -> Findings:
    limit_s = job.run.startup_timeout_s + job.run.stall_timeout_s
    with tempfile.TemporaryDirectory(prefix="omni_batch-") as scratch:
        answer = Path(scratch, "findings")
        try:
            process = subprocess.run(
                module_command("omni_batch.worker.measure", answer),
                input=pickle.dumps(order),
                env=with_our_path(worker_environment(scratch)),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=limit_s,
            )
        except subprocess.TimeoutExpired:
            raise RunError(f"the dry run's renderer hung for {limit_s:g} s.") from None
        if process.returncode:
            last_lines = "\n".join(process.stdout.decode(errors="replace").splitlines()[-5:])
            raise RunError(f"the dry run's renderer died with status {process.returncode}:\n{last_lines}")
        findings: Findings | Exception = pickle.loads(answer.read_bytes())
    if isinstance(findings, Exception):
        raise findings
    return findings
