"""Random jobs that split, skip, retry, gather and export, run piecemeal, against a plain reference."""

import json
import random
import re
from collections import Counter
from pathlib import Path

import pytest

from omni_batch import job as runner
from omni_batch.config import Job
from omni_batch.export import summary as summaries
from omni_batch.status import job_status
from tests.stand_in import GREEDY, Backend
from tests.test_combinations import CASES, SOURCE, Generation, quick  # noqa: F401

WORDS = ["a", "a", "a", "b", "c", "long", "hard", "pass", "drop", "refuse", "flaky"]
ATTEMPTS = 3


def grade(row):
    """A stage's function. The stand-in's draws are random text, so about half of them are even."""
    generation = next(value for name, value in row.items() if name.endswith("generation"))
    asked, _, draw = generation.rpartition("~")
    return False if "drop" in asked else {"even": "hard" not in asked and draw[-1] in "02468ace"}


def draw_stages(chance):
    stages, is_split, multiplies = [], False, False
    seed = chance.choice([{}, {"seed": 3}])
    for number in range(chance.choice([1, 2, 2, 3])):
        name, before = f"s{number}", f"s{number - 1}_generation"
        stage = {"name": name, "model": {"name": "model"}}
        stage["sampling"] = {"temperature": chance.choice([0, 1, 1]), "n": chance.choice([1, 1, 2]), **seed}
        if multiplies and chance.random() < 0.4:
            stage["gather"], is_split, multiplies = True, False, False
            user = f"{{{{ {before} | select | join('+') }}}}"
        else:
            user = f"{{{{ {before} or '' }}}}" if number and chance.random() < 0.6 else "{{ q }}"
        if not is_split and chance.random() < 0.5:
            stage["split"], is_split = {"column": "items", "by": "items"}, True
        stage["prompt"] = {"user": user + ("/{{ items or '' }}" if is_split else "")}
        if chance.random() < 0.25:
            stage["when"] = "q != 'pass'"
        if chance.random() < 0.5:
            reads = [f"{name}_generation"]
            stage["function"] = {
                "call": "tests.test_building:grade",
                "reads": reads,
                "columns": {"even": "bool"},
            }
            if stage["sampling"]["temperature"] and chance.random() < 0.7:
                stage["retry"] = {"until": f"{name}_even", "attempts": ATTEMPTS}
        multiplies = multiplies or is_split or stage["sampling"]["n"] > 1
        stages.append(stage)
    return stages


class Building(Generation):
    def __init__(self, chance, backend, name, rows, stages, reuse):
        super().__init__(chance, backend, name, [], stages, {}, reuse)
        self.rows = [{"q": "a", "items": ["a"]}, *rows]
        Path(SOURCE).write_text("".join(json.dumps(row) + "\n" for row in self.rows))


def expected_rows(stages, row, is_flaky):
    """The output rows of one input row. A sampled answer's draw is `?`, and so is what follows from it."""
    branches = [{"item": None, "stopped": None, "columns": {}}]
    for number, stage in enumerate(stages):
        prefix, grown = f"s{number}_", []
        if stage.get("gather"):
            kept = [each for each in branches if each["stopped"] != "filtered"]
            error = next((each["stopped"] for each in kept if each["stopped"]), None)
            texts = [each["columns"][f"s{number - 1}_generation"] for each in kept]
            joined = {f"s{number - 1}_generation": "+".join(filter(None, texts))}
            branches = [
                {"item": None, "stopped": error if kept else "filtered", "columns": {}, "seen": joined}
            ]
        for branch in branches:
            seen = branch.pop("seen", branch["columns"])
            is_skipped = not branch["stopped"] and "when" in stage and row["q"] == "pass"
            pieces = [branch]
            if "split" in stage:
                pieces = [branch | {"columns": branch["columns"] | {prefix + "piece": None}}]
                if not branch["stopped"] and not is_skipped:
                    pieces = [
                        branch | {"item": item, "columns": branch["columns"] | {prefix + "piece": place}}
                        for place, item in enumerate(row["items"])
                    ] or [pieces[0] | {"stopped": "read"}]
            for piece in pieces:
                user = stage["prompt"]["user"]
                asked = row["q"] if "{{ q }}" in user else seen.get(f"s{number - 1}_generation") or ""
                asked += f"/{piece['item'] or ''}" if "items" in user else ""
                stopped, generation = piece["stopped"], None
                if not stopped and not is_skipped:
                    if "refuse" in asked or (is_flaky and "flaky" in asked):
                        stopped = "validate"
                    else:
                        generation = f"{asked}~{'?' if stage['sampling']['temperature'] else GREEDY}"
                        stopped = "filtered" if "function" in stage and "drop" in asked else None
                columns = {prefix + "generation": generation}
                columns[prefix + "error_stage"] = None if stopped == "filtered" else stopped
                answered = piece | {"stopped": stopped, "columns": piece["columns"] | columns}
                grown += [dict(answered) for _ in range(1 if is_skipped else stage["sampling"]["n"])]
        branches = grown
    rows = [each["columns"] for each in branches]
    return sorted(rows, key=lambda row: [value or 0 for name, value in row.items() if name.endswith("piece")])


def without_draws(value):
    return re.sub(r"~(draw\d+|[0-9a-f]{12})", "~?", value) if isinstance(value, str) else value


def check(building, summary):
    table, stages, last = building.table(), building.stages, f"s{len(building.stages) - 1}_"
    expected = [
        {"source_row": number, **each}
        for number, row in enumerate(building.rows)
        for each in expected_rows(stages, row, building.backend.flaky)
    ]
    assert len(table) == len(expected)
    places = Counter()
    for found, wanted in zip(table, expected, strict=True):
        assert {name: without_draws(found[name]) for name in wanted} == wanted
        place = (found["source_row"], *(found[name] or 0 for name in wanted if name.endswith("piece")))
        assert found["sample"] == places[place]
        places[place] += 1

    answered = [row for row in table if row[last + "generation"]]
    if stages[-1]["sampling"]["temperature"]:
        assert len({row[last + "generation"] for row in answered}) == len(answered)
    if "retry" in stages[-1]:
        for row in answered:
            graded = grade({"generation": row[last + "generation"]}) or {"even": None}
            assert (row[last + "even"], row[last + "accepted"]) == (graded["even"], bool(graded["even"]))
            assert row[last + "attempts"] == ATTEMPTS or row[last + "accepted"]
        counts = [sum(row[last + name] for row in answered) for name in ("attempts", "accepted")]
        assert [summary["stages"][-1][key] for key in ("tries", "accepted", "graded")] == [
            *counts,
            len(answered),
        ]
    if "split" in stages[-1]:
        pieces = sum(row[last + "piece"] is not None and row["sample"] == 0 for row in table)
        assert job_status(building.name)["stages"][-1]["pieces"] == pieces
    failed = {row["source_row"] for row in table if row[last + "error"]}
    assert (summary["status"], summary["rows"], summary["errors"]) == (
        "complete",
        len(building.rows),
        len(failed),
    )


@pytest.mark.parametrize("seed", range(CASES * 2 // 5))
def test_any_way_of_building_gives_the_reference(seed, tmp_path, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.chdir(tmp_path)
    with_pages = seed % 10 == 0
    backend = Backend(random.Random(seed)).install(monkeypatch, with_report=with_pages)
    if not with_pages:
        monkeypatch.setattr(summaries, "write_card", lambda *_: None)
    Path("model").mkdir()
    stages = draw_stages(chance)

    def draw_row():
        return {"q": chance.choice(WORDS), "items": chance.choices(WORDS, k=chance.choice([0, 1, 2, 3, 3]))}

    rows, reuse = [draw_row() for _ in range(chance.randint(0, 8))], []
    for number in range(2):
        building = Building(chance, backend, f"out-{number}", rows, stages, reuse)
        backend.flaky = not reuse and chance.random() < 0.4
        for _ in range(chance.choice([0, 1, 2])):
            building.run_into_trouble(monkeypatch)
        check(building, building.finish())
        if backend.flaky:
            backend.flaky = False
            check(building, building.finish(retry_errors=True))
        assert not with_pages or Path(building.name, "report.html").exists()
        earlier, reuse = building, [building.name]
        edited = [row | {"items": [*row["items"], chance.choice(WORDS)]} for row in rows[:2]]
        rows = chance.sample(rows := [*rows[1:], *edited, draw_row()], len(rows))

    again = Building(chance, backend, "again", earlier.rows[1:], stages, reuse)
    assert again.run()["rows_computed"] == 0
    assert again.table() == earlier.table()


def test_each_try_of_a_seeded_job_is_a_draw_of_its_own_and_the_same_every_time(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()

    def draws(name):
        backend = Backend(random.Random(name)).install(monkeypatch)
        stage = {"model": {"name": "model"}, "prompt": {"user": "?", "per_row": {"sampling": "own"}}}
        stage |= {"sampling": {"seed": 1, "n": 2}, "retry": {"until": "false", "sampling": {"top_p": 0.5}}}
        data = [{"own": "{}"}, {"own": "{}"}, {"own": '{"seed": 7}'}]
        runner.run_job(
            Job.model_validate({"source": {"data": data}, "stages": [stage], "output": {"path": name}})
        )
        return sorted((work.identity, json.dumps(work.prompt.sampling)) for work in backend.works)

    first = draws("one")
    own_seeds = {json.loads(sampling)["seed"] for _, sampling in first if "seed" in sampling}
    assert first == draws("two") and len({identity for identity, _ in first}) == 9
    assert len(own_seeds) == 3 and sum("top_p" in sampling for _, sampling in first) == 6
