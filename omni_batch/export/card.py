"""README.md, the dataset card, whose header also tells `datasets` where the parts are."""

import html
import re
from typing import Any

import yaml

from omni_batch.io.folder import Folder
from omni_batch.store.layout import CARD, CARD_MARK, DATA
from omni_batch.store.ownership import has_own_card


def write_card(folder: Folder, summary: dict[str, Any]) -> None:
    if not has_own_card(folder):
        folder.write(CARD, _card(summary).encode(errors="backslashreplace"))


def _card(summary: dict[str, Any]) -> str:
    job = summary["job"]
    files = [{"split": "train", "path": f"{DATA}/*.{job['output']['format']}"}]
    header = {
        "configs": [{"config_name": "default", "data_files": files}],
        "tags": ["synthetic", "omni_batch"],
    }
    facts = [
        *(("Model", _at(stage["model"]["name"], stage["model"]["revision"])) for stage in job["stages"]),
        ("Source", _at(", ".join(job["source"]["path"]) or "in memory", summary["source"]["revision"])),
        ("Input rows", f"{summary['rows']:,}"),
        ("Failed rows", f"{summary['errors']:,}"),
        *([("Filtered rows", f"{summary['filtered']:,}")] if summary["filtered"] else []),
        ("Output tokens", f"{summary['tokens']['output']:,}"),
        ("Versions", ", ".join(f"{name} {version}" for name, version in summary["versions"].items())),
    ]
    sections = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        CARD_MARK,
        "# Model outputs",
        "One row for each input row and sample, in input order. A failed row gives its cause in `error`.",
        _fenced(
            'import datasets\n\nrows = datasets.load_dataset("path/to/this/folder", split="train")\n',
            "python",
        ),
        "\n".join(["| | |", "| --- | --- |", *(f"| {label} | {_plain(value)} |" for label, value in facts)]),
        "## Job",
        _fenced(yaml.safe_dump(job, sort_keys=False, allow_unicode=True), "yaml"),
    ]
    return "\n\n".join(sections) + "\n"


def _at(name: str, revision: str | None) -> str:
    return f"{name} at {revision}" if revision else name


def _plain(text: str) -> str:
    """Text that neither Markdown nor HTML interprets, on one line."""
    return re.sub(r"([\\`*\[\]|$~]|\b_|_\b)", r"\\\1", html.escape(" ".join(text.split()), quote=False))


def _fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", text))])
    return f"{fence}{language}\n{text}{fence}"
