"""What is where in the output folder, and how a range of rows is written in a file's name."""

import os
import re

from omni_batch.io.folder import STATE

FORMAT_VERSION = 1

DATA = "data"
SUMMARY = "summary.json"
CARD = "README.md"
CARD_MARK = "<!-- Written by omni_batch. Remove this line to keep your edits. -->"
RESPONSES = "responses.jsonl"
REPORT = "report.html"
EXPORT = "export"
DERIVED = (SUMMARY, REPORT, RESPONSES)
PLAN = f"{STATE}/plan.json"
LEASES = f"{STATE}/leases"
STAGES = f"{STATE}/stages"
CLAIMS = f"{STATE}/claims"
FLAGS = f"{STATE}/flags"
EXPORTED = f"{STATE}/exported"  # a file for each export, which holds its settings once it is whole
OVERWRITE = f"{STATE}/overwrite"
UPDATES = f"{STATE}/updates"  # an output folder for each unfinished run.update, named by its edition
APPLYING = f"{STATE}/applying"  # holds the edition of the update that is being moved into place

EVERY_ROW = range(10**12 - 1)
PART_NAME = re.compile(r"part-\d{12}-\d{12}(-v\d+)?\.(parquet|arrow)")


def part_name(rows: range, edition: int, format: str) -> str:
    """An update's parts have new names, so that whoever listed the old ones never reads a mix of both."""
    return f"part-{span_name(rows)}{f'-v{edition}' if edition > 1 else ''}.{format}"


def span_name(rows: range) -> str:
    """Fixed in width, so that names sort in input order."""
    return f"{rows.start:012}-{rows.stop:012}"


def parse_span(name: str) -> range:
    return range(int(name[:12]), int(name[13:25]))


def span_prefix(rows: range) -> str:
    """The common prefix of the names of spans that start within `rows`. It narrows a shard's listings."""
    first, last = f"{rows.start:012}", f"{max(rows.start, rows.stop - 1):012}"
    return os.path.commonprefix([first, last])  # noqa: RUF071 (these are digits, not paths)


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def contains(outer: range, inner: range) -> bool:
    return outer.start <= inner.start and inner.stop <= outer.stop
