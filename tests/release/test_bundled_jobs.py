"""Each bundled job with its real model. Triton's interpreter is slow, so the answers are kept short."""

import pytest

from omni_batch.config.load import ROOT

pytestmark = pytest.mark.release

# In an order that lets them share engines. Each with its overrides, and what its last row must hold.
SHORT = {"sampling": {"max_tokens": 3}, "source": {"limit": 2}}
JOBS = {
    "caption": (SHORT, lambda row: len(row["caption_vec"]) == len(row["image_vec"][0]) == 576),
    "documents": (
        {"source": {"limit": 1}, "stages.1.sampling.max_tokens": 2},
        lambda row: (
            [page["heading"] for page in row["page_parsed"]] == ["Flour", "Yeast"]
            and row["summary_generation"]
        ),
    ),
    "vqa": (SHORT, lambda row: row["generation"]),
    "video": (SHORT | {"source": {"limit": 1}, "prompt": {"video_frames": 2}}, lambda row: row["generation"]),
    "transcribe": (SHORT, lambda row: "train" in row["generation"]),
    "subtitles": (SHORT, lambda row: "train" in row["segments"][0]["text"]),
    "summarise": (
        {f"stages.{number}.sampling.max_tokens": 3 for number in (0, 1)} | {"source": {"limit": 2}},
        lambda row: "train" in row["transcript_generation"] and row["summary_generation"],
    ),
    "chat": (SHORT, lambda row: row["num_output_tokens"] == 3),
    "extract": ({"source": {"limit": 1}}, lambda row: row["parsed"].keys() == {"city", "kilograms"}),
    "valid_json": ({"source": {"limit": 1}}, lambda row: row["attempts"] > 1 and row["parsed"]["city"]),
    "openai_batch": ({"source": {"limit": 1}}, lambda row: "Paris" in row["generation"]),
    "steer": ({}, lambda row: row["generation"] == " " + row["word"]),
    "multiple_choice": ({}, lambda row: row["choice"] == row["right"]),
    "perplexity": ({}, lambda row: 1 < row["perplexity"] < 2000),
    "draft_dump": (
        {"source": {"limit": 1}},
        lambda row: (
            len(row["states"]) == len(row["loss_mask"]) > len(row["top_logprobs"]) == sum(row["loss_mask"])
        ),
    ),
    "rejection": (
        {"source": {"limit": 1}, "stages.0.sampling.max_tokens": 2, "stages.0.retry.attempts": 2},
        lambda row: row["sample"] == 3 and row["judge_score"] is not None,
    ),
    "retrieval": (
        {},
        lambda row: row["piece"] and row["text"].endswith("least.\n") and len(row["embedding"]),
    ),
    "embed": ({}, lambda row: len(row["embedding"]) == 384),
}


def test_no_job_is_left_out():
    assert JOBS.keys() == {file.stem for file in ROOT.glob("jobs/*.yaml")}


@pytest.mark.parametrize("name", JOBS)
def test_it_runs(run_rows, name):
    overrides, is_right = JOBS[name]
    rows = run_rows(name, **overrides)
    assert run_rows.summary["errors"] == 0 and is_right(rows[-1]), rows[-1]
