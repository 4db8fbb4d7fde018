"""Keep credentials out of everything that is recorded or shown."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

from omni_batch.config import Job
from omni_batch.errors import JobError, RunError

HIDDEN = "***"

_SECRET_NAME = re.compile(
    r"(^|_)(token|secret|password|passwd|credentials?|connection_string|(api|access|account)_?key(_id)?)$",
    re.IGNORECASE,
)
# Storage options that say where the storage is, which a message about an outage needs.
_PUBLIC_OPTIONS = {"endpoint_url", "region_name", "host", "profile", "addressing_style", "mode"}
# Hiding a shorter value wherever it occurs would mangle ordinary text.
_MIN_SECRET_CHARS = 6

_USERINFO = re.compile(r"(?<=://)(?:[^\s/@\"']+|[^\s/@:\"']+:(?!\d+/)[^\s@\"']+)(?:@[^\s/@\"']+)*(?=@)")
_QUERY = re.compile(r"(://[^\s?\"'<>]+\?)([^\s\"'<>]+)")
_WEB_QUERY = re.compile(r"(https?://[^\s?]*)\?[^\s'\"]*")
_SIGNED = re.compile(r"(^|&)[\w.-]*(sig|token|key|secret|credential|auth|password)[\w.-]*=", re.IGNORECASE)
_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}|(?<=Bearer )[\w.~+/=-]{16,}")


def redactor(job: Job) -> Callable[[str], str]:
    """A function that hides this job's credentials in any text."""
    options = [job.source.storage_options, job.output.storage_options]
    known = [secret for stage in job.stages for secret in _named_secrets(stage.engine)]
    known += [os.environ.get(name, "").strip() for stage in job.stages for name in stage.model.api_key_env]
    return storage_redactor([*job.source.path, job.output.path], [*options, known])


def storage_redactor(urls: list[str], options: Any) -> Callable[[str], str]:
    """A function that hides the credentials in `urls`, in `options` and in the environment."""
    passwords = [userinfo.split(":")[-1] for url in urls for userinfo in _USERINFO.findall(url)]
    secrets = {*passwords, *_strings(options), *_named_secrets(os.environ)}
    spellings = {form for secret in secrets for form in (secret, quote(secret, safe=""))}
    longest_first = sorted((s for s in spellings if len(s) >= _MIN_SECRET_CHARS), key=len, reverse=True)

    def hide(text: str) -> str:
        for secret in longest_first:
            text = text.replace(secret, HIDDEN)
        return _TOKEN.sub(HIDDEN, redact_urls(text))

    return hide


def redact(text: str, job: Job) -> str:
    return redactor(job)(text)


def redact_urls(text: str) -> str:
    """Hide user names, passwords and signed queries. The result does not depend on the environment."""
    if "://" not in text:
        return text
    text = _USERINFO.sub(HIDDEN, text)
    return _QUERY.sub(lambda url: url[1] + HIDDEN if _SIGNED.search(url[2]) else url[0], text)


def bare_urls(text: str) -> str:
    """Drop credentials and web queries, so that a file keeps its name when its signature is renewed."""
    return _WEB_QUERY.sub(r"\1", _USERINFO.sub("", text).replace("://@", "://"))


def redact_values(value: Any, hide: Callable[[str], str]) -> Any:
    """A copy of nested data with `hide` applied to each string."""
    if isinstance(value, Mapping):
        return {key: redact_values(item, hide) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_values(item, hide) for item in value]
    return hide(value) if isinstance(value, str) else value


def redacted_job(job: Job) -> dict[str, Any]:
    """The job as JSON-able data that is safe to publish."""
    dump = job.model_dump(mode="json", fallback=repr)
    for stage in dump["stages"]:
        stage["engine"].pop("hf_token", None)
    # Shell text can hold a credential in any form, so none of it is recorded.
    cluster = dump["cluster"]
    cluster["setup"] = [HIDDEN] * len(cluster["setup"])
    cluster["sbatch"] = dict.fromkeys(cluster["sbatch"], HIDDEN)
    return dict(redact_values(dump, redactor(job)))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _strings([item for key, item in value.items() if key not in _PUBLIC_OPTIONS])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item)


def _named_secrets(values: Mapping[str, Any]) -> Iterator[str]:
    for name, value in values.items():
        if _SECRET_NAME.search(str(name)):
            yield from _strings(value)
        elif isinstance(value, Mapping):
            yield from _named_secrets(value)


@contextmanager
def redacting(job: Job) -> Iterator[None]:
    try:
        yield
    except (JobError, RunError) as error:
        error.args = (redactor(job)(str(error)),)
        raise


def printable(location: str) -> str:
    """A path, or a URL without its credentials, query and fragment."""
    scheme, separator, rest = location.partition("://")
    if separator:
        authority, slash, path = re.split(r"[?#]", rest)[0].partition("/")
        host = authority.rpartition("@")[2]
        # With a / ? or # in the password, what looks like the host is the start of the credentials.
        is_host = re.fullmatch(r"(\[.*\]|[^:]*)(:\d*)?", host)
        location = f"{scheme}://{host}{slash}{path}" if is_host else f"{scheme}://..."
    location = location.encode(errors="backslashreplace").decode()
    return location if len(location) <= 300 else f"{location[:300]}..."
