"""The command line: arguments in, an exit status out."""

import json
import os
import sys
from contextlib import nullcontext
from typing import Any, NoReturn

from omni_batch.cluster.sweep import swept_jobs
from omni_batch.config import Job
from omni_batch.config.load import job_files, load_command
from omni_batch.errors import JobError, RunError, Stopped
from omni_batch.signals import stoppable

EXIT_STATUS = {RunError: 1, JobError: 2, Stopped: 75}
MULTIRUN = {"-m", "--multirun"}

USAGE = """\
usage: python -m omni_batch job=NAME [key=value ...]
       python -m omni_batch --multirun job=NAME key=one,two [key=value ...]
       python -m omni_batch status OUTPUT_FOLDER [--json]

NAME is ./jobs/NAME.yaml, a bundled job, or a path ending in .yaml. Any key of the job can be
overridden, such as sampling.max_tokens=64 or engine.max_model_len=4096. cluster=ray and
cluster=slurm run it on a cluster; run.shard=i/n does one of n equal parts.

Exit status: 0 complete, 1 failed, 2 the job is wrong, 75 stopped (the same command resumes it).

Jobs:"""


def main() -> NoReturn:
    status = 0
    try:
        with stoppable():
            _dispatch(sys.argv[1:])
    except (JobError, RunError, Stopped) as error:
        print(f"omni_batch: {error}", file=sys.stderr)
        status = next(code for kind, code in EXIT_STATUS.items() if isinstance(error, kind))
    sys.stdout.flush()
    # All is committed. A normal exit would wait for background reads, perhaps of a stalled URL.
    os._exit(status)


def _dispatch(arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(_help())
    elif arguments[:1] == ["status"]:
        _status(arguments[1:])
    elif not any(argument.startswith("job=") for argument in arguments):
        raise JobError(f"job: name the job to run.\n\n{_help()}")
    elif MULTIRUN & set(arguments):
        _run(swept_jobs([argument for argument in arguments if argument not in MULTIRUN]))
    else:
        _run([load_command(arguments)])


def _run(jobs: list[Job]) -> None:
    from omni_batch.runner.job import run_job
    from omni_batch.runner.workers import keep_engine

    with keep_engine() if len(jobs) > 1 else nullcontext():
        for job in jobs:
            summary = run_job(job)
            if not job.run.dry_run:
                print(_closing_words(summary), flush=True)


def _status(arguments: list[str]) -> None:
    from omni_batch.status import describe, job_status

    rest = [argument for argument in arguments if argument != "--json"]
    if any(argument.startswith("job=") for argument in rest):
        output = load_command(rest).output
        status = job_status(output.path, output.storage_options)
    elif len(rest) == 1:
        status = job_status(rest[0])
    else:
        raise JobError("status: give one output folder, or job=NAME with its overrides.")
    print(json.dumps(status, indent=2) if "--json" in arguments else describe(status))


def _help() -> str:
    lines = [USAGE]
    for name, file in sorted(job_files().items()):
        first = file.read_text(errors="replace").partition("\n")[0]
        lines.append(f"  {name:<14}{first.removeprefix('#').strip() if first.startswith('#') else ''}")
    return "\n".join(lines)


def _closing_words(summary: dict[str, Any]) -> str:
    timings = summary["timings"]
    lines = [
        f"{summary['status']}: {summary['rows']:,} of {summary['source']['rows']:,} rows, "
        f"{summary['errors']:,} errors, {summary['cut_off']:,} answers cut off"
    ]
    if timings.get("rows_per_s"):
        lines.append(
            f"computed {summary['rows_computed']:,} in {timings['total_s']:.1f} s: "
            f"{timings['rows_per_s']:,.2f} rows/s and {timings['tokens_per_s']:,.0f} tokens/s "
            f"after {timings['startup_s']:.1f} s of start-up"
        )
    return "\n".join([*lines, f"output: {summary['job']['output']['path']}"])
