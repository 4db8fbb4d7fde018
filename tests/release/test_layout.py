"""What is particular to an engine in its own process: its start, its death, and the media sent to it."""

import json
import tempfile

import numpy as np
import pytest
from PIL import Image

import omni_batch
from omni_batch.doctor.models import save_tiny_qwen_vl
from tests.reference import cosine, encoded

pytestmark = [pytest.mark.release, pytest.mark.usefixtures("watched")]


def recorded(folder, kind):
    lines = (folder / kind).read_text().splitlines()
    (folder / kind).unlink()
    return list(map(json.loads, lines))


class TestText:
    @pytest.fixture
    def job(self, tiny_model):
        # The cache holds fewer than the model's 512 positions, so the engine shortens its context.
        return {
            "model": {"name": tiny_model},
            "engine": {"kv_cache_memory_bytes": 400 << 10, "dtype": "float32", "max_num_seqs": 2},
            "prompt": {"text": "{{ text }}"},
            "sampling": {"seed": 0, "max_tokens": 3, "ignore_eos": True},
            "run": {"max_error_rate": 1},
        }

    def test_the_layout_is_a_gpus_and_starts_under_a_long_tmpdir(
        self, job, run_rows, watched, tmp_path, monkeypatch
    ):
        (tmp_path / ("t" * 80)).mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / ("t" * 80)))

        (row,) = run_rows(job, [{"text": "x" * 400}], prompt={"truncate": "left"})

        (layout,) = recorded(watched, "layout")
        assert layout == {"v2": True, "executor": "uni", "async": True, "spawned": True}
        assert row["truncated"] and row["num_output_tokens"] == 3 and row["num_prompt_tokens"] < 200

    @pytest.mark.parametrize("harm", ["kill", "terminate"])
    def test_a_killed_engine_is_replaced_and_no_answer_changes(self, job, run_rows, watched, harm):
        data = [{"text": f"row {index}"} for index in range(8)]
        unbroken = run_rows(job, data)

        (watched / harm).touch()

        assert run_rows(job, data) == unbroken
        assert run_rows.summary["restarts"] == 1

    def test_an_exception_while_columns_are_made_is_that_rows_error(self, job, run_rows, watched):
        (watched / "fail_columns").touch()

        rows = run_rows(job, [{"text": "a"}, {"text": "b"}])

        assert {row["error"] for row in rows} == {
            None,
            "the answer could not be read: IndexError: a parser tripped",
        }
        assert run_rows.summary["restarts"] == 0

    def test_a_failed_start_gives_its_cause_and_advice_once(self, job, run_rows, watched, tmp_path):
        (watched / "layout").unlink(missing_ok=True)

        with pytest.raises(
            omni_batch.RunError, match=r"could not start.*KV cache.*\n.*engine\.max_model_len"
        ):
            run_rows(job, [{"text": "a"}], engine={"max_model_len": 512})

        assert len(recorded(watched, "layout")) == 1

    def test_ranks_that_hold_different_states_are_refused(self, job, run_rows, monkeypatch):
        monkeypatch.setenv("WATCHED_FAULT", "partial_sums")
        with pytest.raises(omni_batch.JobError, match="only a part of layer 1"):
            run_rows(job, [{"text": "a"}], engine={"tensor_parallel_size": 2}, embeddings={"v": {"layer": 1}})


class TestSharedMedia:
    IMAGES = tuple(
        encoded(Image.fromarray(np.random.default_rng(seed).integers(0, 256, (64, 64, 3), np.uint8)))
        for seed in range(5)
    )

    @pytest.fixture(scope="class")
    @classmethod
    def job(cls, tmp_path_factory):
        return {
            "model": {"name": save_tiny_qwen_vl(tmp_path_factory.mktemp("qwen-vl"))},
            "engine": {"max_model_len": 128},
            "prompt": {"user": "{{ text }}", "images": "images", "per_row": {"sampling": "own"}},
            "sampling": {"temperature": 0, "max_tokens": 1},
            "embeddings": {"seen": {"of": "encoder"}},
            "run": {"max_error_rate": 1, "render_processes": 2},
        }

    def rows(self, chosen, own=None):
        return [
            {"images": [self.IMAGES[n] for n in numbers], "text": f"{row}?", "own": own}
            for row, numbers in enumerate(chosen)
        ]

    def test_each_item_crosses_once_and_reaches_its_own_rows(self, job, run_rows, watched):
        chosen = [[0], [1], [2], *np.random.default_rng(0).integers(0, 3, (14, 2)).tolist()]
        # Both are refused after they are rendered, and come first with their image.
        refused = [
            *self.rows([[0]], '{"logit_bias": {"99999": 1}}'),
            self.rows([[1]])[0] | {"text": "!" * 124},
        ]

        rows = run_rows(job, refused + self.rows(chosen))

        assert [bool(row["error"]) for row in rows] == [True, True] + [False] * len(chosen)
        known = [row["seen"][0] for row in rows[2:5]]
        assert [[np.argmax([cosine(v, k) for k in known]) for v in row["seen"]] for row in rows[2:]] == chosen
        received = recorded(watched, "received")
        assert len(received) == sum(map(len, chosen))
        assert sum(has_pixels for _, has_pixels in received) == 3

    def test_samples_share_their_rows_media(self, job, run_rows, watched):
        run_rows(job, self.rows([[3]]), sampling={"n": 4, "temperature": 1})
        assert [has_pixels for _, has_pixels in recorded(watched, "received")] == [True, False, False, False]

    def test_a_row_is_sent_again_if_the_engine_has_lost_its_media(self, job, run_rows, watched):
        (watched / "lose_media").touch()

        rows = run_rows(job, self.rows([[4]] * 3))

        assert [row["error"] for row in rows] == [None] * 3 and not (watched / "lose_media").exists()
        assert all(row["seen"] == rows[0]["seen"] for row in rows)
        assert run_rows.summary["restarts"] == 0
