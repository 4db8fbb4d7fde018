import pyarrow as pa

from omni_batch.sinks.structured import answer_type, parse_answers

SCHEMA = {
    "$defs": {"Node": {"properties": {"size": {"type": "number"}, "next": {"$ref": "#/$defs/Node"}}}},
    "properties": {
        "kind": {"enum": ["a", "b"]},
        "count": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "flags": {"type": "array", "items": {"type": ["boolean", "null"]}},
        "either": {"type": ["string", "integer"]},
        "node": {"$ref": "#/$defs/Node"},
    },
}


def test_fields_are_typed_and_what_has_no_one_type_is_json_text():
    kind = answer_type({"structured_outputs": {"json": SCHEMA}})
    answer = (
        '{"kind": "a", "count": 2, "flags": [true], "either": 5, "node": {"size": 1, "next": {"size": 2}}}'
    )

    whole, cut, huge, failed = parse_answers(
        [answer, answer[:20], f'{{"count": {10**30}}}', None], kind
    ).to_pylist()

    assert [field.type for field in kind][:3] == [pa.string(), pa.int64(), pa.list_(pa.bool_())]
    assert whole == {
        "kind": "a",
        "count": 2,
        "flags": [True],
        "either": "5",
        "node": {"size": 1.0, "next": '{"size": 2}'},
    }
    assert cut is huge is failed is None
