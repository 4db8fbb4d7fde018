import pytest

import omni_batch


@pytest.fixture(scope="package", autouse=True)
def one_engine():
    """These modules all run the same tiny model, so they load it once."""
    with omni_batch.keep_engine():
        yield


@pytest.fixture
def job(tiny_model):
    """Greedy, and kept to printable characters, so that an answer can be part of the next prompt."""
    sampling = {"temperature": 0, "max_tokens": 8, "allowed_token_ids": list(range(34, 92))}
    return {"model": {"name": tiny_model}, "prompt": {"user": "{{ q }}"}, "sampling": sampling}
