"""Any bytes give rows, row errors or a JobError."""

import gzip
import json
import random
from collections import Counter

import pytest

from omni_batch.errors import JobError
from tests.sources.reading import jsonl, opened, tar, write
from tests.sources.test_source import WRITERS

TEXTS = [{"__key__": str(n), "txt": f'é "{n}",\n'} for n in range(6)]
NESTED = [{"a": n, "b": [0.5, None], "c": {"d": "é", "e": [{"f": True}]}} for n in range(4)]
BATCH = [{"custom_id": str(n), "url": "/v1/completions", "body": {"prompt": "a"}} for n in range(3)]
NPY = b"\x93NUMPY\x01\x00\x36\x00{'descr': '<i1', 'fortran_order': False, 'shape': ()}\n\x07"
SEEDS = {
    **{
        f"a.{suffix}": WRITERS[suffix](TEXTS)
        for suffix in ("parquet", "arrow", "arrows", "jsonl.gz", "tar.gz")
    },
    "a.jsonl": jsonl(NESTED),
    "batch.jsonl": jsonl(BATCH),
    "a.json": json.dumps(NESTED),
    "b.json": "\n".join(json.dumps(row, indent=1) for row in NESTED),
    "a.csv": 'id,text\n1,"a, ""b"""\n2,é\n3,\n',
    "a.tsv": "id\ttext\n1\ta\n2\té\n",
    "a.csv.gz": gzip.compress(b"id,text\n1,a\n", mtime=0),
    "a.tar": tar([("1.txt", b"a"), ("1.json", b"{}"), ("1.cls", b"1"), ("1.npy", NPY)])[:5120],
    "metadata.jsonl": jsonl([{"file_name": "a.png", "x_file_names": ["a.png"], "n": 1}] * 2),
    "metadata.csv": "file_name,n\na.png,1\na.png,2\n",
}
PIECES = [bytes([byte]) for byte in b'"\\,:;[]{}\n\r\t\0 -\xff']
PIECES += [
    b"\\ud83d",
    b"9" * 25,
    b"1e999",
    b"NaN",
    b"null",
    b"[" * 2000,
    b'"x"',
    b"[]",
    b"{}",
    b"\xef\xbb\xbf",
]
PIECES += [b"sep=\n", b'sep="\n', b'"a":1,', b'"file_name":[1],', b'"file_name":{"a":1},', b'"":0,']


def mutated(rng, content):
    content = bytearray(content.encode() if isinstance(content, str) else content)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(content) + 1)
        piece = rng.choice(
            [rng.choice(PIECES), rng.choice(PIECES), rng.randbytes(1), b"", content[:start][-20:]]
        )
        content[start : start + rng.choice([0, 1, len(piece), len(piece), rng.randint(0, 30)])] = piece
    return bytes(content)


def outcome_of(path, content):
    write(path, content)
    try:
        source = opened(path.parent)
    except JobError as error:
        assert path.name in str(error).encode().decode()
        return "refused"
    batches = list(source.read(range(source.num_rows)))
    assert sum(len(batch.table) for batch in batches) == source.num_rows
    for batch in batches:
        batch.table.validate(full=True)
        assert batch.table.schema == source.schema
    json.dumps([source.snapshot(), source.skipped], ensure_ascii=False).encode()
    return "read"


@pytest.mark.parametrize("name", SEEDS)
def test_a_damaged_file_gives_rows_or_is_refused(tmp_path, name):
    rng = random.Random(name)
    if name.startswith("metadata"):
        write(tmp_path / "a.png", "x")
    assert outcome_of(tmp_path / name, SEEDS[name]) == "read"
    outcomes = Counter(outcome_of(tmp_path / name, mutated(rng, SEEDS[name])) for _ in range(150))
    assert outcomes["read"] or name.endswith(".gz")
