import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import huggingface_hub.constants
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import save_file

from omni_batch.errors import JobError
from omni_batch.export.summary import record_run
from omni_batch.plan import adapter_folder, make_plan, models, result_identity
from omni_batch.plan.identity import changes
from tests.jobs import expected, make_job, output, planned, shards, work


@pytest.fixture
def hub(monkeypatch) -> dict:
    """The commit at the head of each repository."""
    heads = {"org/model": "a" * 40, "org/adapter": "b" * 40}
    monkeypatch.setattr(
        huggingface_hub.HfApi, "repo_info", lambda self, repo_id, **_: SimpleNamespace(sha=heads[repo_id])
    )
    return heads


@pytest.fixture(autouse=True)
def hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))


def files(root):
    return {file: file.read_bytes() for file in root.rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt": {"user": "Say {{ id }}"}}, 'prompt.user: was "{{ id }}", now "Say {{ id }}"'),
        ({"sampling": {"temperature": 0.5}}, "sampling.temperature: was absent, now 0.5"),
        ({"engine": {"dtype": "float16"}}, "engine.dtype"),
        ({"embeddings": {"vec": {}}}, "embeddings.vec.pool"),
        ({"task": "embed"}, 'task: was "generate", now "embed"'),
        ({"output": {"format": "arrow"}}, "output.format"),
        ({"output": {"include": ["logprobs"]}}, "output.include"),
        ({"source": {"limit": 5}}, "source.limit"),
    ],
)
def test_a_change_to_the_results_is_named_and_refused(tmp_path, change, message):
    work(planned(tmp_path), range(1))
    before = files(tmp_path / "out")
    with pytest.raises(JobError) as refusal:
        planned(tmp_path, **change)
    assert message in str(refusal.value) and files(tmp_path / "out") == before


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda root: (root / "user.txt").write_text("Edited"), "prompt.user_file"),
        (lambda root: (root / "model/config.json").write_text("[]"), "model.name"),
        (lambda root: pq.write_table(pa.table({"id": [1]}), root / "in.parquet"), "source file in.parquet"),
    ],
)
def test_an_edited_file_is_noticed(tmp_path, edit, message):
    (tmp_path / "user.txt").write_text("{{ id }}")
    prompt = {"user_file": str(tmp_path / "user.txt")}
    work(planned(tmp_path, prompt=prompt), range(1))
    edit(tmp_path)
    with pytest.raises(JobError, match=message):
        planned(tmp_path, prompt=prompt)


def test_speed_settings_and_the_models_place_may_change(tmp_path):
    first = planned(tmp_path, sampling={"temperature": 0})
    work(first, range(5))
    shutil.copytree(tmp_path / "model", tmp_path / "copy")
    second = planned(
        tmp_path,
        model={"name": str(tmp_path / "copy")},
        sampling={"temperature": 0.0},
        engine={"max_num_seqs": 3, "tensor_parallel_size": 2},
        output={"part_rows": 3},
        run={"shard": "1/2", "lookahead_rows": 5},
    )
    assert second.part_rows == 10 and work(second) == list(range(5, 24))
    assert result_identity(second.job, second.job.stages[0]) == result_identity(
        first.job, first.job.stages[0]
    )


def test_one_retrained_tensor_changes_a_large_models_identity(tmp_path, monkeypatch):
    monkeypatch.setattr(models, "_WHOLE_FILE_BYTES", 0)
    identities = set()
    for bias in (0.0, 1.0):
        weights = {"a": np.zeros(1_000_500), "b": np.full(4, bias), "c": np.zeros(1_500_000)}
        save_file(weights, tmp_path / "model.safetensors")
        identities.add(models.model_identity(str(tmp_path)))
    assert len(identities) == 2


def test_a_plan_with_no_rows_is_replaced_unless_a_runner_is_live(tmp_path):
    first = planned(tmp_path)
    with first.lease(range(24)), pytest.raises(JobError, match=r"(?s)sampling\.seed.*is working on rows"):
        planned(tmp_path, sampling={"seed": 1})
    assert planned(tmp_path, sampling={"seed": 1}).digest != first.digest
    with pytest.raises(JobError, match="another job"), first.lease(range(24)):
        pass


def test_hub_revisions_are_resolved_once(tmp_path, hub):
    model = {"name": "org/model", "adapters": {"tone": "org/adapter"}}
    first = planned(tmp_path, model=model)
    pinned = first.job.stages[0].model
    assert (pinned.revision, pinned.adapters) == ("a" * 40, {"tone": "org/adapter@" + "b" * 40})
    work(first, range(1))
    hub.clear()
    assert planned(tmp_path, model=model).job == first.job
    assert make_plan(first.job, lambda source: None).digest == first.digest
    with pytest.raises(JobError, match=r"model\.name: was .*aaaa.*, now .*cccc"):
        planned(tmp_path, model={**model, "revision": "c" * 40})
    hub.update({"org/model": "d" * 40, "org/adapter": "b" * 40})
    assert planned(tmp_path, model=model, run={"overwrite": True}).job.stages[0].model.revision == "d" * 40


def test_a_pinned_adapter_is_fetched_at_its_commit(tmp_path, monkeypatch):
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda name, revision, token: f"{name}/{revision}"
    )
    assert adapter_folder("org/adapter@abc") == "org/adapter/abc"
    assert adapter_folder(str(tmp_path)) == str(tmp_path)


def test_offline_the_cache_gives_the_commit(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    refs = tmp_path / "hub/models--org--model/refs"
    refs.mkdir(parents=True)
    (refs / "main").write_text("e" * 40)
    assert planned(tmp_path, model={"name": "org/model"}).job.stages[0].model.revision == "e" * 40


@pytest.mark.parametrize("name", ["org/unknown", "./no/such/folder"])
def test_an_unknown_model_is_refused_with_nothing_written(tmp_path, hub, name):
    with pytest.raises(JobError, match=r"model\.name"):
        planned(tmp_path, model={"name": name})
    assert not (tmp_path / "out").exists()


def test_a_refused_source_deletes_nothing(tmp_path):
    work(planned(tmp_path))
    before = files(tmp_path / "out")

    def refuse(source):
        raise JobError("no such column")

    with pytest.raises(JobError, match="no such column"):
        make_plan(make_job(tmp_path, run={"overwrite": True}), refuse)
    assert files(tmp_path / "out") == before


@pytest.mark.parametrize("name", ["notes.txt", "README.md", "data/part-0.parquet"])
def test_someone_elses_folder_is_never_taken(tmp_path, name):
    file = tmp_path / "out" / name
    file.parent.mkdir(parents=True)
    file.write_text("mine")
    with pytest.raises(JobError, match="did not write"):
        planned(tmp_path, run={"overwrite": True})
    assert files(tmp_path / "out") == {file: b"mine"}


def test_a_file_is_no_output_folder(tmp_path):
    with pytest.raises(JobError, match="is a file"):
        planned(tmp_path, output={"path": str(tmp_path / "in.parquet")})


@pytest.mark.parametrize("where", ["local", "s3"])
def test_overwriting_deletes_only_what_this_tool_wrote(tmp_path, request, where):
    storage = request.getfixturevalue("s3") if where == "s3" else {}
    plan = planned(tmp_path, output=storage)
    work(plan)
    record_run(plan, range(24), {"status": "complete"})
    for name in ("notes.txt", "README.md", "data/extra.csv", "report.html", ".omni_batch/logs/0.log"):
        plan.folder.write(name, b"text")
    with pytest.raises(JobError, match=r"data/extra\.csv"):
        planned(tmp_path, output=storage, run={"overwrite": True})
    plan.folder.delete(["data/extra.csv"])
    with plan.lease(range(3)), pytest.raises(JobError, match="is working on"):
        planned(tmp_path, output=storage, run={"overwrite": True})
    assert output(plan) == expected(24)

    plan = planned(tmp_path, output=storage, run={"overwrite": True})
    assert set(plan.folder.entries()) - {"data"} == {".omni_batch", "README.md", "notes.txt"}
    assert list(plan.folder.sizes(".omni_batch")) == ["plan.json"]
    assert work(plan) == list(range(24))
    record_run(plan, range(24), {"status": "complete"})
    assert plan.folder.read("README.md") == b"text"


@pytest.mark.parametrize("where", ["local", "s3"])
@pytest.mark.parametrize("after_another_job", [False, True])
def test_shards_agree_on_one_plan_and_overwrite_once(tmp_path, request, where, after_another_job):
    storage = request.getfixturevalue("s3") if where == "s3" else {}
    make_job(tmp_path)
    if after_another_job:
        work(planned(tmp_path, output=storage, sampling={"seed": 1}), failing=set(range(24)))

    def run_shard(number):
        settings = {**storage, "part_rows": 5 + number}
        plan = planned(tmp_path, output=settings, run={"shard": f"{number}/4", "overwrite": True})
        with plan.lease(shards(24, 4)[number]) as held:
            work(plan, held.rows)
        return plan

    with ThreadPoolExecutor(3) as pool:
        plans = [*pool.map(run_shard, range(3)), run_shard(3)]
    assert len({(plan.digest, plan.part_rows) for plan in plans}) == 1
    assert output(plans[0]) == expected(24)


@pytest.mark.parametrize(
    ("text", "message"), [(json.dumps({"format_version": 99}), "format 99"), ("{", "is damaged")]
)
def test_a_plan_that_cannot_be_read_is_replaced_only_on_request(tmp_path, text, message):
    planned(tmp_path).folder.write(".omni_batch/plan.json", text.encode())
    with pytest.raises(JobError, match=message):
        planned(tmp_path)
    assert len(work(planned(tmp_path, run={"overwrite": True}))) == 24


@pytest.mark.parametrize(
    ("settings", "fewest", "most"),
    [
        ({"sampling": {"max_tokens": 64}}, 50_000, 50_000),
        ({"embeddings": {"v": {"pool": "mean"}}, "sampling": {"max_tokens": 64, "n": 4}}, 3000, 4096),
        ({"embeddings": {"v": {"pool": "none"}}}, 50, 64),
    ],
)
def test_parts_are_sized_by_what_a_row_holds(tmp_path, settings, fewest, most):
    assert fewest <= planned(tmp_path, output={"part_rows": None}, **settings).part_rows <= most


@pytest.mark.parametrize("limit", [None, 1])
def test_media_count_towards_a_parts_size_only_if_kept(tmp_path, limit):
    make_job(tmp_path)
    images = [np.random.default_rng(seed).bytes(1 << 20) for seed in range(8)]
    pq.write_table(pa.table({"id": range(8), "image": images}), tmp_path / "in.parquet")
    kept = planned(tmp_path, source={"limit": limit}, output={"part_rows": None, "keep": "all"})
    dropped = planned(tmp_path, source={"limit": limit}, output={"part_rows": None})
    assert 200 < kept.part_rows <= 256 and dropped.part_rows > 10_000


def test_a_source_that_was_touched_or_copied_resumes_and_an_edited_one_does_not(tmp_path):
    make_job(tmp_path)
    write = partial(pq.write_table, compression="none", write_statistics=False)
    write(pa.table({"id": range(24)}), tmp_path / "in.parquet")
    first = planned(tmp_path)
    work(first, range(5))
    os.utime(tmp_path / "in.parquet", (1, 1))
    assert planned(tmp_path).digest == first.digest
    (tmp_path / "elsewhere").mkdir()
    copy = shutil.copy(tmp_path / "in.parquet", tmp_path / "elsewhere")
    assert work(planned(tmp_path, source={"path": copy})) == list(range(5, 24))
    write(pa.table({"id": range(1, 25)}), copy)
    assert os.path.getsize(copy) == os.path.getsize(tmp_path / "in.parquet")
    with pytest.raises(JobError, match=r"source file in\.parquet"):
        planned(tmp_path, source={"path": copy})


def test_a_plan_from_before_dependencies_were_recorded_resumes():
    before = {"prompt.function.source": ["a", "a"]}
    after = before | {"prompt.function.dependencies": ["b", "b"]}
    assert changes(before, after) == []
    assert changes(after, after | {"prompt.function.dependencies": ["c", "c"]})


@pytest.mark.parametrize("change", [{"prompt": {"user": "caf\udce9"}}, {"sampling": {"stop": b"\xff"}}])
def test_a_setting_that_is_not_utf8_is_a_wrong_job(tmp_path, change):
    with pytest.raises(JobError, match=r"(?i)utf-8"):
        planned(tmp_path, **change)
