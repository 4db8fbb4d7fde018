"""Where features meet: random jobs over dirty rows, run piecemeal, against a plain reference.

A case is a few generations of one job. Each edits the rows, may reuse the outputs before it, and is run in
shards and replicas through signals, lost workers and a full disk. Its lookahead is often so small that rows
which share a picture or a prompt are pulled together from beyond it. To try more cases:

    OMNI_BATCH_CASES=5000 pytest tests/test_combinations.py
"""

import errno
import json
import os
import random
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path

import pyarrow.dataset
import pytest

from omni_batch import RunError, Stopped
from omni_batch import job as runner
from omni_batch.config import Job
from omni_batch.export import summary as summaries
from omni_batch.io.folder import Folder
from tests.stand_in import GREEDY, Backend, answer, seeded_draw

CASES = int(os.environ.get("OMNI_BATCH_CASES", 100))
SOURCE = "rows.jsonl"  # in every generation, so that the same seeds come up again
PLAIN = ["a", "a", "a", "b", "b", "é\U0001f600", "long", "wide"]
DIRTY = ["refuse", "flaky", "flaky", "skip", "drop", "explode", None]
MALFORMED = '{"q": "cut'
# Two names for one picture. The first is missing until the faults are fixed.
PICTURES = {"late.png": "1", "same.png": "1", "other.png": "2"}
SCHEMA = {"json": {"properties": {"answer": {"type": "string"}}}}
VERSIONS = cache(summaries._versions)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(summaries, "_versions", VERSIONS)


def draw_job(chance):
    def maybe(share, **settings):
        return settings if chance.random() < share else {}

    stages, seed = [], maybe(0.6, seed=3)
    for number in range(chance.choice([1, 1, 2, 2, 3])):
        follows = number and chance.random() < 0.5
        prompt = {"user": f"{{{{ s{number - 1}_generation }}}}" if follows else "{{ q }}"}
        prompt |= maybe(0.2, truncate="left") | maybe(0.3, per_row={"sampling": "own"})
        prompt |= maybe(0.25, function={"call": "tests.stand_in:without_skips", "reads": ["q"]})
        prompt |= maybe(0.3, images=["image"])
        sampling = {"temperature": chance.choice([0, 1, 1, 1]), **seed}
        sampling |= maybe(0.2, logprobs=2) | maybe(0.2, structured_outputs=SCHEMA)
        stages.append(
            {"name": f"s{number}", "model": {"name": "model"}, "prompt": prompt, "sampling": sampling}
        )
    stages[-1]["sampling"] |= maybe(0.3, n=chance.randint(2, 3))
    function = {"call": "tests.stand_in:judged", "reads": ["q", "sample"], "columns": {"length": "int64"}}
    return stages, maybe(0.3, function=function)


def draw_row(chance):
    if chance.random() < 0.04:
        return MALFORMED
    own = chance.choice([{}, {}, {}, {"temperature": 0}, {"temperature": 1}, {"top_p": 1}])
    q = chance.choice(DIRTY if chance.random() < 0.25 else PLAIN)
    return {"q": q, "image": chance.choice(list(PICTURES)), "own": own}


def respelt(chance, sampling):
    """With some whole numbers as floats."""
    floats = {key for key in ("temperature", "top_p") if chance.random() < 0.5}
    return {key: float(value) if key in floats else value for key, value in sampling.items()}


class Generation:
    """One output folder, with its source and its job."""

    def __init__(self, chance, backend, name, rows, stages, output, reuse):
        self.chance, self.backend, self.name = chance, backend, name
        self.stages, self.reuse, self.has_reused = stages, reuse, bool(reuse)
        layout = {"format": chance.choice(["parquet", "arrow"]), "part_rows": chance.choice([3, 7, 100])}
        self.output = {**output, **layout, "path": name}
        # The first row gives each column its type.
        self.rows = [{"q": "a", "image": "same.png", "own": {}}, *rows]
        lines = (
            row if row == MALFORMED else json.dumps(row | {"own": json.dumps(respelt(chance, row["own"]))})
            for row in self.rows
        )
        Path(SOURCE).write_text("".join(f"{line}\n" for line in lines))

    def run(self, replicas=1, **run):
        chance = self.chance
        job = {
            "source": {"path": SOURCE},
            "stages": [stage | {"sampling": respelt(chance, stage["sampling"])} for stage in self.stages],
            "output": self.output,
            "run": {
                "max_error_rate": 1,
                "reuse": self.reuse,
                "lookahead_rows": chance.choice([2, 5, 999]),
                **run,
            },
            "cluster": {"replicas": replicas, "unit_rows": chance.choice([None, 4])},
        }
        return runner.run_job(Job.model_validate(job))

    def run_into_trouble(self, monkeypatch, **run):
        """One shard, or all rows, as far as they get."""
        chance, backend = self.chance, self.backend
        trouble = chance.choice(["stop_after", "stop_after", "die_after", "kill_after", "disk"])
        shards, writes_left, put = chance.choice([1, 1, 2, 3]), chance.randint(1, 20), Folder._put

        def filling(folder, files):
            nonlocal writes_left
            if (writes_left := writes_left - 1) < 0:
                raise OSError(errno.ENOSPC, "No space left on device")
            put(folder, files)

        with monkeypatch.context() as patch, suppress(Stopped):
            if trouble == "disk":
                patch.setattr(Folder, "_put", filling)
            else:
                patch.setattr(backend, trouble, len(backend.works) + chance.randint(1, len(self.rows)))
            try:
                replicas = 2 if trouble == "kill_after" else chance.choice([1, 1, 2])
                self.run(replicas, shard=f"{chance.randrange(shards)}/{shards}", **run)
            except RunError as error:
                assert "the disk is full" in str(error)

    def finish(self, **run):
        chance, backend = self.chance, self.backend
        shards = chance.choice([1, 1, 2, 3])
        for shard in chance.sample(range(shards), shards):
            replicas = chance.choice([1, 1, 2, 3])
            fails = replicas > 1 and chance.random() < 0.3
            backend.start_errors = {1: RunError("out of memory")} if fails else {}
            summary = self.run(replicas, shard=f"{shard}/{shards}", **run)
        backend.start_errors = {}
        return summary

    def table(self):
        return (
            pyarrow.dataset.dataset(f"{self.name}/data", format=self.output["format"]).to_table().to_pylist()
        )


def expected_outcome(generation, row, found, draws):
    """What one output row should hold. Only a sampled answer's draw is taken from `found`, into `draws`."""
    expected, text, stopped = {}, None, "read" if row == MALFORMED else None
    for number, stage in enumerate(generation.stages):
        prompt, prefix = stage["prompt"], f"s{number}_"
        asked = None if stopped else row["q"] if prompt["user"] == "{{ q }}" else text
        if stopped:
            pass
        elif "function" in prompt and row["q"] == "skip":
            stopped = "filtered"
        elif asked is None:
            stopped = "template"
        elif "images" in prompt and not Path(row["image"]).exists():
            stopped = "read"
        elif "refuse" in asked:
            stopped = "validate"
        elif "flaky" in asked and generation.backend.flaky:
            may_be_copied = generation.has_reused and found[prefix + "error_stage"] != "validate"
            stopped = None if may_be_copied else "validate"
        is_judged = not stopped and "function" in generation.output and stage is generation.stages[-1]
        stopped = "function" if is_judged and row["q"] == "explode" else stopped
        expected[prefix + "error_stage"] = None if stopped == "filtered" else stopped
        if prefix + "filtered" in found:
            is_dropped = is_judged and row["q"] == "drop" and found["sample"] == 0
            expected[prefix + "filtered"] = stopped == "filtered" or is_dropped
            expected |= {"length": None if stopped or is_dropped else len(row["q"])} if is_judged else {}
        if stopped:
            expected[prefix + "generation"] = None
            continue

        asked += PICTURES[row["image"]] if "images" in prompt else ""
        sampling = stage["sampling"] | (row["own"] if "per_row" in prompt else {})
        draw = (found[prefix + "generation"] or "").rpartition("~")[2].rstrip('"}')
        if sampling["temperature"] == 0:
            draw = GREEDY
        elif number == 0 and "seed" in sampling and not generation.has_reused:
            sample = found["sample"] if len(generation.stages) == 1 else 0
            draw = seeded_draw(3, f"{SOURCE}:{found['source_row']}", sample)
        if draw != GREEDY and (found["sample"] == 0 or stage is generation.stages[-1]):
            draws[asked, draw] += 1
        columns = answer(asked, draw, sampling)
        text = columns["generation"]
        if "structured_outputs" in sampling:
            expected[prefix + "parsed"] = None if "long" in asked else json.loads(text)
        unasked = {"truncated": "truncate" not in prompt, "logprobs": "logprobs" not in sampling}
        expected |= {prefix + name: value for name, value in columns.items() if not unasked.get(name)}
    return expected


def check(generation, summary):
    table, stages = generation.table(), generation.stages
    samples = range(stages[-1]["sampling"].get("n", 1))
    places = [(row, sample) for row in range(len(generation.rows)) for sample in samples]
    assert [(found["source_row"], found["sample"]) for found in table] == places

    draws = Counter()
    for found in table:
        row = generation.rows[found["source_row"]]
        expected = expected_outcome(generation, row, found, draws)
        assert {name: found[name] for name in expected} == expected
        assert found["q"] == (None if row == MALFORMED else row["q"])
    assert [answer for answer, rows in draws.items() if rows > 1] == []

    def rows_with(name):
        return len({row["source_row"] for row in table if any(row.get(f"s{n}_{name}") for n in range(3))})

    unparsed = sum(
        row.get(f"s{n}_parsed", True) is None and row[f"s{n}_generation"] is not None
        for row in table
        for n in range(len(stages))
        if row["sample"] == 0 or n == len(stages) - 1
    )
    counts = {"errors": rows_with("error"), "filtered": rows_with("filtered"), "unparsed": unparsed}
    counts |= {"status": "complete", "rows": len(generation.rows), "truncated": rows_with("truncated")}
    assert {key: summary[key] for key in counts} == counts


@pytest.mark.parametrize("seed", range(CASES))
def test_any_mix_of_features_gives_the_reference(seed, tmp_path, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.chdir(tmp_path)
    with_pages = seed % 20 == 0  # the report and the card would take a third of the time
    backend = Backend(random.Random(seed)).install(monkeypatch, with_report=with_pages)
    if not with_pages:
        monkeypatch.setattr(summaries, "write_card", lambda *_: None)
    Path("model").mkdir()
    for name, content in PICTURES.items():
        Path(name).write_text(content)
    stages, output = draw_job(chance)
    rows, earlier = [draw_row(chance) for _ in range(chance.randint(0, 14))], []

    for number in range(chance.choice([1, 2, 2, 3])):
        if chance.random() < 0.7:
            rows = [row for row in rows if chance.random() < 0.9] + chance.sample(rows, len(rows) // 3)
            chance.shuffle(rows)
        reuse = chance.sample(earlier, chance.randint(min(len(earlier), 1), len(earlier)))
        generation = Generation(chance, backend, f"out-{number}", rows, stages, output, reuse)
        earlier.append(generation.name)
        if has_faults := chance.random() < 0.5:
            backend.flaky = True
            Path("late.png").unlink()
        for _ in range(chance.choice([0, 1, 2])):
            generation.run_into_trouble(monkeypatch)
        if is_finished := not has_faults or chance.random() < 0.7:
            check(generation, generation.finish())
        backend.flaky = False
        Path("late.png").write_text(PICTURES["late.png"])
        if has_faults and (chance.random() < 0.7 or not is_finished):
            generation.reuse = chance.choice([reuse, reuse, reuse[:-1]])
            if chance.random() < 0.3:
                generation.run_into_trouble(monkeypatch, retry_errors=True)
            check(generation, generation.finish(retry_errors=True))

    if not has_faults and "function" not in output:  # or some rows have failed that now would not
        again = Generation(chance, backend, "again", rows, stages, output, [generation.name])
        assert again.run()["rows_computed"] == 0
        assert [row | {"own": 0} for row in again.table()] == [row | {"own": 0} for row in generation.table()]
