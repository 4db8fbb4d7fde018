import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from omni_batch.media import web


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.seen.append(self)
        route = self.server.routes.get(self.path.partition("?")[0])
        if callable(route):
            route(self)
        else:
            self.reply(404 if route is None else 200, route or b"")

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    """On loopback. A route is the body to send, or a function of the handler."""

    def __init__(self, routes):
        super().__init__(("127.0.0.1", 0), Handler)
        self.routes, self.seen, self.connections = routes, [], 0
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def verify_request(self, *_):
        self.connections += 1
        return True

    def handle_error(self, *_):
        """Clients hang up on purpose."""


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setattr(web, "RETRY_DELAYS_S", (0, 0))
    servers = []

    def start(routes):
        servers.append(Server(routes))
        return servers[-1]

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()
