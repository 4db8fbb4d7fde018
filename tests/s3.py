"""An S3-compatible server on loopback."""

import logging
import uuid

import pytest


@pytest.fixture(scope="session")
def s3_endpoint():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def s3(s3_endpoint) -> dict:
    """`path` and `storage_options` of a folder in a new bucket, for a job's `output` or `source`."""
    import s3fs

    options = {"endpoint_url": s3_endpoint, "key": "loopback-key", "secret": "loopback/s3+secret"}
    bucket = f"bucket-{uuid.uuid4().hex}"
    s3fs.S3FileSystem(**options).mkdir(bucket)
    return {"path": f"s3://{bucket}/out", "storage_options": options}
