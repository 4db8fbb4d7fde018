"""The main job on a real vision-language model, with several render processes and chunked prefill."""

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pytest
import torch
from PIL import Image

import omni_batch
from omni_batch.config.load import ROOT
from omni_batch.engine.cpu import defaults as cpu
from tests.models import VISION, save_tiny_llava
from tests.reference import (
    assert_close,
    cosine,
    encoded,
    expected_embedding,
    opened,
    photos,
    plain_vllm_chat,
)

PHOTOS = photos()
DTYPE = "float32" if cpu.lacks_arithmetic(torch.bfloat16) else "bfloat16"  # plain vLLM would emulate it
ENGINE = {"mm_processor_kwargs": {"do_image_splitting": False}, "max_model_len": 512, "dtype": DTYPE}
SAMPLING = {"temperature": 0, "max_tokens": 8}
JOB = {
    "model": {"name": VISION},
    "engine": {**ENGINE, "max_num_batched_tokens": 48, "max_num_seqs": 8, "enable_mm_embeds": True},
    "prompt": {"user": "{{ question }}", "images": "image"},
    "sampling": SAMPLING,
    "run": {"render_processes": 3, "max_error_rate": 1},
}
HIDDEN = {
    "prompt_mean": {"span": "prompt"},
    "prompt_last": {"span": "prompt", "pool": "last"},
    "answer_mean": {"span": "output"},
    "inner_mean": {"span": "all", "layer": 20},
}
QUESTIONS = [
    ("cat", "Which animal is this?"),
    ("coffee", "What is in the cup?"),
    ("cat", "What colour are its eyes?"),
    ("rocket", "What is this?"),
    ("coffee", "What colour is the saucer?"),
]


def conversation(name, question):
    parts = [{"type": "image_pil", "image_pil": opened(PHOTOS[name])}, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]


@pytest.fixture(scope="module")
def answered(shared_engine, tmp_path_factory):
    summary = omni_batch.run(
        JOB,
        source={"data": [{"image": PHOTOS[name], "question": text} for name, text in QUESTIONS]},
        embeddings={"image_vec": {"of": "encoder"}, **HIDDEN},
        output={
            "path": tmp_path_factory.mktemp("answered"),
            "include": ["prompt_token_ids", "output_token_ids"],
        },
    )
    return summary.dataset().to_table().to_pylist()


def test_prompts_and_greedy_answers_equal_plain_vllms(answered, tmp_path):
    conversations = [conversation(*each) for each in QUESTIONS]
    expected = plain_vllm_chat(tmp_path, VISION, ENGINE, conversations, SAMPLING)
    assert [(row["prompt_token_ids"], row["generation"]) for row in answered] == expected


def test_prompts_and_embeddings_match_transformers(answered):
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(VISION, do_image_splitting=False)
    model = AutoModelForImageTextToText.from_pretrained(VISION, dtype=torch.float32)
    for (name, question), row in zip(QUESTIONS, answered, strict=True):
        turn = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        text = processor.apply_chat_template(turn, add_generation_prompt=True)
        inputs = processor(text=text, images=[opened(PHOTOS[name])], return_tensors="pt")
        assert row["prompt_token_ids"] == inputs["input_ids"][0].tolist()

        ids = torch.tensor([row["prompt_token_ids"] + row["output_token_ids"][:-1]])
        pixels = {key: inputs[key] for key in ("pixel_values", "pixel_attention_mask")}
        with torch.no_grad():
            output = model(ids, **pixels, output_hidden_states=True)
        assert_close(row["image_vec"], output.image_hidden_states.mean(1))
        for column, embedding in HIDDEN.items():
            states = output.hidden_states[embedding.get("layer", -1)][0].numpy()
            assert_close(row[column], expected_embedding(states, row["num_prompt_tokens"], **embedding))


def test_every_row_gets_its_own_images_in_prompt_order(answered, run_rows):
    known = {name: row["image_vec"][0] for (name, _), row in zip(QUESTIONS, answered, strict=True)}
    generator = np.random.default_rng(0)
    wanted = [list(generator.choice(list(known), generator.integers(0, 3))) for _ in range(16)]
    data = [{"image": [PHOTOS[n] for n in names], "question": f"Say {i}."} for i, names in enumerate(wanted)]

    rows = run_rows(JOB, data, embeddings={"vec": {"of": "encoder"}}, sampling={"max_tokens": 1})

    nearest = [[max(known, key=lambda n: cosine(vec, known[n])) for vec in row["vec"]] for row in rows]
    assert nearest == wanted


def test_bad_rows_become_error_rows_and_spare_their_neighbours(answered, run_rows):
    cat, question = PHOTOS["cat"], QUESTIONS[0][1]
    data = [
        {"image": cat, "question": "word " * 470},
        {"image": cat, "question": question},
        {"image": cat[:900], "question": question},
        {"image": cat, "question": None},
        {"image": None, "question": "What does <video> mean?"},
        {"image": encoded(Image.new("RGB", (1, 1))), "question": question},
        {"image": encoded(Image.new("RGB", (3000, 4))), "question": question},
        {"image": None, "question": "Is <image> a token?"},
    ]

    rows = run_rows(JOB, data, embeddings={"vec": {}}, output={"include": ["rendered_prompt"]})

    too_long, good, cut, null, text_only, dot, strip, token = rows
    assert too_long["error_stage"] == "validate"
    assert "length 54" in too_long["error"] and "512" in too_long["error"]
    assert (too_long["generation"], too_long["vec"]) == (None, None)
    assert good["generation"] == answered[0]["generation"]
    assert (cut["error_stage"], null["error_stage"]) == ("decode", "template")
    assert "What does <video> mean?" in text_only["rendered_prompt"]
    assert dot["generation"] and strip["generation"]
    assert token["error"] or token["num_prompt_tokens"] < 30


def test_request_dicts_with_and_without_media_share_a_job(answered, run_rows):
    text = f"<|im_start|>User:<image>{QUESTIONS[0][1]}<end_of_utterance>\nAssistant:"
    requests = [
        {"prompt": text, "multi_modal_data": {"image": opened(PHOTOS["cat"])}},
        {"prompt": "One, two, three,", "mm_processor_kwargs": {"do_image_splitting": False}},
        {"prompt": "No placeholder.", "multi_modal_data": {"image": opened(PHOTOS["cat"])}},
    ]
    job = {**JOB, "prompt": {"request": "request"}}

    with_image, text_only, mismatched = run_rows(job, [{"request": each} for each in requests])

    assert with_image["generation"] == answered[0]["generation"]
    assert "four" in text_only["generation"]
    assert mismatched["error_stage"] == "render"


def test_an_image_model_gets_a_videos_sampled_frames(answered, run_rows):
    job = {**JOB, "prompt": {"user": "Which animal is this?", "video": "video", "video_frames": 2}}
    source = {"path": str(ROOT / "jobs/data/videos"), "limit": 1}

    (row,) = run_rows(job, source=source, embeddings={"frames": {"of": "encoder"}})

    assert len(row["frames"]) == 2 and row["frames"][0] != row["frames"][1]
    assert "cat" in row["generation"].lower()


@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_other_tools_read_the_output_as_it_is(answered, run_rows, format, tmp_path):
    import datasets

    data = [{"image": PHOTOS["cat"], "question": "What?"}, {"image": b"junk", "question": "What?"}]
    embeddings = {"image_vec": {"of": "encoder"}, "vec": {"dtype": "float16"}}
    rows = run_rows(JOB, data, embeddings=embeddings, output={"format": format})
    folder = run_rows.summary["job"]["output"]["path"]

    table = pyarrow.dataset.dataset(f"{folder}/data", format=format).to_table()
    assert table.schema.field("vec").type == pa.list_(pa.float16(), 576)
    assert table.schema.field("image_vec").type == pa.list_(pa.list_(pa.float32(), 576))
    assert "image" not in table.column_names
    assert datasets.load_dataset(folder, split="train", cache_dir=tmp_path / "cache").to_list() == rows
    generations = [rows[0]["generation"], None]
    if format == "parquet":
        assert pd.read_parquet(f"{folder}/data")["vec"].isna().tolist() == [False, True]
        table = duckdb.read_parquet(f"{folder}/data/*")
    else:
        table = table.drop_columns("vec")  # DuckDB takes float16 from Parquet only
    assert duckdb.sql('select generation from "table"').fetchall() == [(each,) for each in generations]


def test_a_model_that_takes_no_stored_encoder_outputs_says_so_before_the_run(run_rows):
    data = [{"question": "What?", "states": np.zeros((64, 576), np.float32)}]
    with pytest.raises(omni_batch.JobError, match=r"prompt\.image_embeds"):
        run_rows(JOB, data, prompt={"images": [], "image_embeds": "states"})


def test_stored_encoder_outputs_stand_in_for_the_images(run_rows, tmp_path):
    job = {
        "model": {"name": save_tiny_llava(tmp_path / "llava")},
        "engine": {"enable_mm_embeds": True},
        "sampling": SAMPLING,
    }
    first = run_rows(
        job,
        [{"image": PHOTOS[name]} for name in ("cat", "rocket")],
        prompt={"user": "What?", "images": "image"},
        embeddings={"states": {"of": "encoder", "pool": "none"}, "vec": {}},
    )
    stored = {"path": run_rows.summary["job"]["output"]["path"]}

    prompt = {"user": "What?", "image_embeds": "states"}
    second = run_rows(job, source=stored, prompt=prompt, embeddings={"vec": {}}, output={"keep": []})

    assert [row["generation"] for row in second] == [row["generation"] for row in first]
    np.testing.assert_allclose([row["vec"] for row in second], [row["vec"] for row in first], atol=0.01)
    assert not np.allclose(first[0]["vec"], first[1]["vec"], atol=0.01)
