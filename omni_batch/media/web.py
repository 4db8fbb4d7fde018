"""HTTP downloads of URLs that a dataset names, which may not reach into the machine's own network."""

import contextlib
import ipaddress
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from omni_batch.config.schema import Limits
from omni_batch.errors import JobError, RowError
from omni_batch.io.retry import attempts
from omni_batch.media.reservation import reserve
from omni_batch.secrets import printable

RETRY_DELAYS_S = (0.5, 2.0)
_MAX_REDIRECTS = 10
_POOL_SIZES: dict[str, Any] = {"num_pools": 64, "maxsize": 64}
_BUSY = (408, 425, 429, 500, 502, 503, 504)
_BROKEN = (OSError, urllib3.exceptions.HTTPError)
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


class Unreachable(RowError):
    """The server gave no answer, or only said that it was busy."""


class Denied(RowError):
    """The server does not let us read this URL."""


class _Refused(Exception):
    """Asking again would not help."""


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        carried = ipaddress.IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour
        if carried is not None:
            return is_public(str(carried))
        if ip.is_site_local:
            return False
    return ip.is_global and not ip.is_multicast and not ip.is_reserved


class _Timed(HTTPConnection):
    def getresponse(self) -> Any:  # type: ignore[override]
        assert isinstance(self.timeout, int | float)
        with _watchdog(self.timeout, partial(self.sock.shutdown, socket.SHUT_RDWR)):
            return super().getresponse()


class _TimedTls(_Timed, HTTPSConnection):
    pass


class _Guarded(_Timed):
    """Connects to the very address that it checked, so a name cannot resolve differently in between."""

    def __init__(self, *args: Any, allowed_hosts: frozenset[str], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._allowed_hosts = allowed_hosts

    def _new_conn(self) -> socket.socket:
        addresses = _checked_addresses(self.host, self.port, self._allowed_hosts)
        for address in addresses[:-1]:
            with contextlib.suppress(OSError):
                return self._connect_to(address)
        return self._connect_to(addresses[-1])

    def _connect_to(self, address: str) -> socket.socket:
        return urllib3.util.connection.create_connection(
            (address, self.port), self.timeout, socket_options=self.socket_options
        )


class _GuardedTls(_Guarded, HTTPSConnection):
    pass


def _checked_addresses(host: str, port: int, allowed_hosts: frozenset[str]) -> list[str]:
    host = host.lower().strip("[]")
    addresses = [str(entry[4][0]) for entry in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
    is_listed = not allowed_hosts.isdisjoint((host, f"[{host}]", f"{host}:{port}", f"[{host}]:{port}"))
    if not is_listed and not all(map(is_public, addresses)):
        raise _Refused(f"{host} is not a public address; add it to source.allowed_hosts to allow it")
    return addresses


@contextlib.contextmanager
def _watchdog(seconds: float, hang_up: Callable[[], None]) -> Iterator[None]:
    """A socket's timeout starts again with each byte, so a header or chunk size could drip in for ever."""
    expired = threading.Event()

    def expire() -> None:
        expired.set()
        with contextlib.suppress(OSError, RuntimeError, ValueError):  # it has just ended by itself
            hang_up()

    timer = threading.Timer(seconds, expire)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if expired.is_set():  # in place of whatever the cut connection gave
            raise TimeoutError


class Downloader:
    """Thread-safe. With `use_proxy`, it goes through the proxies that the environment names."""

    def __init__(self, allowed_hosts: Sequence[str], limits: Limits, use_proxy: bool = False) -> None:
        self._allowed_hosts = frozenset(host.lower() for host in allowed_hosts)
        self._limits = limits
        self._pools = urllib3.PoolManager(**_POOL_SIZES)
        self._proxies = _proxies() if use_proxy else {}

    def get(self, url: str, headers: dict[str, str] | None = None) -> bytes:
        """`headers` do not follow a redirect to another server."""
        retrying = attempts(
            RETRY_DELAYS_S, lambda e: isinstance(e, _BROKEN) and not isinstance(e, ValueError)
        )
        try:
            return retrying(self._attempt, url, headers or {})
        except _Refused as refusal:
            kind = Denied if str(refusal) in ("HTTP 401", "HTTP 403") else RowError
            raise kind("read", f"cannot fetch {printable(url)}: {refusal}.") from None
        except ValueError:
            raise RowError("read", f"cannot fetch {printable(url)}: not a valid URL.") from None
        except _BROKEN as error:
            tries = f"{len(RETRY_DELAYS_S) + 1} attempts"
            raise Unreachable("read", f"cannot fetch {printable(url)} in {tries}: {_cause(error)}.") from None

    def _attempt(self, url: str, headers: dict[str, str]) -> bytes:
        origin = urlsplit(url)[:2]
        deadline = time.monotonic() + self._limits.fetch_timeout_s
        for _ in range(_MAX_REDIRECTS + 1):
            response = self._request(
                url, headers if urlsplit(url)[:2] == origin else {}, self._seconds_to(deadline)
            )
            try:
                if target := response.get_redirect_location():
                    url = urljoin(url, target)
                elif response.status == 200:
                    with _watchdog(self._seconds_to(deadline), response.shutdown):
                        return self._read(response, deadline)
                else:
                    raise (OSError if response.status in _BUSY else _Refused)(f"HTTP {response.status}")
            finally:
                response.close()  # a body that was read to its end has already freed its connection
                response.release_conn()
        raise _Refused(f"more than {_MAX_REDIRECTS} redirects")

    def _request(self, url: str, headers: dict[str, str], timeout: float) -> urllib3.BaseHTTPResponse:
        if urlsplit(url).scheme not in ("http", "https"):
            raise _Refused("it redirects to a URL that is not HTTP")
        parts = urllib3.util.parse_url(url)
        proxy = self._proxies.get(parts.scheme or "")
        proxy = None if proxy is None or proxy_bypass(parts.netloc or "") else proxy
        pool = (proxy or self._pools).connection_from_host(parts.host, parts.port, parts.scheme)
        target = parts.request_uri
        if proxy is None:
            pool.ConnectionCls = _GuardedTls if parts.scheme == "https" else _Guarded
            pool.conn_kw["allowed_hosts"] = self._allowed_hosts
        else:
            pool.ConnectionCls = _TimedTls if pool.scheme == "https" else _Timed
            port = parts.port or (443 if parts.scheme == "https" else 80)
            with contextlib.suppress(socket.gaierror):  # often only the proxy can resolve outside names
                _checked_addresses(parts.host or "", port, self._allowed_hosts)
            if parts.scheme == "http":  # which has no tunnel
                target = parts._replace(auth=None, fragment=None).url
        standard = urllib3.make_headers(user_agent="omni_batch", basic_auth=unquote(parts.auth or "") or None)
        return pool.urlopen(
            "GET",
            target,
            headers=standard | headers,
            timeout=timeout,
            retries=False,
            redirect=False,
            preload_content=False,
            assert_same_host=False,
        )

    def _read(self, response: urllib3.BaseHTTPResponse, deadline: float) -> bytes:
        chunks: list[bytes] = []
        size = 0
        while size + (response.length_remaining or 0) <= self._limits.max_media_bytes:
            reserve(size + (response.length_remaining or 0))
            chunk = response.read1(1 << 20, decode_content=True)
            self._seconds_to(deadline)
            if not chunk:
                return b"".join(chunks)
            chunks.append(chunk)
            size += len(chunk)
        raise _Refused(f"it is larger than limits.max_media_bytes ({self._limits.max_media_bytes})")

    def _seconds_to(self, deadline: float) -> float:
        left = deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError
        return left


def _proxies() -> dict[str, urllib3.ProxyManager]:
    """By the scheme of the URLs that each serves."""
    named = getproxies()
    managers = {}
    for scheme in ("http", "https"):
        if url := named.get(scheme, named.get("all")):
            try:
                proxy = urllib3.util.parse_url(url if "://" in url else f"http://{url}")
                login = urllib3.make_headers(proxy_basic_auth=unquote(proxy.auth or "") or None)
                managers[scheme] = urllib3.ProxyManager(
                    proxy._replace(auth=None).url, proxy_headers=login, **_POOL_SIZES
                )
            except ValueError:
                raise JobError(f"source.use_proxy: {scheme}_proxy is not the URL of an HTTP proxy.") from None
    if not managers:
        raise JobError("source.use_proxy: neither https_proxy nor http_proxy is set in the environment.")
    return managers


def _cause(error: BaseException) -> str:
    """In words that do not quote the URL, as urllib3's do."""
    if isinstance(error, TimeoutError | urllib3.exceptions.TimeoutError):
        return "not done within limits.fetch_timeout_s"
    if isinstance(error, OSError):
        return error.strerror or str(error)
    inner = [argument for argument in error.args if isinstance(argument, BaseException)]
    return _cause(inner[0]) if inner else type(error).__name__
