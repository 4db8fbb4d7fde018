"""Answers that follow a JSON schema, as a typed Arrow column."""

import json
from typing import Any

import pyarrow as pa

from omni_batch.errors import JobError

_SCALARS = {"string": pa.string(), "integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}
_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


def answer_type(sampling: dict[str, Any]) -> pa.DataType | None:
    """The type of the `parsed` column; None if the job gives no JSON schema."""
    options = sampling.get("structured_outputs")
    if not isinstance(options, dict) or (schema := options.get("json")) is None:
        return None
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        return _arrow_type(schema, schema, ())
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise JobError(f"sampling.structured_outputs.json is not a JSON schema: {error!r}") from None


def parse_answers(answers: list[str | None], kind: pa.DataType) -> pa.Array:
    """Null where an answer is not whole, as when max_tokens cut it off, or does not fit the type."""
    values = []
    for answer in answers:
        try:
            values.append(None if answer is None else _fitted(json.loads(answer, strict=False), kind))
        except ValueError, OverflowError, RecursionError:
            values.append(None)
    return pa.array(values, kind)


def _arrow_type(schema: Any, root: dict[str, Any], within: tuple[str, ...]) -> pa.DataType:
    """A schema with no single Arrow type, such as a union or a recursive object, is stored as JSON text."""
    if not isinstance(schema, dict):
        return _JSON_TEXT
    if (reference := schema.get("$ref")) is not None:
        target = root
        for key in reference.split("/")[1:]:
            target = target[key]
        return _JSON_TEXT if reference in within else _arrow_type(target, root, (*within, reference))
    if choices := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        types = {_arrow_type(each, root, within) for each in choices if each != {"type": "null"}}
        return types.pop() if len(types) == 1 else _JSON_TEXT
    values = [schema["const"]] if "const" in schema else schema.get("enum", [])
    given = schema.get("type") or (
        "object" if "properties" in schema else [_NAMES.get(type(v)) for v in values]
    )
    names = ({given} if isinstance(given, str) else set(given)) - {"null"}
    if names == {"object"} and schema.get("properties"):
        return pa.struct({key: _arrow_type(each, root, within) for key, each in schema["properties"].items()})
    if names == {"array"}:
        return pa.list_(_arrow_type(None if "prefixItems" in schema else schema.get("items"), root, within))
    return _SCALARS.get(names.pop(), _JSON_TEXT) if len(names) == 1 else _JSON_TEXT


# Told apart from text by its type alone. pyarrow cannot build its JSON type inside a struct from Python.
_JSON_TEXT = pa.large_string()


def _fitted(value: Any, kind: pa.DataType) -> Any:
    """Raises for all that Arrow would refuse, or would turn into something else."""
    if value is None:
        return None
    if kind == _JSON_TEXT:
        value = json.dumps(value, ensure_ascii=False)
    match value:
        case dict() if pa.types.is_struct(kind):
            return {field.name: _fitted(value.get(field.name), field.type) for field in kind}
        case list() if pa.types.is_list(kind):
            return [_fitted(item, kind.value_type) for item in value]
        case str() if kind in (pa.string(), _JSON_TEXT):
            return value.encode()  # JSON can hold half of a surrogate pair, and UTF-8 cannot
        case bool():
            if kind == pa.bool_():
                return value
        case int() | float() if kind == pa.float64():
            return float(value)
        case int() | float() if kind == pa.int64() and value == int(value) and -(2**63) <= value < 2**63:
            return int(value)
    raise ValueError(f"not of type {kind}")
