"""`omni_batch.run` on an engine that is already loaded. Arguments: job file, result file, files of rows."""

import json
import sys
import time
from pathlib import Path

from benchmarks.contenders import token_ids

import omni_batch


def main():
    job_file, result_file, *files = map(Path, sys.argv[1:])
    job, output, runs = json.loads(job_file.read_text()), job_file.with_suffix(""), []

    def run(**source):
        omni_batch.run(job, source=source, output={"path": output}, run={"overwrite": True})

    with omni_batch.keep_engine():
        run(path=files[-1], limit=1)
        for file in files:
            started = time.monotonic()
            run(path=file)
            runs.append({"seconds": time.monotonic() - started, **token_ids(output)})
    result_file.write_text(json.dumps(runs))


if __name__ == "__main__":
    main()
