"""The `openai` client, held to one server, with nothing taken from the environment."""

import json
import ssl
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urljoin

import httpx2
import msgspec
import openai

from omni_batch.errors import RowError
from omni_batch.remote.bodies import HttpRequest, Json
from omni_batch.secrets import HIDDEN

CONNECT_TIMEOUT_S = 20
# Under uvicorn's 5 s, so that no request is sent on a connection that the server is closing.
KEEP_ALIVE_S = 4
MAX_MESSAGE_CHARS = 600
LONGEST_RETRY_AFTER_S = 3600


class Failure(Exception):
    """A request that got no answer. `status` is None if it got no response either."""

    def __init__(self, message: str, status: int | None = None, retry_after_s: float = 0) -> None:
        super().__init__(f"HTTP {status}: {message}" if status else message)
        self.status, self.retry_after_s = status or 0, retry_after_s

    @property
    def is_overload(self) -> bool:
        return self.status in (429, 503, 529)

    @property
    def is_denial(self) -> bool:
        """Of the key, the model or the path, and so as a rule of every request."""
        return self.status in (401, 402, 403, 404, 405, 501) or 300 <= self.status < 400

    @property
    def is_refusal(self) -> bool:
        """Of what this request holds."""
        return 400 <= self.status < 500 and not (
            self.is_overload or self.is_denial or self.status in (408, 409)
        )


class _OpenAI(openai.AsyncOpenAI):
    @property
    def default_headers(self) -> dict[str, Any]:
        """Without the organisation, project and headers that the client reads from the environment."""
        return {
            "Accept": "application/json",
            "Content-Type": "application/json",
            "User-Agent": self.user_agent,
        }


class Client:
    """It uses the client's untyped methods, since the typed ones take several times as long a request."""

    def __init__(self, url: str, key: str | None) -> None:
        self._url, self._key = url.rstrip("/") + "/", key
        self._headers = {"Authorization": f"Bearer {key}" if key else openai.omit}
        self._renames_max_tokens = False
        # httpx's own pool takes quadratic time in its connections.
        http = openai.DefaultAioHttpClient(
            trust_env=False,
            follow_redirects=False,
            verify=ssl.create_default_context() if url.lower().startswith("https") else False,
            limits=httpx2.Limits(max_connections=0, keepalive_expiry=KEEP_ALIVE_S),  # 0 is no limit
        )
        self._client = _OpenAI(
            base_url=self._url, api_key="", admin_api_key="", max_retries=0, http_client=http
        )

    async def get(self, path: str, timeout_s: float) -> Any:
        return await self._json(
            self._client.get(path, cast_to=httpx2.Response, options=self._options(timeout_s))
        )

    async def post(self, request: HttpRequest, timeout_s: float) -> Any:
        path, body, file = request
        options = self._options(timeout_s)
        if self._renames_max_tokens and "messages" in body:
            body = {
                "max_completion_tokens" if key == "max_tokens" else key: each for key, each in body.items()
            }
        if file:
            options["headers"] = self._headers | {"Content-Type": "multipart/form-data"}
            payload: Json = {"body": body, "files": [("file", file)]}
        else:
            payload = {"content": _encoded(body)}
        path = urljoin(self._url, path) if path.startswith("..") else path
        try:
            return await self._json(
                self._client.post(path, cast_to=httpx2.Response, options=options, **payload)
            )
        except Failure as failure:
            # OpenAI's reasoning models take only the newer name, which some other servers ignore.
            if not (
                "max_tokens" in body and "messages" in body and "Use 'max_completion_tokens'" in str(failure)
            ):
                raise
        self._renames_max_tokens = True
        return await self.post(request, timeout_s)

    async def close(self) -> None:
        await self._client.close()

    def _options(self, timeout_s: float) -> Any:
        timeout = httpx2.Timeout(timeout_s, connect=min(CONNECT_TIMEOUT_S, timeout_s))
        return {"headers": self._headers, "timeout": timeout}

    async def _json(self, sending: Any) -> Any:
        try:
            response = await sending
        except openai.APIStatusError as error:
            raise self._failure(error.response) from None
        except Exception as error:  # the client passes some of aiohttp's own on
            cause = error.__cause__ or error
            raise Failure(self._shown(str(cause) or type(cause).__name__)) from None
        try:
            return json.loads(response.content)
        except ValueError:
            raise Failure(
                f"the response is not JSON: {self._shown(response.text)}", response.status_code
            ) from None

    def _failure(self, response: httpx2.Response) -> Failure:
        message = response.text
        with suppress(ValueError, LookupError, TypeError):
            message = str(json.loads(message)["error"]["message"])
        if response.is_redirect:
            message = f"a redirect to {response.headers.get('location')}, which is never followed"
        return Failure(self._shown(message), response.status_code, retry_after_s(response.headers))

    def _shown(self, message: str) -> str:
        """A server may quote the key that it was sent, or the whole of an image."""
        return (message.replace(self._key, HIDDEN) if self._key else message).strip()[:MAX_MESSAGE_CHARS]


def retry_after_s(headers: Any) -> float:
    readers = (
        lambda: float(headers["retry-after-ms"]) / 1000,
        lambda: float(headers["retry-after"]),
        lambda: parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(),
    )
    for read in readers:
        with suppress(KeyError, ValueError):
            return min(max(0.0, read()), LONGEST_RETRY_AFTER_S)
    return 0


def _encoded(body: Json) -> bytes:
    try:
        return msgspec.json.encode(body)
    except (TypeError, ValueError, OverflowError) as error:
        raise RowError("validate", f"the request cannot be sent as JSON: {error}") from None
