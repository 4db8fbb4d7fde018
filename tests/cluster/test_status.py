import json
import shutil
import time

import pytest

from omni_batch import JobError
from omni_batch.export.summary import record_run
from omni_batch.status import describe, job_status
from omni_batch.store.layout import LEASES, span_name
from tests.jobs import planned, work


def hold(plan, rows, heartbeat_age_s=0, idle_s=0):
    """The lease of a shard on another machine."""
    status = {"rows_per_s": 2, "loaded": True, "advanced": time.time() - idle_s}
    record = {"pid": 7, "started": 0, "machine": "other", "host": f"node{rows.start}", "status": status}
    record["heartbeat"] = time.time() - heartbeat_age_s
    plan.folder.write(f"{LEASES}/{span_name(rows)}.0.json", json.dumps(record).encode())


def test_status_reads_only_the_output_folder(tmp_path):
    plan = planned(tmp_path, 100)
    work(plan, range(20), failing={3, 4})
    (tmp_path / "in.parquet").unlink()
    shutil.rmtree(tmp_path / "model")
    hold(plan, range(20, 45), heartbeat_age_s=-60)  # ahead, so that it is live however slowly the test runs
    hold(plan, range(45, 60), heartbeat_age_s=90)
    hold(plan, range(60, 80), heartbeat_age_s=-60, idle_s=700)
    before = sorted(tmp_path.rglob("*"))

    status = job_status(str(tmp_path / "out"))

    assert sorted(tmp_path.rglob("*")) == before
    figures = ("status", "rows", "total_rows", "errors", "rows_per_s", "seconds_left", "unattended")
    assert [status[key] for key in figures] == ["running", 20, 100, 2, 2, 40, [[45, 100]]]
    text = describe(json.loads(json.dumps(status)))
    assert "2 decode: cannot decode" in text
    assert "rows 45 to 59, process 7 on node45: no heartbeat" in text
    assert "rows 60 to 79, process 7 on node60: no row finished" in text


def test_status_follows_a_job_to_its_end(tmp_path):
    plan = planned(tmp_path, 30)
    for rows, expected in ((range(10, 20), [[0, 10], [20, 30]]), (range(30), [])):
        work(plan, rows)
        record_run(plan, rows, {"status": "complete"})
        status = job_status(str(tmp_path / "out"))
        assert (status["status"], status["unattended"]) == (
            "incomplete" if expected else "complete",
            expected,
        )


def test_a_folder_with_no_job_is_named(tmp_path):
    with pytest.raises(JobError, match="no job has been started"):
        job_status(str(tmp_path))
