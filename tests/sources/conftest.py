import hashlib
import json
import posixpath
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from omni_batch.sources import storage


@pytest.fixture(autouse=True)
def retry_at_once(monkeypatch):
    monkeypatch.setattr(storage, "RETRY_DELAYS_S", (0, 0, 0))


class Server(ThreadingHTTPServer):
    """Plain files under /files/, and as much of the hub's API as the dataset `acme/chat` needs."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.commits = {}
        self.branches = {}
        self.requests = []
        self.failures = 0  # how many of the next requests get a 503

    def commit(self, files, branch="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = {k: v.encode() if isinstance(v, str) else v for k, v in files.items()}
        self.branches[branch] = commit
        return commit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        server.requests.append(path)
        if server.failures:
            server.failures -= 1
            return self.answer(503)
        if path.startswith("/files/"):
            return self.send_file(server.files.get(path.removeprefix("/files/")))
        match = re.fullmatch(r"(?:/api)?/datasets/acme/chat(?:/([\w-]+)/([^/]+)/?(.*))?", path)
        if not match:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        action, revision, name = match.groups()
        commit = server.branches.get(revision or "main", revision)
        if commit not in server.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        files = server.commits[commit]
        if action == "resolve":
            return self.send_file(files.get(name))
        if action == "tree":
            return self.send_tree(files, name)
        return self.answer(200, body=json.dumps({"id": "acme/chat", "sha": commit}).encode())

    do_HEAD = do_GET

    def send_tree(self, files, folder):
        entries = {}
        for name, content in files.items():
            entry = {"type": "file", "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            while name:
                entries[name] = entry | {"path": name}
                name, entry = posixpath.dirname(name), {"type": "directory", "oid": "0"}
        recursive = "recursive=true" in self.path.lower()
        shown = [
            entry
            for name, entry in entries.items()
            if posixpath.dirname(name) == folder
            or (recursive and f"/{name}".startswith(f"/{folder}/".replace("//", "/")))
        ]
        return self.answer(200, body=json.dumps(shown).encode()) if shown else self.send_file(None)

    def send_file(self, content):
        if content is None:
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        headers = {"ETag": hashlib.sha1(content).hexdigest()}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.answer(206, headers, content[int(span[1]) : int(span[2]) + 1])
        return self.answer(200, headers, content)

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def server():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
