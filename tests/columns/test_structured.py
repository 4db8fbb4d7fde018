import json
import random

import pyarrow as pa
import pytest

from omni_batch.columns.structured import answer_type, parse_answers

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


@pytest.mark.parametrize(
    "answer",
    [
        r'{"either": "\ud83d"}',
        r'{"either": {"\udc00": 1}}',
        r'{"kind": "\ud83d"}',
        '{"either": ' + "[" * 100_000 + "]" * 100_000 + "}",
        '{"count": ' + "9" * 5000 + "}",
        '{"node": {"size": 1' + "0" * 400 + "}}",
        '{"count": NaN}',
        '{"count": 1.5}',
        '{"count": true}',
        '{"flags": ""}',
        '{"node": {"size": "12"}}',
        "[]",
    ],
    ids=lambda answer: answer[:30],
)
def test_an_answer_that_does_not_fit_is_null_and_spoils_no_other(answer):
    kind = answer_type({"structured_outputs": {"json": SCHEMA}})
    misfit, good = parse_answers([answer, '{"count": 3.0}'], kind).to_pylist()
    assert misfit is None and good["count"] == 3


def test_any_json_gives_a_valid_column():
    chance, kind = random.Random(0), answer_type({"structured_outputs": {"json": SCHEMA}})
    scalars = [None, True, 0, 2**63, -1.5, float("inf"), "", "a", "\ud83d", "\0"]

    def value(depth):
        if not depth or chance.random() < 0.4:
            return chance.choice(scalars)
        if chance.random() < 0.3:
            return [value(depth - 1) for _ in range(chance.randrange(3))]
        return {key: value(depth - 1) for key in chance.sample([*SCHEMA["properties"], "size", "next"], 2)}

    column = parse_answers([json.dumps(value(3)) for _ in range(3000)], kind)
    column.validate(full=True)
    assert 0 < column.null_count < len(column)
