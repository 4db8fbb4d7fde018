"""Whole jobs over inputs whose names or values could get in the run's way."""

import re
import time

import pandas as pd
import pyarrow as pa
import pytest

import omni_batch


def test_an_earlier_output_is_a_source_with_no_prefix(run_rows, job, tmp_path):
    data = [{"q": "a", "__index": 7, "__conversation": "x"}, {"q": "b", "__index": 7, "__conversation": "y"}]
    first = run_rows(job, data, output={"path": tmp_path / "first"})
    assert [(row["input___index"], row["input___conversation"]) for row in first] == [(7, "x"), (7, "y")]
    job |= {"prompt": {"user": "{{ generation }}"}}
    second = run_rows(job, source={"path": tmp_path / "first"}, output={"path": tmp_path / "second"})
    third = run_rows(job, source={"path": tmp_path / "second"})
    direct = run_rows(job, [{"generation": row["generation"]} for row in first])
    for one, two, three, alone in zip(first, second, third, direct, strict=True):
        assert (two["input_generation"], two["generation"]) == (one["generation"], alone["generation"])
        assert (three["input_generation"], three["input_input_generation"]) == (
            one["generation"],
            two["generation"],
        )


def test_a_stages_column_hides_the_inputs_from_later_stages(run_rows, job):
    stages = [
        {"name": "one", "prompt": {"user": "{{ one_generation }}"}},
        {"name": "two", "prompt": {"user": "{{ input_one_generation }}|{{ one_generation }}"}},
    ]
    job |= {"prompt": None, "stages": stages}
    (row,) = run_rows(job, [{"one_generation": "old"}], output={"include": ["rendered_prompt"]})
    assert row["input_one_generation"] == "old" and "user: old\n" in row["one_rendered_prompt"]
    assert f"user: old|{row['one_generation']}\n" in row["two_rendered_prompt"]


@pytest.mark.parametrize("format", ["parquet", "arrow"])
@pytest.mark.parametrize("ordered", [False, True])
def test_files_with_different_categories(run_rows, job, tmp_path, format, ordered):
    (tmp_path / "in").mkdir()
    kinds = {name: [f"{name}{n}" for n in range(100)] for name in "ab"}
    for name, values in kinds.items():
        frame = pd.DataFrame({"q": "a", "kind": pd.Categorical(values, ordered=ordered)})
        frame.to_parquet(tmp_path / f"in/{name}.parquet")
    rows = run_rows(job, source={"path": tmp_path / "in"}, output={"format": format})
    assert [row["kind"] for row in rows] == kinds["a"] + kinds["b"]


@pytest.mark.parametrize("key", ["prompt", "output"])
def test_a_timestamp_out_of_range_is_kept_and_fails_only_its_rows_function(job, tmp_path, key):
    job.setdefault(key, {})["function"] = lambda row: True
    data = pa.table({"q": ["a", "b"], "at": pa.array([0, 2**62], pa.timestamp("us"))})
    summary = omni_batch.run(
        job, **{"source.data": data, "output.path": tmp_path / "out", "run.max_error_rate": 1}
    )
    table = summary.dataset().to_table()
    assert table["at"] == data["at"] and table["error_stage"].to_pylist() == [None, "function"]


@pytest.mark.parametrize("hang", [lambda: time.sleep(1000), lambda: re.fullmatch("(a+)+", "a" * 100 + "b")])
def test_functions_that_never_return(run_rows, job, hang):
    def hang_on(text):
        return lambda row: row["q"] != text or hang()

    job["prompt"]["function"] = hang_on("a")
    run = {"stall_timeout_s": 3, "max_error_rate": 1}
    before, after, good = run_rows(job, [{"q": q} for q in "abc"], output={"function": hang_on("b")}, run=run)
    assert before["error"].startswith("prompt.function: not done within run.stall_timeout_s")
    assert after["error"].startswith("output.function: not done within run.stall_timeout_s")
    assert good["generation"]
