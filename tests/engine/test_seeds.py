"""Sampled answers are independent draws, whichever engine makes them."""

import pytest

import omni_batch

pytestmark = [pytest.mark.release, pytest.mark.release_only]

ROWS = 8


def test_shards_and_restarts_draw_independently(tiny_model, tmp_path):
    job = {
        "model": {"name": tiny_model},
        "source": {"data": [{"text": "The same."}] * ROWS},
        "prompt": {"text": "{{ text }}"},
        "sampling": {"temperature": 1, "max_tokens": 5, "ignore_eos": True},
        "output": {"path": tmp_path, "include": ["output_token_ids"]},
    }
    for shard in ("0/2", "1/2"):
        summary = omni_batch.run(job, run={"shard": shard})

    answers = summary.dataset().to_table()["output_token_ids"].to_pylist()
    assert len(set(map(tuple, answers))) == ROWS


def test_an_engines_seed_is_the_jobs_and_differs_by_row(tiny_model):
    from omni_batch.engine.parameters import Parameters
    from tests.rendering import Ours

    ours = Ours(tiny_model, {"seed": 0})
    seeds = [
        Parameters(ours.renderer.model_config, ours.settings).for_row(None, row)[0].seed
        for row in ("rows.parquet:0", "rows.parquet:1", "rows.parquet:0")
    ]
    assert seeds[0] == seeds[2] != seeds[1]
