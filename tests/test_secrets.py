import pytest

from omni_batch.secrets import redact
from tests.jobs import make_job


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("read https://me:p@ss@example.org/a@b.jpg failed", "read https://***@example.org/a@b.jpg failed"),
        ("s3://KEY:se/cret@bucket/out", "s3://***@bucket/out"),
        ("'https://example.org/a?X-Amz-Signature=abc&x=1' gave 403", "'https://example.org/a?***' gave 403"),
        ("https://example.org/a?sv=1&sig=abc", "https://example.org/a?***"),
        ("Authorization: Bearer abcdefghijklmnopqrstuvwxyz", "Authorization: Bearer ***"),
        ("token hf_" + "a" * 34, "token ***"),
        ("denied for testing-secret", "denied for ***"),
        ("nested/option or nested%2Foption at http://127.0.0.1:9", "*** or *** at http://127.0.0.1:9"),
        ("hf://datasets/org/name@main/part-?.parquet", None),
        ("https://example.org:8080/a@2x.png?width=3", None),
    ],
)
def test_credentials_are_hidden_and_nothing_else(tmp_path, text, shown):
    options = {"client_kwargs": {"endpoint_url": "http://127.0.0.1:9", "headers": ["nested/option"]}}
    assert redact(text, make_job(tmp_path, source={"storage_options": options})) == (shown or text)
