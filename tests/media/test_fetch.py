import base64
import gzip
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from blake3 import blake3
from fsspec.implementations.memory import MemoryFileSystem

from omni_batch.config.schema import Limits
from omni_batch.errors import JobError, RowError, RunError
from omni_batch.media import web
from omni_batch.media.fetch import Fetcher
from omni_batch.media.identity import UuidLedger, with_content
from omni_batch.records import Media


def fetcher(root=None, remote=False, hosts=(), options=None, **limits):
    return Fetcher(root and str(root), remote, hosts, Limits(**limits), options or {})


def read(fetcher, location):
    return fetcher.fetch(Media("image", location=str(location))).content


def refusal(fetcher, location):
    with pytest.raises(RowError) as caught:
        read(fetcher, location)
    assert caught.value.stage == "read"
    return caught.value.message


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "data"
    (root / "sub").mkdir(parents=True)
    (root / "sub/a b.jpg").write_bytes(b"inside")
    (tmp_path / "data-private").write_bytes(b"outside")
    (root / "link").symlink_to(tmp_path / "data-private")
    return root


@pytest.fixture
def bucket(monkeypatch):
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    monkeypatch.setattr(MemoryFileSystem, "pseudo_dirs", [""])
    monkeypatch.setattr(web, "RETRY_DELAYS_S", (0, 0))
    store = MemoryFileSystem()
    store.pipe({"/bucket/data/a.jpg": b"inside", "/bucket/private": b"outside"})
    monkeypatch.setattr(fsspec, "filesystem", lambda scheme, **_: store)
    return "memory://bucket/data"


def test_paths_start_from_the_root(root):
    media = fetcher(root).fetch(Media("image", location="sub/a b.jpg"))
    assert (media.content, media.digest) == (b"inside", blake3(b"inside").hexdigest())
    for location in (root / "sub/a b.jpg", (root / "sub/a b.jpg").as_uri(), "sub/../sub/a b.jpg"):
        assert read(fetcher(root, remote=True), location) == b"inside"


def test_only_a_local_dataset_may_leave_its_root(root):
    private = root.parent / "data-private"
    for location in ("../data-private", "link", private, private.as_uri()):
        assert read(fetcher(root), location) == b"outside"
        assert "outside source.media_root" in refusal(fetcher(root, remote=True), location)
    assert "outside source.media_root" in refusal(fetcher(remote=True), private)


def test_what_is_not_a_readable_file_is_a_row_error(root):
    os.mkfifo(root / "pipe")
    assert "No such file" in refusal(fetcher(root), "missing.jpg")
    assert "not a regular file" in refusal(fetcher(root), "pipe")
    assert "not a regular file" in refusal(fetcher(root), "sub")
    assert "not a path" in refusal(fetcher(root), "a\0b")
    assert len(refusal(fetcher(root), "x" * 100_000)) < 400
    assert "max_media_bytes" in refusal(fetcher(root, max_media_bytes=5), "sub/a b.jpg")


def test_a_missing_root_is_no_fault_of_the_rows(tmp_path):
    with pytest.raises(RunError, match="media_root"):
        read(fetcher(tmp_path / "unmounted"), "a.jpg")


def test_a_root_in_object_storage(bucket, root):
    remote = fetcher(bucket, remote=True)
    assert read(remote, "a.jpg") == read(remote, f"{bucket}/a.jpg") == b"inside"
    assert "no such file" in refusal(remote, "b.jpg")
    assert "max_media_bytes" in refusal(fetcher(bucket, max_media_bytes=5), "a.jpg")
    for location in ("../private", f"{bucket}/../private", f"{bucket}//bucket/private", root / "link"):
        assert "outside" in refusal(remote, location)


def test_only_a_local_dataset_may_name_other_buckets(bucket):
    assert read(fetcher(), "s3://bucket/private") == b"outside"
    assert "outside" in refusal(fetcher(bucket, remote=True), "s3://bucket/private")


def test_an_outage_of_the_jobs_storage_stops_the_run(bucket, monkeypatch, serve):
    def fail(*_, **__):
        raise ConnectionError("token=secret")

    monkeypatch.setattr(MemoryFileSystem, "cat_file", fail)
    with pytest.raises(RunError, match=r"a\.jpg: ConnectionError\.$"):
        read(fetcher(bucket, remote=True), "a.jpg")
    server = serve({"/a.jpg": lambda handler: handler.reply(503)})
    with pytest.raises(RunError, match="503"):
        read(fetcher(server.url, remote=True), "a.jpg")


def test_a_root_on_the_web_keeps_its_headers_and_its_trust_to_itself(serve):
    other = serve({"/a": b"other"})
    server = serve({"/d/a%20b": b"inside", "/d/away": lambda h: h.reply(302, Location=f"{other.url}/a")})
    options = {"headers": {"Authorization": "Bearer secret"}}
    remote = fetcher(f"{server.url}/d", remote=True, options=options)
    assert read(remote, "a b") == read(remote, f"{server.url}/d/a%20b") == b"inside"
    assert server.seen[0].headers["Authorization"] == "Bearer secret"
    assert "404" in refusal(remote, "missing")
    assert "not a public address" in refusal(remote, "away")
    assert read(fetcher(f"{server.url}/d", hosts=[other.host], options=options), "away") == b"other"
    assert "Authorization" not in other.seen[0].headers


def test_an_unlisted_private_address_is_never_connected_to(serve):
    private = serve({"/a": b"private"})
    listed = serve({"/a": lambda handler: handler.reply(302, Location=f"{private.url}/a")})
    guarded = fetcher(hosts=[listed.host])
    for url in (
        private.url,
        listed.url,
        f"https://{private.host}",
        f"http://localhost:{private.server_port}",
    ):
        assert "source.allowed_hosts" in refusal(guarded, f"{url}/a")
    for scheme in ("ftp", "simplecache::http"):
        assert "media URLs start with" in refusal(guarded, f"{scheme}://{private.host}/a")
    assert private.connections == 0
    assert read(fetcher(hosts=["127.0.0.1"]), f"{listed.url}/a") == b"private"


def test_the_address_that_was_checked_is_the_one_connected_to(serve, monkeypatch):
    server, lookups, resolve = serve({"/a": b"ok"}), [], socket.getaddrinfo

    def resolve_to_loopback(host, *args, **kwargs):
        lookups.append(host)
        return resolve("127.0.0.1", *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_to_loopback)
    monkeypatch.setattr(web, "is_public", lambda address: True)
    assert read(fetcher(), f"http://photos.test:{server.server_port}/a") == b"ok"
    assert lookups.count("photos.test") == 1
    assert server.seen[0].headers["Host"] == f"photos.test:{server.server_port}"


def test_address_classes():
    private = "127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 224.0.0.1 240.0.0.1"
    private += (
        " ::1 :: fe80::1%eth0 fd00::1 fec0::1 ff02::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::a00:1 2002:a00:1::"
    )
    assert not [address for address in private.split() if web.is_public(address)]
    assert all(map(web.is_public, ("93.184.216.34", "2606:2800:220:1::1", "64:ff9b::5db8:d822")))


def test_redirects_end_and_stay_on_http(serve, root):
    server = serve(
        {
            "/loop": lambda handler: handler.reply(302, Location="/loop"),
            "/file": lambda handler: handler.reply(302, Location=(root / "link").as_uri()),
        }
    )
    assert "redirects" in refusal(fetcher(hosts=[server.host]), f"{server.url}/loop")
    assert "not HTTP" in refusal(fetcher(hosts=[server.host]), f"{server.url}/file")


def test_only_failures_that_may_pass_are_retried(serve):
    def cut_short(handler):
        handler.reply(200, b"o", Content_Length=2)
        handler.close_connection = True

    answers = [lambda handler: handler.reply(503), cut_short, lambda handler: handler.reply(200, b"ok")]
    server = serve({"/flaky": lambda handler: answers.pop(0)(handler)})
    allowed = fetcher(hosts=[server.host])
    assert read(allowed, f"{server.url}/flaky") == b"ok"
    assert "404" in refusal(allowed, f"{server.url}/gone")
    assert len(server.seen) == 4


def test_a_dead_server_is_a_row_error(serve):
    with socket.socket() as bound_but_not_listening:
        bound_but_not_listening.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{bound_but_not_listening.getsockname()[1]}"
        assert "3 attempts: Connection refused" in refusal(fetcher(hosts=[host]), f"http://{host}/a")


@pytest.mark.parametrize(
    "start",
    [
        b"X-Slow: ",
        b"\r\n",
        b"Transfer-Encoding: chunked\r\n\r\n1;",
        b"Transfer-Encoding: chunked\r\n\r\n0\r\n",
    ],
    ids=["header", "body", "chunk size", "trailer"],
)
def test_a_trickle_runs_out_of_time(serve, start):
    def trickle(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\n" + start)
        while True:
            handler.wfile.write(b"x")
            time.sleep(0.01)

    server = serve({"/a": trickle})
    assert "fetch_timeout_s" in refusal(fetcher(hosts=[server.host], fetch_timeout_s=0.1), f"{server.url}/a")


def test_size_is_limited_whatever_the_headers_say(serve):
    def endless(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        while True:
            handler.wfile.write(bytes(4096))

    routes = {
        "/endless": endless,
        "/declared": lambda handler: handler.reply(200, Content_Length=1 << 40),
        "/zipped": lambda handler: handler.reply(200, gzip.compress(bytes(100_000)), Content_Encoding="gzip"),
    }
    server = serve(routes | {"/fits": bytes(1000)})
    limited = fetcher(hosts=[server.host], max_media_bytes=1000)
    for path in routes:
        assert "max_media_bytes" in refusal(limited, server.url + path)
    assert read(limited, f"{server.url}/fits") == bytes(1000)


def test_credentials_reach_the_server_and_no_message(serve):
    server = serve({})
    message = refusal(fetcher(hosts=[server.host]), f"http://me:secret@{server.host}/a.jpg?sig=secret#secret")
    assert message == f"cannot fetch {server.url}/a.jpg: HTTP 404."
    assert server.seen[0].path == "/a.jpg?sig=secret"
    assert server.seen[0].headers["Authorization"] == f"Basic {base64.b64encode(b'me:secret').decode()}"
    for character in "/?#":
        assert "secret" not in web.printable(f"http://me:secret{character}secret@{server.host}/a")


def test_threads_get_their_own_bytes_over_shared_connections(serve):
    bodies = [bytes([i]) * 50_000 for i in range(40)]
    server = serve({f"/{i}": body for i, body in enumerate(bodies)})
    shared = fetcher(hosts=[server.host])
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda i: read(shared, f"{server.url}/{i}"), range(40))) == bodies
    assert server.connections <= 4


def test_a_uuid_is_checked_against_the_fetched_bytes(root):
    (root / "copy").write_bytes(b"inside")
    shared = fetcher(root)
    first, copy = (shared.fetch(Media("image", location=name, uuid="u")) for name in ("sub/a b.jpg", "copy"))
    assert first.digest == copy.digest
    with pytest.raises(RowError, match="already names a different image"):
        shared.fetch(Media("image", location="link", uuid="u"))


def test_the_ledger_forgets_the_least_recently_seen_uuid():
    ledger = UuidLedger(capacity=2)
    for uuid in "abac":
        ledger.check(with_content(Media("image", uuid=uuid), b"1"))
    with pytest.raises(RowError):
        ledger.check(with_content(Media("image", uuid="a"), b"2"))
    ledger.check(with_content(Media("image", uuid="b"), b"2"))


def s3_fetcher(server):
    options = {"endpoint_url": server.url, "key": "loopback-key", "secret": "loopback-secret"}
    return fetcher("s3://bucket/data", remote=True, options=options)


def denied(handler):
    handler.reply(403, b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>")


def test_one_refused_key_is_a_row_error_and_a_store_that_refuses_all_is_an_outage(serve):
    keys = "".join(f"<Contents><Key>data/{name}</Key><Size>2</Size></Contents>" for name in "ab")
    listing = f"<ListBucketResult>{keys}</ListBucketResult>".encode()
    server = serve({"/bucket": listing, "/bucket/data/a": denied, "/bucket/data/b": b"ok"})
    remote = s3_fetcher(server)
    assert "PermissionError" in refusal(remote, "a")  # also as the job's first row
    assert read(remote, "b") == b"ok"
    server.routes["/bucket"] = denied
    assert "PermissionError" in refusal(remote, "a")
    server.routes["/bucket/data/b"] = denied
    for each in (remote, s3_fetcher(server)):
        with pytest.raises(RunError, match="PermissionError"):
            read(each, "a")


@pytest.mark.parametrize("status", [403, 500])
def test_a_root_on_the_web_is_down_only_if_what_it_gave_before_fails_too(serve, status):
    server = serve({"/good": b"ok", "/bad": lambda handler: handler.reply(status)})
    remote = fetcher(server.url, remote=True)
    assert read(remote, "good") == b"ok"
    assert str(status) in refusal(remote, "bad")
    server.routes["/good"] = server.routes["/bad"]
    with pytest.raises(RunError, match=str(status)):
        read(remote, "bad")


@pytest.fixture
def proxy(serve, monkeypatch):
    """The environment's proxy, on a machine that resolves only loopback."""
    resolve = socket.getaddrinfo

    def resolve_loopback(host, *args, **kwargs):
        if host != "127.0.0.1":
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    server = serve({"http://photos.test/a": b"proxied"})
    for scheme in ("http", "https"):
        monkeypatch.setenv(f"{scheme}_proxy", f"http://me:secret@{server.host}")
    return server


def test_a_proxy_is_used_only_on_request_and_private_addresses_stay_refused(proxy, serve, monkeypatch):
    private = serve({"/a": b"private"})
    assert "not known" in refusal(fetcher(), "http://photos.test/a")
    assert proxy.connections == 0
    proxied = Fetcher(None, False, [], Limits(), {}, use_proxy=True)
    assert read(proxied, "http://photos.test/a") == b"proxied"
    assert proxy.seen[0].headers["Proxy-Authorization"] == f"Basic {base64.b64encode(b'me:secret').decode()}"
    assert proxy.seen[0].headers["Host"] == "photos.test"
    proxy.routes["http://photos.test/away"] = lambda handler: handler.reply(302, Location=f"{private.url}/a")
    assert "not a public address" in refusal(proxied, "http://photos.test/away")
    assert (len(proxy.seen), private.connections) == (2, 0)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert read(Fetcher(None, False, [private.host], Limits(), {}, True), f"{private.url}/a") == b"private"
    assert len(proxy.seen) == 2


def test_https_asks_the_proxy_for_a_tunnel(proxy, monkeypatch):
    monkeypatch.setattr(
        proxy.RequestHandlerClass, "do_CONNECT", proxy.RequestHandlerClass.do_GET, raising=False
    )
    message = refusal(Fetcher(None, False, [], Limits(), {}, use_proxy=True), "https://photos.test/a")
    assert (proxy.seen[0].command, proxy.seen[0].path) == ("CONNECT", "photos.test:443")
    assert "404" in message and "secret" not in message


def test_asking_for_a_proxy_that_is_not_set_is_a_wrong_job(proxy, monkeypatch):
    monkeypatch.delenv("http_proxy")
    monkeypatch.delenv("https_proxy")
    with pytest.raises(JobError, match=r"source\.use_proxy"):
        Fetcher(None, False, [], Limits(), {}, use_proxy=True)
