"""Time regenerating a dataset in which 1% of the rows changed, against generating it from scratch.

Both runs share one engine that has loaded and warmed up, so start-up is in neither time, and all else is.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

import omni_batch

FORMS = ("a story", "a letter", "a news item", "a diary entry", "a speech", "an advertisement")
PEOPLE = ("baker", "pilot", "nurse", "farmer", "sailor", "teacher", "miner", "painter", "judge", "tailor")
PLACES = ("Lisbon", "Nairobi", "Osaka", "Quito", "Tromso", "Perth", "Dakar", "Hanoi", "Calgary", "Tbilisi")


def question(chance: random.Random, number: int) -> str:
    form, person, place = map(chance.choice, (FORMS, PEOPLE, PLACES))
    return f"Task {number}: write {form} about a {person} in {place} in {chance.randrange(1700, 2000)}."


def timed(job: dict[str, Any], folder: Path, questions: list[str], **run: Any) -> tuple[float, Any]:
    source = folder.with_suffix(".parquet")
    pq.write_table(pa.table({"question": questions}), source)
    started = time.monotonic()
    summary = omni_batch.run(job, source={"path": source}, output={"path": folder}, run=run)
    return time.monotonic() - started, summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--max-tokens", type=int, default=32)
    options = parser.parse_args()
    job = {
        "model": {"name": options.model},
        "prompt": {"user": "{{ question }}"},
        "sampling": {"temperature": 0, "max_tokens": options.max_tokens},
    }
    chance = random.Random(0)
    questions = [question(chance, number) for number in range(options.rows)]
    edited, changed = list(questions), max(1, options.rows // 100)
    for place in chance.sample(range(options.rows), changed):
        edited[place] = question(chance, options.rows + place)
    chance.shuffle(edited)

    with tempfile.TemporaryDirectory() as temporary, omni_batch.keep_engine():
        root = Path(temporary)
        timed(job, root / "warm-up", [question(chance, -number) for number in range(1, 9)])
        scratch_s, scratch = timed(job, root / "scratch", questions)
        reuse_s, reuse = timed(job, root / "reuse", edited, reuse=str(root / "scratch"))

    assert (reuse["rows_computed"], reuse["rows_reused"]) == (changed, options.rows - changed)
    print(f"from scratch: {scratch_s:7.2f} s, {scratch['rows_computed']} rows computed")
    print(f"with reuse:   {reuse_s:7.2f} s, {changed} rows computed, {reuse['rows_reused']} reused")
    print(f"of which looking up and copying: {reuse['timings']['reuse_s']:.2f} s")
    print(f"speed-up: {scratch_s / reuse_s:.1f}x")


if __name__ == "__main__":
    main()
