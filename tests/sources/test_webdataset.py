import io
import pickle

import numpy as np
import pytest

from omni_batch.errors import JobError
from omni_batch.sources.schemas import features_of
from tests.sources.reading import errors_of, opened, rows_of, tar, write


def npy(array):
    saved = io.BytesIO()
    np.save(saved, array)
    return saved.getvalue()


def test_members_become_typed_columns(tmp_path):
    members = {
        "./v1.0/a.jpg": b"pixels",
        "./v1.0/._a.jpg": b"macOS",
        "./v1.0/a.txt": b"A cat",
        "./v1.0/a.cls": b"3\n",
        "b.JPG": b"more",
        "b.json": b'{"k": 1}',
        "b.npy": npy(np.array([1, 2], np.uint8)),
        "b.pkl": pickle.dumps(1),
    }
    source = opened(write(tmp_path / "a.tar", tar(members.items())))
    assert [{k: v for k, v in row.items() if v is not None} for row in rows_of(source)] == [
        {"__key__": "v1.0/a", "jpg": {"bytes": b"pixels", "path": "./v1.0/a.jpg"}, "txt": "A cat", "cls": 3},
        {
            "__key__": "b",
            "jpg": {"bytes": b"more", "path": "b.JPG"},
            "json": '{"k": 1}',
            "npy": {"data": b"\1\2", "shape": [2], "dtype": "uint8"},
            "pkl": pickle.dumps(1),
        },
    ]
    assert features_of(source.schema) == {"jpg": {"_type": "Image"}}


def test_a_bad_member_spoils_only_its_sample(tmp_path):
    members = [
        ("a.json", b"{"),
        ("b.npy", npy(np.array([{}]))),
        ("c.txt", b"1"),
        ("c.txt", b"2"),
        ("d.txt", b""),
    ]
    errors = errors_of(opened(write(tmp_path / "a.tar", tar(members))))
    assert list(errors) == [0, 1, 2]
    assert "allow_pickle" in errors[1]


@pytest.mark.parametrize(
    "damage",
    [lambda t: t[:1024], lambda t: t[:1100], lambda t: t[:1540], lambda t: t[:1024] + b"x" * 512 + t[1536:]],
    ids=["cut between members", "cut in a header", "cut in a member", "bad header"],
)
def test_a_damaged_tar_is_never_taken_for_a_shorter_one(tmp_path, damage):
    whole = tar((f"{key}.txt", b"text" * 9) for key in "abc")
    with pytest.raises(JobError, match=r"cannot read a\.tar"):
        opened(write(tmp_path / "a.tar", damage(whole)))
