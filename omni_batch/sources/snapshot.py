"""A source's scans as JSON, so that it can be opened again without them."""

import base64
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from omni_batch.sources.reader import Reader, Scan
from omni_batch.sources.scanning import Earlier
from omni_batch.sources.skipped import Skipped


def stored_scans(readers: Sequence[Reader], scans: Sequence[Scan]) -> dict[str, Any]:
    distinct = {id(scan.schema): scan.schema for scan in scans}
    numbers = {key: number for number, key in enumerate(distinct)}
    return {
        "schemas": list(map(schema_text, distinct.values())),
        "files": [
            {
                "name": reader.name,
                "fingerprint": reader.fingerprint,
                "num_rows": scan.num_rows,
                "schema": numbers[id(scan.schema)],
                "marks": [list(mark) for mark in scan.marks],
                "is_whole": scan.is_whole,
                "skipped": {"count": scan.skipped.count, "examples": list(scan.skipped.examples)},
                "digest": scan.digest,
                **({"members": base64.b64encode(scan.members).decode()} if scan.members else {}),
                **({"metadata": list(scan.metadata)} if scan.metadata else {}),
            }
            for reader, scan in zip(readers, scans, strict=True)
        ],
    }


def remembered_scans(snapshot: dict[str, Any]) -> dict[str, Earlier]:
    """By the files' names, in their order."""
    known = list(map(schema_from, snapshot["schemas"]))

    def scan(file: dict[str, Any]) -> Scan:
        return Scan(
            file["num_rows"],
            known[file["schema"]],
            [tuple(mark) for mark in file["marks"]],
            file["is_whole"],
            Skipped(**file.get("skipped", {})),
            file.get("digest"),
            base64.b64decode(file.get("members", "")),
            tuple(file.get("metadata", ())) or None,
        )

    return {file["name"]: Earlier(file["fingerprint"], scan(file)) for file in snapshot["files"]}


def schema_text(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def schema_from(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))
