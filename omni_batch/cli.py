"""The command line: arguments in, an exit status out."""

import argparse
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NoReturn

from omni_batch.cluster.sweep import swept_jobs
from omni_batch.config import Job
from omni_batch.config.load import job_files, load_command, load_exports
from omni_batch.errors import JobError, RunError, Stopped
from omni_batch.secrets import redactor, storage_redactor
from omni_batch.signals import stoppable
from omni_batch.terminal import best_effort_output
from omni_batch.text import visible

EXIT_STATUS = {RunError: 1, JobError: 2, Stopped: 75}
MULTIRUN = {"-m", "--multirun"}
FIRST_ANSWERS = 3
TRACEBACK_VARIABLE = "OMNI_BATCH_TRACEBACK"
# Counts in the summary that are mentioned where there are any.
MENTIONED = {
    "unparsed": "JSON answers not parsed",
    "filtered": "rows filtered out",
    "truncated": "prompts truncated",
}

USAGE = """\
usage: omni-batch model=NAME source=PATH "prompt.user=Text with {{ column }}" output=FOLDER
       omni-batch JOB [key=value ...]
       omni-batch --multirun JOB key=one,two [key=value ...]
       omni-batch show FOLDER [-n 20] [--where EXPRESSION] [--errors]
       omni-batch status FOLDER [--json]
       omni-batch export FOLDER [NAME.as=messages NAME.where=EXPRESSION ...]
       omni-batch doctor

JOB is a path ending in .yaml, or job=NAME for ./jobs/NAME.yaml or a bundled job. Any key can be
overridden, such as sampling.max_tokens=64. run.dry_run=true shows the prompts, and run.estimate=100
projects the cost. cluster=ray and cluster=slurm run on a cluster; run.shard=i/n does one of n equal
parts. doctor checks this machine and its vLLM. python -m omni_batch is the same command.

Exit status: 0 complete, 1 failed, 2 the job is wrong, 75 stopped (the same command resumes it).

Jobs:"""


def main() -> NoReturn:
    status = 0
    try:
        with stoppable(), _reported_as(RunError, storage_redactor(sys.argv, {})):
            _dispatch(sys.argv[1:])
    except (JobError, RunError, Stopped) as error:
        with best_effort_output():
            print(f"omni_batch: {visible(str(error))}", file=sys.stderr, flush=True)
        status = next(code for kind, code in EXIT_STATUS.items() if isinstance(error, kind))
    # All is committed. A normal exit would wait for background reads, perhaps of a stalled URL.
    os._exit(status)


@contextmanager
def _reported_as(kind: type[Exception], hide: Callable[[str], str]) -> Iterator[None]:
    """Turn an error that nothing foresaw into a message."""
    try:
        yield
    except JobError, RunError, Stopped:
        raise
    except Exception as error:
        if os.environ.get(TRACEBACK_VARIABLE):
            raise kind(hide(traceback.format_exc())) from None
        cause = hide(f"{type(error).__name__}: {error}")[:2000]
        raise kind(f"{cause}\nSet {TRACEBACK_VARIABLE}=1 to see where that happened.") from None


def _dispatch(arguments: list[str]) -> None:
    commands = {"show": _show, "status": _status, "export": _export, "doctor": _doctor}
    if {"-h", "--help"} & set(arguments):
        print(_help(), flush=True)
    elif not arguments:
        raise JobError(f"name the job to run.\n\n{_help()}")
    elif arguments[0] in commands:
        commands[arguments[0]](arguments[1:])
    else:
        with best_effort_output():
            _run(_jobs(arguments))


def _jobs(arguments: list[str]) -> list[Job]:
    with _reported_as(JobError, storage_redactor(arguments, {})):
        if MULTIRUN & set(arguments):
            return swept_jobs([argument for argument in arguments if argument not in MULTIRUN])
        return [load_command(arguments)]


def _run(jobs: list[Job]) -> None:
    from omni_batch.api import execute
    from omni_batch.io.folder import Folder
    from omni_batch.plan.make import overwrites_alone
    from omni_batch.runner.workers import keep_engine
    from omni_batch.store.ownership import begin_overwriting, end_overwriting

    overwritten = []
    with keep_engine() if len(jobs) > 1 else nullcontext():
        for job in jobs:
            with _reported_as(RunError, redactor(job)):
                summary = execute(job)
            if job.run.dry_run or job.run.estimate:
                continue
            _print_first_answers(job, summary)
            print(visible(_closing_words(summary)), flush=True)
            # A sweep is unfinished until its last job is, and running it again must not delete the others.
            if overwrites_alone(job) and job is not jobs[-1] and summary["status"] == "complete":
                overwritten.append(Folder(job.output.path, job.output.storage_options))
                begin_overwriting(overwritten[-1])
    for folder in overwritten:
        end_overwriting(folder)


def _print_first_answers(job: Job, summary: dict[str, Any]) -> None:
    from omni_batch.plan.stored import StoredJob
    from omni_batch.show import show

    if summary["status"] == "complete" and summary["rows_computed"]:
        with suppress(Exception):  # the job is complete, and nothing here may say otherwise
            show(
                StoredJob.open("show", job.output.path, job.output.storage_options),
                job,
                FIRST_ANSWERS,
                is_brief=True,
            )


def _show(arguments: list[str]) -> None:
    from omni_batch.plan.stored import StoredJob
    from omni_batch.show import show

    parser = argparse.ArgumentParser("omni-batch show")
    parser.add_argument("folder")
    parser.add_argument("-n", type=int, default=20)
    parser.add_argument("--where")
    parser.add_argument("--errors", action="store_true")
    options = parser.parse_args(arguments)
    stored = StoredJob.open("show", options.folder)
    with best_effort_output():
        show(stored, stored.job(), max(options.n, 0), options.where, options.errors)


def _doctor(arguments: list[str]) -> None:
    if arguments:
        raise JobError(f"doctor: it takes no arguments, and was given {arguments[0]!r}.")
    from omni_batch.doctor import doctor

    with best_effort_output():
        doctor()


def _export(arguments: list[str]) -> None:
    from omni_batch.export.files import export_folder
    from omni_batch.plan.stored import StoredJob

    if not arguments:
        raise JobError("export: give an output folder, and keys such as sft.as=messages.")
    stored = StoredJob.open("export", arguments[0])
    counts = export_folder(stored, load_exports(arguments[1:], stored.job().export))
    print("\n".join(_export_lines(counts)), flush=True)


def _export_lines(counts: dict[str, int]) -> list[str]:
    return [f"exported {name}: {count:,}" for name, count in counts.items()]


def _status(arguments: list[str]) -> None:
    from omni_batch.status import describe, job_status

    rest = [argument for argument in arguments if argument != "--json"]
    if any(argument.startswith("job=") or argument.endswith((".yaml", ".yml")) for argument in rest):
        output = _jobs(rest)[0].output
        status = job_status(output.path, output.storage_options)
    elif len(rest) == 1:
        status = job_status(rest[0])
    else:
        raise JobError("status: give one output folder, or job=NAME with its overrides.")
    print(json.dumps(status, indent=2) if "--json" in arguments else describe(status), flush=True)


def _help() -> str:
    lines = [USAGE]
    for name, file in sorted(job_files().items()):
        first = file.read_text(errors="replace").partition("\n")[0] if file.is_file() else ""
        lines.append(f"  {name:<14}{first.removeprefix('#').strip() if first.startswith('#') else ''}")
    return visible("\n".join(lines))


def _closing_words(summary: dict[str, Any]) -> str:
    from omni_batch.export.summary import building_counts

    timings = summary["timings"]
    lines = [
        f"{summary['status']}: {summary['rows']:,} of {summary['source']['rows']:,} rows, "
        f"{summary['errors']:,} errors, {summary['cut_off']:,} answers cut off"
        + "".join(f", {summary[key]:,} {what}" for key, what in MENTIONED.items() if summary[key])
    ]
    if (skipped := summary["source"]["skipped"])["count"]:
        lines.append(
            f"passed over in the source: {skipped['count']:,}, such as {', '.join(skipped['examples'])}"
        )
    if failed := summary["replicas_failed"]:
        lines.append(f"{failed:,} of the replicas failed, and the others did their rows; see summary.json")
    if timings.get("rows_per_s"):
        lines.append(
            f"computed {summary['rows_computed']:,} in {timings['total_s']:.1f} s: "
            f"{timings['rows_per_s']:,.2f} rows/s and {timings['tokens_per_s']:,.0f} tokens/s "
            f"after {timings['startup_s']:.1f} s of start-up"
        )
    for stage in summary["stages"]:
        if counts := building_counts(stage):
            lines.append(f"{stage['name']}: ".lstrip(": ") + ", ".join(counts))
    lines += _export_lines(summary.get("exports", {}))
    return "\n".join([*lines, f"output: {summary['job']['output']['path']}"])
