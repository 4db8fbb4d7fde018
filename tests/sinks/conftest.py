import pytest

from tests.sinks.s3 import s3, s3_endpoint  # noqa: F401


@pytest.fixture(params=["local", "s3"])
def storage(request) -> dict:
    """Settings for a job's `output`, on each kind of storage."""
    return request.getfixturevalue("s3") if request.param == "s3" else {}
