"""Render the sample in a process of its own, which keeps vLLM and all that it prints to itself."""

import pickle
import subprocess
import tempfile
from pathlib import Path

from omni_batch.backend.measures import Findings, Order
from omni_batch.backend.messages import StageSettings, Work
from omni_batch.columns.table import included
from omni_batch.config import Job
from omni_batch.dry_run.sample import FIRST_ROWS, InputSample
from omni_batch.errors import RunError
from omni_batch.hardware import granted_memory_bytes
from omni_batch.io.child import module_command, with_our_path
from omni_batch.pipeline.multi_turn import next_request
from omni_batch.records import Prompt
from omni_batch.worker.environment import worker_environment

RENDER_S = 15


def render(job: Job, sample: InputSample) -> Findings:
    order = Order(
        [StageSettings(stage, included(job, stage), job.limits) for stage in job.stages],
        [
            Work(request.id, next_request(request.prompt), "")
            for request in sample.requests[: sample.fetched]
            if isinstance(request.prompt, Prompt)
        ],
        FIRST_ROWS,
        RENDER_S,
        len(sample.rows),
        granted_memory_bytes(),
    )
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
