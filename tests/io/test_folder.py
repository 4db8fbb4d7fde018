import pickle

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from omni_batch.errors import JobError, RunError
from omni_batch.io.folder import Folder
from tests.jobs import expected, output, planned, work


class RenamingFileSystem(MemoryFileSystem):
    """Stands for storage such as SFTP, where a file is visible while it is being written."""

    protocol = "renaming"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("renaming://"))

    def pipe_file(self, path, value, mode="overwrite", **kwargs):
        assert "/data/" not in path
        super().pipe_file(path, value, mode, **kwargs)


def test_without_an_atomic_put_parts_are_renamed_into_place(tmp_path):
    fsspec.register_implementation("renaming", RenamingFileSystem, clobber=True)
    plan = planned(tmp_path, output={"path": f"renaming://{tmp_path}"})
    with plan.lease(range(24)):
        work(plan)
    assert output(plan) == expected(24)


def test_a_file_is_created_once_and_found_by_a_copy_of_the_folder(tmp_path, storage):
    folder = Folder(storage.get("path", str(tmp_path)), storage.get("storage_options"))
    with pytest.raises(FileNotFoundError):
        folder.read("a/file")
    assert [folder.create("a/file", text) for text in (b"first", b"second")] == [True, False]
    assert pickle.loads(pickle.dumps(folder)).read("a/file") == b"first"
    folder.delete(["a/absent", "a/file"])
    assert folder.sizes("a") == {}


def test_a_missing_bucket_is_named(tmp_path, s3):
    with pytest.raises(RunError, match="s3://no-such-bucket/out"):
        planned(tmp_path, output={**s3, "path": "s3://no-such-bucket/out"})


def test_an_unknown_protocol_is_a_wrong_job():
    with pytest.raises(JobError, match=r"output\.path: cannot open nothing://\*\*\*@host"):
        Folder("nothing://user:password@host/out")


def test_a_name_that_reads_as_a_pattern_deletes_in_no_other_folder(s3):
    plain, odd = (Folder(s3["path"] + end, s3["storage_options"]) for end in ("/run1", "/run[1]"))
    for folder in (plain, odd):
        folder.write("data/file", b"rows")
    odd.delete(["data/file"])
    assert (plain.sizes("data"), odd.sizes("data")) == ({"file": 4}, {})
