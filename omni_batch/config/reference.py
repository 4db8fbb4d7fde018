"""Prints docs/reference.md from the schema. A test keeps the two the same."""

import json
import typing
from collections.abc import Iterator
from typing import Any

from omni_batch.config.schema import Job, Stage
from omni_batch.config.section import Section

OPENING = """\
# Every key

Written from the schema by `python -m omni_batch.config.reference`. Where a key takes a list of names, one
name will do. Each item of `stages` takes `name` and the keys from `task` to `function`."""


def reference() -> str:
    lines = [
        OPENING,
        "",
        "| key | default | meaning |",
        "| --- | --- | --- |",
        *_rows(Stage, ""),
        *_rows(Job, ""),
    ]
    return "\n".join(lines) + "\n"


def _rows(section: type[Section], prefix: str) -> Iterator[str]:
    for name, field in section.model_fields.items():
        name = field.alias or name
        parts = list(_parts(field.annotation))
        inner = next((part for part in parts if isinstance(part, type) and issubclass(part, Section)), None)
        if field.description:
            choices = ", ".join(f"`{part}`" for part in parts if isinstance(part, str))
            meaning = " ".join(field.description.split()) + (f" Values: {choices}." if "," in choices else "")
            default = "required" if field.is_required() else _shown(field.default)
            yield f"| `{prefix}{name}` | {default} | {meaning} |"
        if inner and inner is not Stage and name != "until":
            is_named = typing.get_origin(field.annotation) is dict
            yield from _rows(inner, f"{prefix}{name}.{'NAME.' if is_named else ''}")


def _parts(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in typing.get_args(annotation):
        yield from _parts(argument)


def _shown(default: Any) -> str:
    if default in (None, "", [], {}) or isinstance(default, Section):
        return ""
    return f"`{default if isinstance(default, str) else json.dumps(default)}`"


if __name__ == "__main__":
    print(reference(), end="")
