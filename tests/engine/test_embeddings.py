"""Every kind of embedding against float32 transformers, on each code path that an engine can take."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import omni_batch
from tests.reference import assert_close, expected_embedding

pytestmark = pytest.mark.release

POOLED = {
    f"{span}_{pool}_{abs(layer)}": {"span": span, "pool": pool, "layer": layer}
    for span in ("prompt", "output", "all")
    for pool in ("mean", "last")
    for layer in (-1, 0, -2)
}
UNPOOLED = {f"{span}_states": {"span": span, "pool": "none"} for span in ("prompt", "output", "all")}

# Seven blocks of 32 positions hold fewer rows than are running, so some are preempted.
CRAMPED = {
    "num_gpu_blocks_override": 8,
    "max_model_len": 160,
    "max_num_batched_tokens": 40,
    "max_num_seqs": 4,
}
SHARED = "The same opening, long enough to fill two whole blocks of the cache. "
TEXTS = [SHARED + "One.", "Short.", SHARED + "Another ending.", "Something else entirely, too.", SHARED + "3"]

PATHS = {"default": {}, "compiled": {"enforce_eager": False}, "two-ranks": {"tensor_parallel_size": 2}}


@pytest.fixture(scope="module")
def reference(tiny_model):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)


@pytest.fixture(
    scope="module",
    params=["default", *(pytest.param(n, marks=pytest.mark.release_only) for n in ("compiled", "two-ranks"))],
)
def job(request, tiny_model):
    if "compiled" in request.param and not shutil.which("g++"):
        pytest.skip("compiling for a CPU needs g++")
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "two-ranks":
            patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
            patch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        yield {
            "model": {"name": tiny_model},
            "engine": CRAMPED | PATHS[request.param],
            "prompt": {"text": "{{ text }}"},
            "sampling": {"seed": 0, "max_tokens": 30, "ignore_eos": True},
            "embeddings": POOLED,
            "output": {"include": ["prompt_token_ids", "output_token_ids"]},
        }


def check(rows, embeddings, model):
    for row in rows:
        assert row["error"] is None
        ids = torch.tensor([row["prompt_token_ids"] + row["output_token_ids"][:-1]])
        with torch.no_grad():
            layers = model(ids, output_hidden_states=True).hidden_states
        for name, embedding in embeddings.items():
            states = layers[embedding.get("layer", -1)][0].numpy()
            expected = expected_embedding(states, row["num_prompt_tokens"], **embedding)
            if expected is None:
                assert row[name] is None
            else:
                assert_close(row[name], expected)


def test_pooled_with_shared_prefixes_chunks_and_preemption(job, run_rows, reference):
    rows = run_rows(job, [{"text": text} for text in TEXTS])

    check(rows, POOLED, reference)
    load = run_rows.summary["engine"]
    assert load["preemptions"] > 0 and 0 < load["cache_hit_rate"] < 1 and 1 < load["mean_batch_size"] <= 4
    log = next(Path(run_rows.summary["job"]["output"]["path"], ".omni_batch/logs").iterdir()).read_text()
    assert re.search(r"Reserved \d+ MiB for capturing embeddings.*KV cache size", log, re.DOTALL)


def test_per_token_with_stop_strings_and_several_samples(job, run_rows, reference):
    own = [{"stop": list("abcdefghijklmnopqrstuvwxyz"), "n": 2}, {"max_tokens": 1}, {"max_tokens": 5}]
    data = [{"text": text, "own": json.dumps(each)} for text, each in zip(TEXTS, own, strict=False)]

    rows = run_rows(job, data, embeddings=UNPOOLED, prompt={"per_row": {"sampling": "own"}})

    assert [row["sample"] for row in rows] == [0, 1, 0, 0]
    assert rows[0]["finish_reason"] == "stop" and rows[0]["output_token_ids"] != rows[1]["output_token_ids"]
    assert rows[2]["output_states"] is None
    check(rows, POOLED | UNPOOLED, reference)


def test_pooled_when_a_request_ends_on_a_stop_string_or_token(job, run_rows, reference):
    own = [{"stop": list("abcdefghijklmnopqrstuvwxyz")}, {"stop_token_ids": list(range(2, 60))}]
    data = [{"text": SHARED, "own": json.dumps(each)} for each in own]

    rows = run_rows(job, data, prompt={"per_row": {"sampling": "own"}})

    assert [row["finish_reason"] for row in rows] == ["stop", "stop"]
    check(rows, POOLED, reference)


def test_with_structured_output(job, run_rows, reference):
    sampling = {"ignore_eos": False, "structured_outputs": {"regex": "[a-f]{3,9}!"}}

    rows = run_rows(job, [{"text": text} for text in TEXTS[:3]], sampling=sampling, embeddings=UNPOOLED)

    assert all(re.fullmatch("[a-f]{3,9}!", row["generation"]) for row in rows)
    check(rows, POOLED | UNPOOLED, reference)


def save_adapter(folder, model):
    """A rank-8 adapter on each MLP's output. Returns what it adds to each weight."""
    torch.manual_seed(1)
    tensors, changes = {}, {}
    for name, weight in model.named_parameters():
        if name.endswith("down_proj.weight"):
            down, up = torch.randn(8, weight.shape[1]) * 0.2, torch.randn(weight.shape[0], 8) * 0.2
            stem = f"base_model.model.{name.removesuffix('.weight')}"
            tensors |= {f"{stem}.lora_A.weight": down, f"{stem}.lora_B.weight": up}
            changes[name] = up @ down
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["down_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return changes


def test_each_rows_adapter_shapes_its_states(tiny_model, run_rows, reference, tmp_path):
    import copy

    changes = save_adapter(tmp_path / "adapter", reference)
    adapted = copy.deepcopy(reference)
    adapted.load_state_dict({key: value + changes.get(key, 0) for key, value in adapted.state_dict().items()})
    embeddings = {"vec": {"span": "all"}, "unit": {"normalize": True, "dtype": "float16"}}
    job = {
        "model": {"name": tiny_model, "adapters": {"tuned": str(tmp_path / "adapter")}},
        "prompt": {"text": SHARED, "per_row": {"adapter": "adapter"}},
        "sampling": {"temperature": 0, "max_tokens": 6},
        "output": {"include": ["prompt_token_ids", "output_token_ids"]},
        "run": {"max_error_rate": 1},
    }

    plain, tuned, unknown = run_rows(
        job, [{"adapter": a} for a in (None, "tuned", "tund")], embeddings=embeddings
    )

    check([plain], {"vec": embeddings["vec"]}, reference)
    check([tuned], {"vec": embeddings["vec"]}, adapted)
    assert not np.allclose(plain["unit"], tuned["unit"], atol=0.01)
    assert "Did you mean 'tuned'" in unknown["error"]
    units = omni_batch.to_numpy(run_rows.summary.dataset().to_table()["unit"])
    assert units.dtype == np.float16
    np.testing.assert_allclose(np.linalg.norm(units[:2].astype(float), axis=1), 1, atol=1e-3)
