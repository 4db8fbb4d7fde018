"""The command line: arguments in, an exit status out."""

import os
import sys
from typing import Any, NoReturn

from omni_batch.config.load import job_files, load_job
from omni_batch.errors import JobError, RunError, Stopped
from omni_batch.signals import stoppable

EXIT_STATUS = {RunError: 1, JobError: 2, Stopped: 75}

USAGE = """\
usage: python -m omni_batch job=NAME [key=value ...]

NAME is ./jobs/NAME.yaml, a bundled job, or a path ending in .yaml. Any key of the job can be
overridden, such as sampling.max_tokens=64 or engine.max_model_len=4096.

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
        return
    names = [argument.removeprefix("job=") for argument in arguments if argument.startswith("job=")]
    if not names:
        raise JobError(f"job: name the job to run.\n\n{_help()}")
    job = load_job(names[-1], [argument for argument in arguments if not argument.startswith("job=")])
    from omni_batch.runner.job import run_job

    print(_closing_words(run_job(job)))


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
            f"computed {summary['rows_computed']:,} in {timings['total_s']:.1f} s: {timings['rows_per_s']:,.2f} "
            f"rows/s and {timings['tokens_per_s']:,.0f} tokens/s after {timings['startup_s']:.1f} s of start-up"
        )
    return "\n".join([*lines, f"output: {summary['job']['output']['path']}"])
