import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import huggingface_hub.constants
import pytest

from omni_batch.errors import RunError
from omni_batch.export import publish as publishing
from omni_batch.export.publish import publish
from omni_batch.export.summary import record_run
from tests.jobs import planned, work

TOKEN = "hf_" + "x" * 34
OLD_PART = "data/part-000000000000-000000000999.parquet"


class Hub(ThreadingHTTPServer):
    """As much of the hub's API as uploading to the dataset `acme/out` needs."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.private = None  # until the repository exists
        self.files = {}
        self.commits = []  # the paths that each touched
        self.refuses = False


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        if "/tree/" in self.path:
            self.answer([{"type": "file", "path": name, "size": 1, "oid": "0"} for name in hub.files])
        else:
            self.answer({"id": "acme/out", "private": hub.private, "sha": "0" * 40})

    def do_POST(self):
        hub, path = self.server, urlsplit(self.path).path
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if hub.refuses and path.endswith("/preupload/main"):
            self.answer({"error": f"no write access for {self.headers['Authorization']}"}, 403)
        elif path == "/api/repos/create":
            exists = hub.private is not None
            hub.private = hub.private if exists else json.loads(body)["visibility"] == "private"
            self.answer({"url": f"{hub.url}/datasets/acme/out"}, 409 if exists else 200)
        elif path == "/api/datasets/acme/out/preupload/main":
            self.answer({"files": [self.upload_mode(file["path"]) for file in json.loads(body)["files"]]})
        elif path == "/api/datasets/acme/out/commit/main":
            self.commit([json.loads(line) for line in body.splitlines()][1:])
        else:
            self.answer({}, 200 if path == "/api/validate-yaml" else 404)

    def upload_mode(self, name):
        content = self.server.files.get(name)
        oid = content and hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()
        return {"path": name, "uploadMode": "regular", "shouldIgnore": False, "oid": oid}

    def commit(self, operations):
        hub = self.server
        for operation in operations:
            value = operation["value"]
            if operation["key"] == "file":
                hub.files[value["path"]] = base64.b64decode(value["content"])
            else:
                del hub.files[value["path"]]
        hub.commits.append([operation["value"]["path"] for operation in operations])
        self.answer({"commitUrl": f"{hub.url}/datasets/acme/out/commit/{'0' * 40}", "commitOid": "0" * 40})

    def answer(self, value, status=200):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(monkeypatch):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield server
        server.shutdown()


def finished(root, rows=range(24), failing=(), **output):
    plan = planned(root, output={"hub_repo": "acme/out", **output})
    work(plan, rows, failing)
    record_run(plan, rows, {"status": "complete"})
    plan.folder.write("report.html", b"<p>")
    return plan


def contents(plan):
    names = ["README.md", "summary.json", "report.html", *(f"data/{n}" for n in plan.folder.sizes("data"))]
    return {name: plan.folder.read(name) for name in names}


@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_the_output_goes_to_a_private_repository_without_its_state(tmp_path, hub, format):
    plan = finished(tmp_path, format=format)
    plan.folder.write("notes.txt", b"the user's own")
    publish(plan)
    assert hub.private is True
    assert hub.files == contents(plan)
    publish(plan)
    assert len(hub.commits) == 1


def test_a_public_repository_needs_consent_and_gets_no_report(tmp_path, hub):
    hub.private = False
    with pytest.raises(RunError, match=r"is public.*output\.hub_private=false"):
        publish(finished(tmp_path))
    assert hub.files == {}
    plan = finished(tmp_path, hub_private=False)
    publish(plan)
    assert hub.files.keys() == contents(plan).keys() - {"report.html"}


def test_stale_parts_go_and_other_files_stay(tmp_path, hub):
    hub.private, hub.files = True, {OLD_PART: b"old", "LICENSE": b"mine"}
    plan = finished(tmp_path)
    publish(plan)
    assert hub.files == contents(plan) | {"LICENSE": b"mine"}


@pytest.mark.parametrize("names", [["README.md", "train.jsonl"], [OLD_PART, "data/train.parquet"]])
def test_another_dataset_is_left_alone(tmp_path, hub, names):
    hub.private, hub.files = True, dict.fromkeys(names, b"theirs")
    with pytest.raises(RunError, match=f"did not write .{names[1]}"):
        publish(finished(tmp_path))
    assert hub.commits == []


def test_a_remote_output_goes_up_in_batches_with_the_card_last(tmp_path, hub, monkeypatch):
    monkeypatch.setattr(publishing, "STAGED_BYTES", 1)
    hub.private, hub.files = True, {OLD_PART: b"old"}
    plan = finished(tmp_path, path=f"memory://{tmp_path}/out")
    publish(plan)
    assert hub.files == contents(plan)
    assert [len(paths) for paths in hub.commits[:2]] == [2, 1]
    assert OLD_PART in hub.commits[0] and "README.md" in hub.commits[2]


def test_a_failure_hides_the_token_and_is_retried(tmp_path, hub):
    plan, hub.refuses = finished(tmp_path), True
    with pytest.raises(RunError, match="no write access") as failure:
        publish(plan)
    assert TOKEN not in str(failure.value)
    hub.refuses = False
    publish(plan)
    assert hub.files == contents(plan)


@pytest.mark.parametrize("state", [{"rows": range(10)}, {"failing": range(12)}, {"hub_repo": None}])
def test_only_a_complete_job_that_asks_is_uploaded(tmp_path, hub, state):
    publish(finished(tmp_path, **state))
    assert hub.private is None
