"""Model families that only the official release runs as GPU users see them."""

import numpy as np
import pytest

import omni_batch
from tests import families
from tests.reference import movie, photos, tone

pytestmark = pytest.mark.release


def test_a_refusal_inside_the_engines_process_is_the_jobs_error(run_rows, tmp_path):
    job = {"model": {"name": families.save_hybrid(tmp_path / "model")}, "prompt": {"text": "{{ text }}"}}
    with pytest.raises(omni_batch.JobError, match=r"^embeddings: vLLM cannot give layers \[1\]"):
        run_rows(job, [{"text": "a"}], embeddings={"inner": {"layer": 1}})


def test_qwen3_omni_gives_an_embedding_for_each_modality(run_rows, tmp_path):
    job = {
        "model": {"name": families.save_qwen3_omni(tmp_path / "model")},
        "engine": {"load_format": "dummy"},
        "sampling": {"temperature": 0, "max_tokens": 1},
        "embeddings": {"media": {"of": "encoder"}},
    }
    sound = '{"use_audio_in_video": true}'
    data = [
        {"image": photos()["cat"], "audio": tone(1), "video": None, "own": None},
        {"image": None, "audio": None, "video": movie(seconds=2), "own": sound},
    ]
    prompt = {"user": "What?", "images": "image", "audio": "audio", "video": "video"}

    (alone,) = run_rows(job, data[:1], prompt={"user": "What?", "audio": "audio"})
    mixed, with_sound = run_rows(job, data, prompt=prompt | {"per_row": {"mm_processor_kwargs": "own"}})

    image, audio = np.array(mixed["media"])
    assert np.shape(alone["media"]) == (1, 128) and image[128:].any()
    np.testing.assert_allclose(audio, np.pad(alone["media"][0], (0, 128)), rtol=1e-2)
    assert sorted(np.array(with_sound["media"])[:, 128:].any(1)) == [False, True]
