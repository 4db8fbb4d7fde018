"""A job that is run again after its source has grown, or after an edit, compared with a fresh run."""

import gzip
import json
import os
import random
import shutil
from collections import Counter
from contextlib import contextmanager, nullcontext, suppress
from itertools import count
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import omni_batch
from omni_batch import JobError, RunError, Stopped
from omni_batch.config.load import load_job
from omni_batch.export.files import write_exports
from omni_batch.io.folder import Folder
from omni_batch.job import run_job
from omni_batch.plan import make_plan
from omni_batch.plan.stored import StoredJob
from omni_batch.sources import Source
from omni_batch.sources.formats import json as json_format
from omni_batch.status import describe, job_status
from tests.stand_in import Backend

JOB = {
    "model": {"name": "model"},
    "source": {"path": "in"},
    "prompt": {"user": "{{ text }}"},
    "output": {"path": "out", "part_rows": 4},
}
UPDATE = {"run.update": True}
CASES = int(os.environ.get("OMNI_BATCH_CASES", "10"))


class Killed(BaseException):
    pass


@pytest.fixture
def backend(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()
    Path("in").mkdir()
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    return Backend().install(monkeypatch)


def run(**overrides):
    return omni_batch.run(JOB, **overrides)


def lines(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


def append(name, content):
    with Path("in", name).open("ab") as file:
        file.write(content.encode() if isinstance(content, str) else content)


def output(path="out", storage_options=None):
    """What a reader who knows only of data/ finds."""
    folder = Folder(path, storage_options)
    tables = [pq.read_table(pa.BufferReader(folder.read(f"data/{name}"))) for name in folder.sizes("data")]
    return [row for table in tables for row in table.to_pylist()]


def column(name, rows=None):
    return [row[name] for row in (output() if rows is None else rows)]


@contextmanager
def killed_after(steps):
    """No change to an output folder gets through after that many, except to leases, which would lapse."""
    attempt, taken = Folder._attempt, count()

    def counted(folder, what, *arguments, **options):
        if what.startswith(("write", "delete", "move")) and "leases" not in what and next(taken) >= steps:
            raise Killed
        return attempt(folder, what, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        patch.setattr(Folder, "_attempt", counted)
        yield


class Nights:
    """A source and a job that change at random. Each row has a text of its own."""

    def __init__(self, chance):
        self.chance, self.numbers = chance, count()
        self.kind = chance.choice(["jsonl", "csv", "txt"])
        self.files, self.is_ended = {}, {}
        self.limit, self.prompt = chance.choice([None, None, 3]), "{{ text }}"
        self.is_staged = chance.random() < 0.3
        self.add_file()
        self.add_file()

    def job(self):
        stages = [
            {"name": "a", "prompt": {"user": self.prompt}},
            {"name": "b", "prompt": {"user": "{{ a_generation }}"}},
        ]
        own = {"stages": stages, "prompt": None} if self.is_staged else {"prompt.user": self.prompt}
        return {"source.limit": self.limit, "sampling.temperature": 0, **own}

    def texts(self):
        return [text for _, texts in sorted(self.files.items()) for text in texts][: self.limit]

    def new_texts(self):
        size = 1 if self.kind == "txt" else self.chance.randint(1, 5)
        return [f"row{next(self.numbers)}" for _ in range(size)]

    def write(self, name, texts, is_appended=False):
        body = lines(*texts) if self.kind == "jsonl" else "".join(text + "\n" for text in texts)
        if is_appended:
            head = "" if self.is_ended[name] else "\n"
        else:
            head = "text\n" if self.kind == "csv" else ""
            Path("in", name).unlink(missing_ok=True)
        self.is_ended[name] = self.kind != "txt" and self.chance.random() < 0.5
        append(name, head + (body if self.is_ended[name] else body[:-1]))
        os.utime(Path("in", name), (1, next(self.numbers) + 1))
        self.files[name] = (self.files[name] if is_appended else []) + texts

    def add_file(self):
        self.write(f"{self.chance.randrange(10**9):09}.{self.kind}", self.new_texts())

    def change(self):
        name = self.chance.choice(sorted(self.files))
        what = self.chance.choice(
            ["file", "file", "lines", "lines", "limit", "touch", "row", "gone", "prompt"]
        )
        if what == "lines" and self.kind != "txt":
            self.write(name, self.new_texts(), is_appended=True)
        elif what == "limit":
            self.limit = self.limit and self.chance.choice([None, self.limit + 3])
        elif what == "touch":
            os.utime(Path("in", name), (1, next(self.numbers) + 1))
        elif what == "row":
            self.write(name, self.new_texts() + self.files[name][1:])
        elif what == "gone" and len(self.files) > 1:
            Path("in", name).unlink()
            del self.files[name]
        elif what == "prompt":
            self.prompt += "!"
        else:
            self.add_file()


@pytest.mark.parametrize("seed", range(CASES))
def test_any_history_ends_as_a_fresh_run_does(backend, seed):
    chance = random.Random(seed)
    nights, asked, before = Nights(chance), set(), []
    for night in range(5):
        prompt = nights.prompt
        for _ in range(chance.randint(1, 2) if night else 0):
            nights.change()
        job, wanted = nights.job(), nights.texts()
        shards = chance.choice([1, 1, 2, 3])
        is_edited = nights.prompt != prompt or not set(column("text", before)) <= set(wanted)
        if is_edited:
            with pytest.raises(JobError, match=r"run\.update=true"):
                run(**job)
        elif nights.limit is None and chance.random() < 0.5:
            with suppress(JobError):  # rows may have moved within a file
                run(**job, **{"run.shard": "0/2"})
                assert output()[: len(before)] == before
        is_killed = night and chance.random() < 0.5
        if is_killed:
            with killed_after(chance.randrange(25)):
                run(**job, **UPDATE)
            texts = column("text")
            assert len(texts) == len(set(texts))
            assert output()[: len(before)] == before or is_replaced()
        del backend.works[:]
        for shard in chance.sample(range(shards), shards):
            replicas = 2 if chance.random() < 0.15 else None
            run(**job, **UPDATE, **{"run.shard": f"{shard}/{shards}", "cluster.replicas": replicas})
        prompts = [str(work.prompt.messages) for work in backend.works]
        assert len(prompts) == len(set(prompts)) and asked.isdisjoint(prompts)

        del backend.works[:]
        run(**job, **{"output.path": f"fresh{night}"})
        asked, before = {str(work.prompt.messages) for work in backend.works}, output()
        fresh = output(f"fresh{night}")
        assert column("text", fresh) == wanted
        for row in (*fresh, *(rows := output())) if nights.kind == "txt" else ():
            del row["source_row"]  # which counts a folder's files in the order of their coming
        rows = rows if nights.kind == "txt" else before
        assert sorted(rows, key=lambda row: wanted.index(row["text"])) == fresh
        summary = json.loads(Path("out/summary.json").read_text())
        assert (summary["status"], summary["rows"]) == ("complete", len(wanted))
        assert not Folder("out").sizes(".omni_batch/updates")


def is_replaced():
    """Whether an update got as far as moving its rows into place."""
    return Path("out/.omni_batch/applying").exists() or job_status("out")["unattended"] == []


@pytest.mark.parametrize("change", ["lines", "file", "limit"])
def test_growth_reads_and_computes_only_the_new_rows(backend, monkeypatch, change):
    append("m.jsonl", lines(*(f"old{n}" for n in range(30))) + (lines("x", "y") if change == "limit" else ""))
    run(**{"source.limit": 30 if change == "limit" else None})
    before, parts = output(), {file: file.stat().st_mtime_ns for file in Path("out/data").iterdir()}
    if change != "limit":
        append("m.jsonl" if change == "lines" else "a.jsonl", lines("x", "y"))
    read, parse, indices, parsed = Source.read, json_format._parse, set(), set()

    def reading(source, rows, columns=None):
        indices.update(rows)
        return read(source, rows, columns)

    monkeypatch.setattr(Source, "read", reading)
    monkeypatch.setattr(json_format, "_parse", lambda line: parsed.add(line) or parse(line))
    summary = run()
    assert (summary["rows"], summary["rows_computed"], indices) == (32, 2, {30, 31})
    assert len(parsed) <= 2 + 10  # the first lines tell the format
    assert output()[:30] == before and column("text")[30:] == ["x", "y"]
    assert all(file.stat().st_mtime_ns == time for file, time in parts.items())
    assert run()["rows_computed"] == 0


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("a.jsonl", lines("a", "b"), lines("A", "b", "c")),
        ("a.jsonl", lines("a") + '{"text": "b', lines("a", "b")),
        ("a.jsonl", lines("a", "b")[:-1], lines("a", "b")[:-1] + lines("c")),
        ("a.jsonl", lines(1), lines(1, 1.5)),
        ("a.jsonl", lines("a"), lines("a") + '{"text": "b", "more": 1}\n'),
        ("a.jsonl", '[{"text": "a"}]\n', '[{"text": "a"}]\n' + lines("b")),
        ("a.csv", "text\na", "text\nab\nc\n"),
        ("a.txt", "a\n", "a\nb\n"),
    ],
)
def test_a_longer_file_whose_old_rows_would_differ_needs_an_update(backend, name, old, new):
    append(name, old)
    run(**{"run.max_error_rate": 1})
    before = output()
    Path("in", name).write_text(new)
    with pytest.raises(JobError, match=r"(?s)run\.update=true.*run\.overwrite=true deletes"):
        run()
    assert output() == before
    run(**{"output.path": "fresh", "run.max_error_rate": 1})
    breaks_a_row = any(column("error", output("fresh")))
    with pytest.raises(RunError, match="has not replaced") if breaks_a_row else nullcontext():
        run(**UPDATE, **{"run.max_error_rate": 1})
    assert column("text") == column("text", before if breaks_a_row else output("fresh"))


def test_a_compressed_file_and_a_list_grow(backend):
    append("a.jsonl.gz", gzip.compress(lines("a").encode()))
    run()
    append("a.jsonl.gz", gzip.compress(lines("b").encode()))
    assert run()["rows_computed"] == 1 and column("text") == ["a", "b"]

    def listed(texts):
        job = JOB | {"source": {"data": [{"text": text} for text in texts]}, "output": {"path": "list"}}
        return omni_batch.run(job)["rows_computed"]

    assert [listed("ab"), listed("abc")] == [2, 1]
    with pytest.raises(JobError, match="different job"):
        listed("Abcd")


@pytest.mark.parametrize("layout", ["plain", "metadata", "format 1", "documents"])
def test_a_folder_of_files_grows(backend, layout):
    suffix = "pdf" if layout == "documents" else "png"

    def add(*stems):
        for stem in stems:
            append(f"{stem}.{suffix}", stem)
            os.utime(f"in/{stem}.{suffix}", (1, len(os.listdir("in"))))
            if layout == "metadata":
                append("metadata.jsonl", json.dumps({"file_name": f"{stem}.png"}) + "\n")

    job = {"prompt": {"user": "{{ file_name }}:", "images": [] if layout == "documents" else "image"}}
    add("m", "x")
    run(**job)
    if layout == "format 1":
        plan = json.loads((path := Path("out/.omni_batch/plan.json")).read_text())
        del plan["source"]["spans"], plan["source"]["schema"], plan["source"]["files"][0]["members"]
        path.write_text(json.dumps(plan))
    for stems in (["a", "p"], ["b"], []):
        add(*stems)
        assert run(**job)["rows_computed"] == len(stems)
    assert column("file_name") == [f"{stem}.{suffix}" for stem in "mxapb"]
    assert all(row["generation"].split("~")[0].count(row["file_name"]) == 1 for row in output())
    add("c")
    append(f"m.{suffix}", "edited")
    with pytest.raises(JobError, match="different job"):
        run(**job)


def test_shards_share_the_new_rows_and_a_late_one_leaves_newer_rows_alone(backend):
    def shard(number):
        return {"run.shard": f"{number}/3"}

    append("a.jsonl", lines(*map(str, range(30))))
    run()
    append("a.jsonl", lines(*"abcdef"))
    assert run(**shard(0))["rows_computed"] == 2
    first = make_plan(load_job(JOB, overrides=shard(0)), lambda source: None)
    append("a.jsonl", lines(*"xyz"))
    with first.lease(first.shares()[-1]):
        assert run(**shard(1))["rows_computed"] == 2
    summary = run_job(load_job(JOB, overrides=shard(2)), is_planned=True)
    assert (summary["status"], summary["rows"]) == ("complete", 36)
    assert [run(**shard(number))["rows_computed"] for number in range(3)] == [1, 1, 1]
    assert column("text")[30:] == list("abcdefxyz")
    with pytest.raises(JobError, match="grew"), first.lease(range(1)):
        pass


def test_a_kill_at_any_step_of_an_update_loses_no_answer_and_repeats_none(backend):
    append("a.jsonl", lines(*"aabcde"))
    run()
    before, old_names = output(), set(os.listdir("out/data"))
    shutil.move("out", "old")
    Path("in/a.jsonl").write_text(lines(*"xaaabde"))
    for steps in count():
        shutil.rmtree("out", ignore_errors=True)
        shutil.copytree("old", "out")
        summary = None
        with killed_after(steps):
            summary = run(**UPDATE)
        names = set(os.listdir("out/data"))
        assert names <= old_names or names.isdisjoint(old_names)
        assert output() == before or is_replaced()
        if Path("out/summary.json").exists():
            assert json.loads(Path("out/summary.json").read_text())["rows"] == len(output())
        assert run(**UPDATE)["status"] == "complete"
        assert column("text") == list("xaaabde") and len(set(column("generation"))) == 7
        assert Counter(column("generation", before)) - Counter(column("generation")) == {
            before[3]["generation"]: 1
        }
        if summary:
            assert (summary["rows_computed"], summary["rows_reused"]) == (2, 5) and steps > 10
            break


def test_unsealed_rows_and_those_of_an_update_that_was_given_up_are_reused(backend):
    def stopped(**overrides):
        backend.stop_after = len(backend.works) + 6
        with pytest.raises(Stopped):
            run(**overrides, **{"output.part_rows": 100, "sampling.n": 2})

    append("a.jsonl", lines(*(f"old{n}" for n in range(12))))
    stopped()
    Path("in/a.jsonl").write_text(lines("new", *(f"old{n}" for n in range(12)), "last"))
    stopped(**UPDATE)
    assert "run.update is stopped: 12 of 14 rows" in describe(job_status("out"))
    Path("in/a.jsonl").write_text(lines("last", "new", *(f"old{n}" for n in range(12))))
    assert run(**UPDATE, **{"sampling.n": 2})["rows_computed"] == 2
    assert all(row["generation"].startswith(row["text"] + "~") for row in output())
    assert column("sample") == [0, 1] * 14 and len(set(column("generation"))) == 28


def test_a_dry_run_plans_growth_and_an_update_and_writes_nothing(backend):
    def planned():
        plan = make_plan(load_job(JOB, overrides={"run.dry_run": True, **UPDATE}), lambda source: None)
        return plan.source.num_rows, bool(plan.job.run.reuse)

    append("a.jsonl", lines("a"))
    run()
    before = Folder(".").sizes("out")
    append("a.jsonl", lines("b"))
    assert planned() == (2, False)
    Path("in/a.jsonl").write_text(lines("c"))
    assert planned() == (1, True) and Folder(".").sizes("out") == before


def test_an_update_that_fails_keeps_the_old_answers(backend):
    append("a.jsonl", lines("a", "b"))
    run()
    before, edit = output(), {"prompt.user": "flaky {{ text }}", **UPDATE}
    backend.flaky = True
    with pytest.raises(RunError, match="has not replaced"):
        run(**edit)
    assert output() == before and run()["status"] == "complete"
    backend.flaky = False
    assert run(**edit, **{"run.retry_errors": True})["errors"] == 0
    assert [text[:7] for text in column("generation")] == ["flaky a", "flaky b"]


def test_what_is_made_from_the_rows_follows_them(tmp_path, monkeypatch):
    def requests(*names):
        bodies = ((name, {"messages": [{"role": "user", "content": name}]}) for name in names)
        records = ({"custom_id": name, "url": "/v1/chat/completions", "body": body} for name, body in bodies)
        return "".join(json.dumps(record) + "\n" for record in records)

    def check(*names, **overrides):
        omni_batch.run(job, **overrides)
        for file in ("responses.jsonl", "export/all.jsonl", "export/by_command.jsonl")[
            : 2 + (len(names) > 1)
        ]:
            records = map(json.loads, Path("out", file).read_text().splitlines())
            assert column("custom_id", records) == list(names)
        assert f"| Input rows | {len(names)} |" in Path("out/README.md").read_text()
        assert all(name in Path("out/report.html").read_text() for name in names)

    monkeypatch.chdir(tmp_path)
    Backend().install(monkeypatch, with_report=True)
    Path("model").mkdir()
    Path("in").mkdir()
    job = JOB | {"prompt": {"request": "body"}, "export": {"all": {"as": "rows"}}, "output": {"path": "out"}}
    append("m.jsonl", requests("first"))
    check("first")
    stored = StoredJob.open("export", "out")
    write_exports(stored, load_job(job | {"export": {"by_command": {"as": "rows"}}}))
    append("a.jsonl", requests("second"))
    check("first", "second")
    Path("in/m.jsonl").write_text(requests("third"))
    check("second", "third", **UPDATE)


def test_from_s3_to_s3_with_shards(backend, s3):
    files = fsspec.filesystem("s3", **s3["storage_options"])
    root = s3["path"].removesuffix("out") + "in"
    job = {"source": s3 | {"path": root}, "output": s3}

    def computed(**overrides):
        return sum(run(**job, **overrides, **{"run.shard": f"{n}/2"})["rows_computed"] for n in range(2))

    files.pipe(f"{root}/m.jsonl", lines(*"abc")[:-1].encode())
    assert run(**job)["rows_computed"] == 3
    files.pipe({f"{root}/m.jsonl": lines(*"abcd").encode(), f"{root}/a.jsonl": lines("e").encode()})
    assert computed() == 2
    before = output(**s3)
    assert column("text", before) == list("abced")
    files.pipe(f"{root}/m.jsonl", lines(*"aBcd").encode())
    assert computed(**UPDATE) == 1
    after = output(**s3)
    assert column("text", after) == list("eaBcd")
    assert len(set(column("generation", after)) & set(column("generation", before))) == 4
    assert not Folder(s3["path"], s3["storage_options"]).sizes(".omni_batch/updates")


@pytest.mark.parametrize(
    ("edited", "is_held"),
    [
        ("ab?d!", True),
        ("xyabc?!", True),  # the broken row has moved to where there was none
        ("abc?e", True),  # as many errors as before
        ("aBcd!?", False),  # the bad row is new
        ("?abcd!", False),
        ("xaBcd!", False),  # the bad row has only moved
    ],
)
def test_an_update_is_held_if_rows_that_had_answers_cannot_be_read(backend, edited, is_held):
    def write(texts):
        broken = {"?": '{"text": \n', "!": "[1 2]\n"}
        Path("in/a.jsonl").write_text("".join(broken.get(text, lines(text)) for text in texts))

    job = {"run.max_error_rate": 1, **UPDATE}
    write("abcd!")
    run(**job)
    before = output()
    write(edited)
    if is_held:
        for _ in range(2):
            with pytest.raises(RunError, match=r"cannot read 1 row.*a\.jsonl.*not valid JSON"):
                run(**job)
        assert output() == before
        write(edited := edited.replace("?", "z"))
    run(**job)
    assert column("text") == [text if text.isalpha() else None for text in edited]


def test_a_held_update_goes_on_once_its_missing_file_is_back(backend):
    append("a.jsonl", "".join(json.dumps({"text": name, "image": f"../{name}.png"}) + "\n" for name in "ab"))
    job = {"source.path": "in/a.jsonl", "prompt.images": "image", "run.max_error_rate": 1, **UPDATE}
    for name in "ab":
        Path(f"{name}.png").write_text(name)
    run(**job)
    before, job["prompt.user"] = output(), "New {{ text }}"
    os.rename("b.png", "away")
    with pytest.raises(RunError, match=r"run\.retry_errors=true"):
        run(**job)
    assert output() == before
    os.rename("away", "b.png")
    assert run(**job, **{"run.retry_errors": True})["errors"] == 0
    assert [text[:5] for text in column("generation")] == ["New a", "New b"]


def test_an_update_refuses_a_lower_limit_and_an_empty_source(backend):
    append("a.jsonl", lines(*"abc"))
    run()
    before = output()
    with pytest.raises(JobError, match=r"source\.limit=2 is less than the 3 rows"):
        run(**UPDATE, **{"source.limit": 2})
    Path("in/a.jsonl").write_text("")
    with pytest.raises(JobError, match="has no rows"):
        run(**UPDATE, **{"prompt.user": "Hello"})
    assert output() == before and not Folder("out").sizes(".omni_batch/updates")
