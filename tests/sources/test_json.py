import bz2
import gzip
import io
import json
import lzma
import random

import pyarrow as pa
import pytest

from omni_batch.errors import JobError
from omni_batch.sources import reader
from omni_batch.sources.formats import json_values
from tests.sources.reading import errors_of, jsonl, opened, rows_of, write

ROWS = [{"id": 1, "text": "a"}, {"id": 2, "text": "é"}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", jsonl(ROWS).rstrip()),
        ("a.jsonl", json.dumps(ROWS) + "\n"),
        ("a.jsonl", json.dumps(ROWS, indent=2)),
        ("a.jsonl", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
        ("a.json", jsonl(ROWS)),
        ("a.json", "\ufeff \n" + json.dumps(ROWS)),
        ("a.json", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
        ("a.json.gz", gzip.compress(json.dumps(ROWS).encode(), mtime=0)),
        ("a.jsonl.gz", b"".join(gzip.compress(jsonl([row]).encode(), mtime=0) for row in ROWS)),
        ("a.jsonl.bz2", bz2.compress(jsonl(ROWS).encode())),
        ("a.jsonl.xz", lzma.compress(jsonl(ROWS).encode())),
        ("a.JSONL.zst", pa.compress(jsonl(ROWS).encode(), "zstd", asbytes=True)),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("a.") else "",
)
def test_layouts_and_compressions(tmp_path, name, content):
    assert rows_of(opened(write(tmp_path / name, content))) == ROWS


@pytest.mark.parametrize("split_into_files", [False, True])
@pytest.mark.parametrize(
    ("values", "expected", "kind"),
    [
        ([1, "a", None, True], ["1", "a", None, "true"], pa.string()),
        ([1, 0.5], [1.0, 0.5], pa.float64()),
        (["a.jpg", ["b.jpg", "c.jpg"], []], [["a.jpg"], ["b.jpg", "c.jpg"], []], pa.list_(pa.string())),
        ([None, "2024-01-01"], [None, "2024-01-01"], pa.string()),
        ([{"a": None}, {"a": 1}], [{"a": None}, {"a": 1}], pa.struct({"a": pa.int64()})),
        ([{"a": 1}, {"b": 2}], ['{"a": 1}', '{"b": 2}'], pa.json_()),
        ([[{"c": "x"}], [{"c": ["y"]}]], ['[{"c": "x"}]', '[{"c": ["y"]}]'], pa.json_()),
        ([2**64, 1], [str(2**64), "1"], pa.json_()),
    ],
)
def test_a_column_gets_the_type_that_holds_all_its_values(tmp_path, values, expected, kind, split_into_files):
    for number, part in enumerate([[value] for value in values] if split_into_files else [values]):
        write(tmp_path / f"{number}.jsonl", jsonl({"v": value} for value in part))
    source = opened(tmp_path)
    assert source.schema.field("v").type == kind
    assert [row["v"] for row in rows_of(source)] == expected


def random_value(rng, depth=0):
    kinds = [lambda: None, lambda: rng.randint(-3, 3), lambda: 0.5, lambda: "s", lambda: True]
    if depth < 3:
        kinds += [
            lambda: [random_value(rng, depth + 1) for _ in range(rng.randint(0, 2))],
            lambda: {key: random_value(rng, depth + 1) for key in rng.choice(["a", "a", "ab", ""])},
        ] * 3
    return rng.choice(kinds)()


@pytest.mark.parametrize("seed", range(5))
def test_no_value_is_lost_wherever_the_batches_end(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    rows = [{f"c{n}": random_value(rng) for n in range(300)} for _ in range(3)]
    whole = opened(write(tmp_path / "a.jsonl", jsonl(rows)))
    monkeypatch.setattr(reader, "BATCH_ROWS", 1)
    assert opened(tmp_path).schema == whole.schema
    assert errors_of(whole) == {}
    for row, found in zip(rows, rows_of(whole), strict=True):
        for field in whole.schema:
            value, cell = row[field.name], found[field.name]
            if field.type == pa.json_() and cell is not None:
                assert json.loads(cell) == value
            else:
                assert cell in (value, [value], json.dumps(value), [json.dumps(value)])


def test_a_key_that_first_appears_late_is_kept(tmp_path):
    source = opened(write(tmp_path / "a.jsonl", jsonl([{"n": 0}] * 20_000 + [{"n": 1, "late": "x"}])))
    assert rows_of(source, range(19_999, 20_001)) == [{"n": 0, "late": None}, {"n": 1, "late": "x"}]


@pytest.mark.parametrize("line", [b'{"t": "cut', b"[1]", b'{"t": "\xe9"}', b'{"t": "\\ud800"}', b"[" * 5000])
def test_a_bad_line_alone_is_a_bad_row(tmp_path, line):
    source = opened(write(tmp_path / "a.jsonl", b'{"t": "a"}\n' + line + b'\n{"t": "b"}\n'))
    assert rows_of(source) == [{"t": "a"}, {"t": None}, {"t": "b"}]
    assert list(errors_of(source)) == [1]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", jsonl(ROWS).encode("utf-16")),
        ("a.json", json.dumps(ROWS)[:-3]),
        ("a.json", jsonl([ROWS, ROWS])),
        ("a.jsonl.gz", gzip.compress(jsonl(ROWS).encode())[:-12]),
    ],
    ids=["UTF-16", "array cut short", "an array a line", "gzip cut short"],
)
def test_a_file_whose_rows_cannot_be_counted_is_refused(tmp_path, name, content):
    with pytest.raises(JobError, match=f"cannot read {name}"):
        opened(write(tmp_path / name, content))


def test_an_openai_batch_keeps_each_body_as_written(tmp_path):
    bodies = [{"messages": [{"role": "user", "content": "Hi"}], "temperature": t} for t in (0, 0.5)]
    lines = [{"custom_id": n, "url": "/v1/chat/completions", "body": body} for n, body in enumerate(bodies)]
    source = opened(write(tmp_path / "batch.jsonl", "{oops\n" + jsonl(lines)))
    assert (source.format, source.schema.names) == ("openai_batch", ["custom_id", "method", "url", "body"])
    assert [(row["custom_id"], row["body"]) for row in rows_of(source, range(1, 3))] == [
        ("0", json.dumps(bodies[0])),
        ("1", json.dumps(bodies[1])),
    ]
    assert list(errors_of(source)) == [0]


@pytest.mark.parametrize("as_array", [False, True])
def test_an_array_holds_the_same_values_as_lines_do(tmp_path, as_array):
    rows = [b'{"n": 12345678901234567890123}', b'{"x": NaN}', b'{"\\ud83d": 1}', b'{"s": {"\\ud83d": 1}}']
    rows += [b'{"t": "\\ud83d"}', b'{"t": "\xe9"}', b'{"t": "\\ud83d\\ude00"}']
    source = opened(write(tmp_path / "a.json", b"[%s]" % b",".join(rows) if as_array else b"\n".join(rows)))
    found = rows_of(source)
    assert (found[0]["n"], str(found[1]["x"]), found[6]["t"]) == ("12345678901234567890123", "nan", "😀")
    assert sorted(errors_of(source)) == [2, 3, 4, 5]


def test_a_first_line_that_is_an_array_is_only_a_bad_row(tmp_path):
    source = opened(write(tmp_path / "a.jsonl", jsonl([ROWS, *ROWS])))
    assert (list(errors_of(source)), rows_of(source)[1:]) == ([0], ROWS)


@pytest.mark.parametrize("seed", range(20))
def test_an_array_is_read_as_json_loads_reads_it_wherever_the_chunks_end(monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(json_values, "CHUNK_CHARS", rng.randint(1, 40))
    values = [random_value(rng) for _ in range(20)] + [-1.5e-300, 10**40, float("-inf"), '"😀\\' * 30]
    text = json.dumps(rng.sample(values, len(values)), indent=rng.choice([None, 0, 30])).encode()
    assert [value for value, _ in json_values.json_values(io.BytesIO(text))] == json.loads(text)
    with pytest.raises(ValueError, match="not valid JSON"):
        list(json_values.json_values(io.BytesIO(text[: rng.randrange(1, len(text))])))


def test_lines_that_end_in_a_carriage_return_are_refused_with_the_cause(tmp_path):
    with pytest.raises(JobError, match="carriage return"):
        opened(write(tmp_path / "a.jsonl", jsonl(ROWS).replace("\n", "\r")))
