"""`task: likelihood` against float32 transformers, on each code path that an engine can take."""

import copy
import json
import math

import numpy as np
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import omni_batch
from omni_batch.doctor.models import save_tiny_qwen_vl
from tests import families
from tests.engine.test_embeddings import SHARED, save_adapter
from tests.reference import assert_close, movie, opened, photos

PER_TOKEN = ["prompt_token_ids", "loss_mask", "token_logprobs"]
# Steps of 40 positions cut most prompts, and seven blocks of 32 hold one long prompt or two.
CRAMPED = {
    "dtype": "float32",
    "num_gpu_blocks_override": 8,
    "max_model_len": 160,
    "max_num_batched_tokens": 40,
    "max_num_seqs": 4,
}
CHOICES = [
    " a",
    " b",
    " and then a much longer one, which fills a block",
    " and then a much longer two",
    " an",
]


def likelihood(model, engine=CRAMPED, **prompt):
    job = {"task": "likelihood", "model": {"name": model}, "engine": engine, "prompt": prompt}
    return job | {"output": {"include": PER_TOKEN}, "run": {"max_error_rate": 1}}


@pytest.fixture(scope="module")
def reference(tiny_model):
    return tf.AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return tf.AutoTokenizer.from_pretrained(tiny_model)


@torch.no_grad()
def logprobs(model, ids, **inputs):
    """Row i is the distribution of token i + 1."""
    return model(torch.tensor([ids]), **inputs).logits[0, :-1].log_softmax(-1)


def own_logprobs(model, ids, **inputs):
    return logprobs(model, ids, **inputs)[range(len(ids) - 1), ids[1:]].numpy()


def check(row, model, **inputs):
    assert row["error"] is None
    mask = np.array(row["loss_mask"])
    expected = own_logprobs(model, row["prompt_token_ids"], **inputs)[mask[1:]]
    np.testing.assert_allclose(row["token_logprobs"], expected, atol=0.005)
    assert row["logprob"] == pytest.approx(expected.sum(), abs=0.02)
    assert row["perplexity"] == pytest.approx(math.exp(-expected.mean()), rel=0.01)
    assert (row["num_scored_tokens"], row["num_prompt_tokens"]) == (mask.sum(), len(mask))


def check_choices(row, model, tokenizer, choices=CHOICES):
    length = len(tokenizer.encode(row["text"]))
    sums = [own_logprobs(model, tokenizer.encode(row["text"] + each))[length - 1 :].sum() for each in choices]
    np.testing.assert_allclose(row["choice_logprobs"], sums, atol=0.02)
    assert row["choice"] == np.argmax(sums)
    assert scored_text(row, tokenizer) == choices[row["choice"]]
    check(row, model)


def scored_text(row, tokenizer):
    return tokenizer.decode(np.array(row["prompt_token_ids"])[row["loss_mask"]])


@pytest.mark.release
class TestOneRank:
    def test_choices_after_contexts_that_end_all_over_a_block(
        self, tiny_model, run_rows, reference, tokenizer
    ):
        texts = [SHARED[:length] for length in (1, 30, 31, 32, 33, 47, 62, 63, 64)]

        rows = run_rows(
            likelihood(tiny_model, text="{{ text }}", choices=CHOICES), [{"text": t} for t in texts]
        )

        for row in rows:
            check_choices(row, reference, tokenizer)

    def test_an_opening_and_a_context_are_computed_once(self, tiny_model, run_rows):
        data = [
            {"text": f"{SHARED[:63]}{n}{'.' * 32}", "options": ["ab", "cd", "ef", "gh"]} for n in range(2)
        ]

        run_rows(likelihood(tiny_model, text="{{ text }}", choices="options"), data)

        # Of 8 requests of 98 tokens, the 6 later choices find three blocks, and the second row two.
        assert run_rows.summary["engine"]["cache_hit_rate"] == pytest.approx(
            (6 * 96 + 64) / (8 * 98), abs=0.002
        )

    def test_whole_texts_that_begin_alike_with_their_top_tokens(self, tiny_model, run_rows, reference):
        job = likelihood(tiny_model, text="{{ text }}") | {"sampling": {"logprobs": 2}}

        *rows, empty, long = run_rows(
            job, [{"text": t} for t in (SHARED + "1", SHARED * 2, "x", "", "x" * 200)]
        )

        for row in rows:
            check(row, reference)
            assert row["loss_mask"] == [False] + [True] * len(row["text"])
            top = logprobs(reference, row["prompt_token_ids"]).topk(2)
            assert row["top_token_ids"] == top.indices.tolist()
            np.testing.assert_allclose(row["top_logprobs"], top.values, atol=0.005)
        assert "no token to score" in empty["error"] and empty["top_logprobs"] is None
        assert "maximum" in long["error"] and long["logprob"] is None

    def test_a_conversation_and_an_answer_in_place_of_its_last_turn(
        self, tiny_model, run_rows, reference, tokenizer
    ):
        turns = [("user", "Hi"), ("assistant", "Hello"), ("user", "Bye"), ("assistant", "So long")]
        data = [{"chat": [{"role": role, "content": text} for role, text in turns]}]

        (whole,) = run_rows(likelihood(tiny_model, messages="chat"), data)
        (other,) = run_rows(likelihood(tiny_model, messages="chat", answer=" Stay"), data)

        assert scored_text(whole, tokenizer) == " Hello\n So long\n"
        assert tokenizer.decode(other["prompt_token_ids"]).endswith("Bye\nassistant: Stay")
        assert scored_text(other, tokenizer) == " Stay"
        check(whole, reference)
        check(other, reference)

    @pytest.mark.parametrize("side", ["left", "right"])
    def test_truncation_cuts_only_the_context(self, tiny_model, run_rows, reference, tokenizer, side):
        text = "".join(map(str, range(100)))
        job = likelihood(tiny_model, text="{{ text }}", answer="{{ answer }}", truncate=side)

        row, unfit = run_rows(job, [{"text": text, "answer": "end"}, {"text": "a", "answer": text}])

        kept = text[-156:] if side == "left" else text[:156]
        assert row["truncated"] and row["prompt_token_ids"] == tokenizer.encode(kept + "end")
        check(row, reference)
        assert "does not fit" in unfit["error"]

    def test_token_ids_as_the_context(self, tiny_model, run_rows, reference, tokenizer):
        (row,) = run_rows(likelihood(tiny_model, token_ids="ids", answer="ok"), [{"ids": [0, 9, 8]}])

        assert row["prompt_token_ids"] == [0, 9, 8, *tokenizer.encode("ok")[1:]]
        check(row, reference)

    def test_embeddings_are_the_chosen_texts(self, tiny_model, run_rows, reference, tokenizer):
        job = likelihood(tiny_model, text="{{ text }}", choices=["\x07\x07\x07", "a", "ab"])
        embeddings = {"mean": {"layer": [-1, 0]}, "last": {"pool": "last", "dtype": "bfloat16"}}

        (row,) = run_rows(job, [{"text": SHARED}], embeddings=embeddings)

        check_choices(row, reference, tokenizer, job["prompt"]["choices"])
        with torch.no_grad():
            layers = reference(
                torch.tensor([row["prompt_token_ids"]]), output_hidden_states=True
            ).hidden_states
        np.testing.assert_allclose(row["mean"], torch.cat([layers[-1], layers[0]], -1)[0].mean(0), atol=1e-3)
        last = omni_batch.to_torch(run_rows.summary.dataset().to_table()["last"])
        torch.testing.assert_close(last[0], layers[-1][0, -1].bfloat16(), atol=1e-3, rtol=0.01)

    def test_a_draft_head_learns_from_a_dump(self, tiny_model, run_rows, reference):
        rng = np.random.default_rng(0)
        answers = ["".join(rng.choice(list("abcdefgh "), 20 + n)) for n in range(6)]
        data = [{"chat": [{"user": "Go", "assistant": answer}]} for answer in answers] + [{"chat": None}]
        states = {"states": {"pool": "none", "layer": [0, -1], "dtype": "bfloat16"}}
        run_rows(likelihood(tiny_model, messages="chat"), data, embeddings=states, sampling={"logprobs": 8})
        dataset = omni_batch.torch_dataset(run_rows.summary["job"]["output"]["path"])
        (batch,) = torch.utils.data.DataLoader(dataset, batch_size=8, collate_fn=dataset.collate)

        with torch.no_grad():
            layers = reference(batch["prompt_token_ids"][-1:], output_hidden_states=True).hidden_states
        assert_close(batch["states"][-1].float(), torch.cat([layers[0], layers[-1]], -1)[0])
        inputs = batch["states"][:, :-1][batch["loss_mask"][:, 1:]].float()
        is_real = torch.arange(batch["top_logprobs"].shape[1]) < batch["num_scored_tokens"][:, None]
        ids, teacher = batch["top_token_ids"][is_real], batch["top_logprobs"][is_real].softmax(-1)
        head = torch.nn.Linear(256, reference.config.vocab_size)
        optimizer, losses = torch.optim.Adam(head.parameters(), 0.01), []
        for _ in range(30):
            loss = -(teacher * head(inputs).log_softmax(-1).gather(1, ids)).sum(1).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        assert losses[-1] < losses[0] / 2

    def test_as_a_stage_with_reuse_and_a_report(self, tiny_model, run_rows, reference, tokenizer, tmp_path):
        model = {"model": {"name": tiny_model}, "engine": CRAMPED}
        write = {"name": "write", "prompt": {"text": "{{ text }}"}}
        write["sampling"] = {"temperature": 0, "max_tokens": 3, "structured_outputs": {"regex": "[a-z]{3}"}}
        judge = {"name": "judge", "task": "likelihood"}
        judge["prompt"] = {"text": "{{ text }}", "answer": "{{ write_generation }}"}
        job, data = {"stages": [model | write, model | judge]}, [{"text": SHARED + n} for n in "12"]

        first = run_rows(job, data[:1], output={"path": tmp_path / "first"})
        rows = run_rows(job, data, run={"reuse": str(tmp_path / "first")})

        assert rows[0]["judge_logprob"] == first[0]["judge_logprob"]
        assert run_rows.summary["rows_computed"] == 2
        for row in rows:
            ids = tokenizer.encode(row["text"] + row["write_generation"])
            assert row["judge_logprob"] == pytest.approx(own_logprobs(reference, ids)[-3:].sum(), abs=0.02)
        assert "likelihood" in (tmp_path / "first/report.html").read_text()


@pytest.mark.release
@pytest.mark.release_only
def test_two_ranks_with_preemption_and_an_adapter_on_the_head(
    tiny_model, run_rows, reference, tokenizer, tmp_path, monkeypatch
):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    folder = tmp_path / "adapter"
    changes = save_adapter(folder, reference)
    down, up = torch.randn(8, 128) * 0.2, torch.randn(len(tokenizer), 8) * 0.2
    head = {"base_model.model.lm_head.lora_A.weight": down, "base_model.model.lm_head.lora_B.weight": up}
    save_file(load_file(folder / "adapter_model.safetensors") | head, folder / "adapter_model.safetensors")
    config = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(
        json.dumps(config | {"target_modules": ["down_proj", "lm_head"]})
    )
    changes["lm_head.weight"] = up @ down
    adapted = copy.deepcopy(reference)
    adapted.load_state_dict({key: value + changes.get(key, 0) for key, value in adapted.state_dict().items()})
    # Several prompts start at once, with no room kept for their ends.
    engine = CRAMPED | {"long_prefill_token_threshold": 12, "scheduler_reserve_full_isl": False}
    engine["tensor_parallel_size"] = 2
    job = likelihood(tiny_model, engine, text="{{ text }}", choices=CHOICES, per_row={"adapter": "adapter"})
    job["model"]["adapters"] = {"tuned": str(folder)}

    rows = run_rows(
        job, [{"text": text, "adapter": name} for text in ("a", SHARED) for name in (None, "tuned")]
    )

    for row in rows:
        check_choices(row, adapted if row["adapter"] else reference, tokenizer)
    assert run_rows.summary["engine"]["preemptions"]


def test_a_model_that_caps_its_logits_and_has_a_sliding_window(run_rows, tmp_path):
    model = families.save_capped(tmp_path / "model")
    job = likelihood(model, {"dtype": "float32", "max_model_len": 160}, text="{{ text }}", choices=CHOICES)

    (row,) = run_rows(job, [{"text": SHARED}])

    reference = tf.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    )
    check_choices(row, reference, tf.AutoTokenizer.from_pretrained(model))


@pytest.mark.release
def test_stored_states_as_the_context(tiny_model, run_rows, reference, tokenizer):
    shared = {"task": "likelihood", "model": {"name": tiny_model}, "engine": CRAMPED}
    inputs = {"inputs": {"layer": 0, "pool": "none", "dtype": "bfloat16"}}
    stages = [
        {"name": "text", "prompt": {"text": "{{ text }}"}, "embeddings": inputs},
        {"name": "states", "prompt": {"embeds": "text_inputs", "choices": [" yes", " no"]}},
    ]

    (row,) = run_rows(shared | {"stages": stages}, [{"text": SHARED}])

    encode = tokenizer.encode
    assert row["text_logprob"] == pytest.approx(own_logprobs(reference, encode(SHARED)).sum(), abs=0.02)
    sums = [own_logprobs(reference, encode(SHARED + each))[-len(each) :].sum() for each in (" yes", " no")]
    np.testing.assert_allclose(row["states_choice_logprobs"], sums, atol=0.02)


def test_prompts_with_an_image_and_a_video(run_rows, tmp_path):
    model = save_tiny_qwen_vl(tmp_path / "model")
    reference = tf.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    processor = tf.AutoProcessor.from_pretrained(model)
    template = families.parts_template(
        **{kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")}
    ).replace("\n", "</s>")
    chat = [{"role": "user", "content": "What?"}, {"role": "assistant", "content": "A cat."}]
    data = [
        {"chat": chat, "image": photos()["cat"], "video": None},
        {"chat": chat, "image": None, "video": movie(1)},
    ]
    engine = {"dtype": "float32", "max_model_len": 512, "max_num_batched_tokens": 512}
    job = likelihood(model, engine, messages="chat", images="image", video="video", chat_template=template)

    whole = run_rows(job, data)
    chosen = run_rows(job, data, prompt={"choices": [" A dog.</s>", " A cat.</s>"]})

    pixels = processor.image_processor([opened(photos()["cat"])], return_tensors="pt")
    for row in (whole[0], chosen[0]):
        is_image = torch.tensor([row["prompt_token_ids"]]) == reference.config.image_token_id
        check(row, reference, **pixels, mm_token_type_ids=is_image.int())
    for row, other in zip(whole, chosen, strict=True):
        assert scored_text(row, processor.tokenizer) == " A cat.</s>"
        assert other["choice_logprobs"][1] == pytest.approx(row["logprob"], abs=0.02)
