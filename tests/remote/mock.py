"""An OpenAI-compatible server on loopback, which answers a chat with its last turn in capitals."""

import asyncio
import socket
import threading
import time

from aiohttp import web


def error(status, message="no", **headers):
    return web.json_response({"error": {"message": message}}, status=status, headers=headers)


class Mock:
    """`interfere` sees each request's text, and may return a response in place of the answer."""

    def __init__(self, interfere=lambda text: None, delay_s=0, key=None):
        self.interfere, self.delay_s, self.key = interfere, delay_s, key
        self.bodies, self.headers, self.times, self.running, self.is_frozen = [], [], [], 0, False
        self._socket = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}/v1"
        self._loop = asyncio.new_event_loop()
        app = web.Application(client_max_size=1 << 26)
        app.router.add_route("*", "/v1/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, shutdown_timeout=0.01, access_log=None)
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(web.SockSite(self._runner, self._socket, backlog=4096).start())
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    @property
    def texts(self):
        return [body["messages"][-1]["content"] for body in self.bodies]

    def close(self):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def _handle(self, request):
        self.headers.append(dict(request.headers))
        while self.is_frozen:
            await asyncio.sleep(0.05)
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return error(401, f"wrong key: {request.headers.get('Authorization')}")
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": "served", "max_model_len": 999}]})
        body = await request.json()
        if body["model"] != "served":
            return error(404, "no such model")
        text = str(body["messages"][-1]["content"])
        self.times.append(time.monotonic())
        if (response := self.interfere(text)) is not None:
            return response
        self.bodies.append(body)
        self.running += 1
        await asyncio.sleep(self.delay_s)
        self.running -= 1
        message = {"content": text.upper() + str(body.get("seed", ""))}
        if text.startswith("call"):
            message = {"tool_calls": [{"id": "c1", "function": {"name": "f", "arguments": '{"new": 1}'}}]}
        usage = {"prompt_tokens": len(text), "completion_tokens": 1}
        return web.json_response({"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage})
