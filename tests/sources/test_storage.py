import json

import pytest
import s3fs
from moto.server import ThreadedMotoServer

from omni_batch.errors import JobError, RunError
from omni_batch.sources import storage
from tests.sources.reading import errors_of, opened, rows_of
from tests.sources.test_source import WRITERS

ROWS = [{"__key__": str(n), "txt": "text"} for n in range(30)]


def served(server, suffix):
    content = WRITERS[suffix](ROWS)
    server.files[f"a.{suffix}"] = content.encode() if isinstance(content, str) else content
    return f"{server.url}/files/a.{suffix}"


@pytest.mark.parametrize("suffix", WRITERS)
def test_an_outage_at_any_read_is_retried_or_stops_the_run_and_is_never_bad_rows(server, monkeypatch, suffix):
    monkeypatch.setattr(storage, "BUFFER_BYTES", 8192)
    source = opened(served(server, suffix))
    read, reads, outage = storage._RetryingFile.read, [], {}

    def read_into_outage(file, size=-1):
        server.failures = outage.get(len(reads), 0)
        reads.append(size)
        return read(file, size)

    monkeypatch.setattr(storage._RetryingFile, "read", read_into_outage)
    assert rows_of(source) == ROWS
    stopped = 0
    for number in range(len(reads)):
        reads.clear()
        outage = {number: 2}
        assert rows_of(source) == ROWS
        reads.clear()
        outage = {number: 1000}
        try:
            assert errors_of(source) == {}  # a read at the end of the file asks the server nothing
        except RunError:
            stopped += 1
    assert stopped


def test_an_outage_while_listing_is_not_a_missing_file(server):
    url = served(server, "csv")
    with pytest.raises(JobError, match="does not exist"):
        opened(url.replace("a.csv", "b.csv"))
    server.failures = 1000
    with pytest.raises(RunError, match="503"):
        opened(url)


def test_credentials_in_a_url_are_not_recorded(server):
    source = opened(served(server, "parquet").replace("://", "://me:secret@") + "?signature=a/secret")
    assert (source.files[0].name, source.media_root) == ("a.parquet", f"{server.url}/files")
    assert source.is_remote
    assert "secret" not in json.dumps(source.snapshot())
    server.failures = 1000
    with pytest.raises(RunError) as raised:
        rows_of(source)
    assert "secret" not in str(raised.value)


def test_s3():
    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    try:
        options = {"endpoint_url": "http://{}:{}".format(*moto.get_host_and_port())}
        fs = s3fs.S3FileSystem(**options)
        fs.mkdir("sources")
        fs.pipe({f"sources/set/{name}.parquet": WRITERS["parquet"](ROWS) for name in "ab"})
        for path in ("s3://sources/set", "s3://sources/set/*.parquet"):
            source = opened(path, storage_options=options)
            assert rows_of(source, range(25, 35)) == ROWS[25:] + ROWS[:5]
            assert (source.media_root, source.files[1].name) == ("s3://sources/set", "b.parquet")
        assert opened("s3://sources/set/a.parquet", storage_options=options).files[0] == source.files[0]
        fs.pipe("sources/set/a.parquet", WRITERS["parquet"](ROWS[::-1]))
        assert opened("s3://sources/set", storage_options=options).files[0] != source.files[0]
        with pytest.raises(RunError, match="changed after"):
            rows_of(source)
    finally:
        moto.stop()
