"""Whisper, from a job that names only an audio column."""

import io
import re
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import soundfile
import soxr
import torch

from omni_batch.config.load import ROOT
from tests.models import SPEECH
from tests.reference import assert_close, tone

CLIPS = pq.read_table(ROOT / "jobs/data/speech.parquet").to_pylist()
JOB = {"model": {"name": SPEECH}, "prompt": {"audio": "audio"}, "run": {"max_error_rate": 1}}


def samples(clip, rate):
    data, own_rate = soundfile.read(io.BytesIO(clip["audio"]["bytes"]), dtype="float32")
    return soxr.resample(data, own_rate, rate)


def wav(data, rate):
    stream = io.BytesIO()
    soundfile.write(stream, data, rate, format="WAV")
    return stream.getvalue()


def test_the_bundled_job_transcribes_speech(run_rows):
    rows = run_rows("transcribe", output={"include": ["rendered_prompt"]})
    for row, word in zip(rows, ("morning", "train", "window"), strict=True):
        assert word in row["generation"]
        assert "<|en|>" in row["rendered_prompt"]


def test_long_stereo_and_broken_clips(run_rows):
    first, second, third = (samples(clip, 48_000) for clip in CLIPS)
    long = np.concatenate([first, *[second] * 7, third])
    assert len(long) > 32 * 48_000
    data = [wav(np.stack([long, long], 1), 48_000), b"not audio", None]

    output = {"include": ["prompt_token_ids"]}
    joined, broken, missing = run_rows(JOB, [{"audio": each} for each in data], output=output)

    assert joined["prompt_token_ids"] == 2 * joined["prompt_token_ids"][:4]  # in the first piece's language
    assert (run_rows.summary["rows_computed"], joined["num_prompt_tokens"]) == (1, 8)
    assert "morning" in joined["generation"] and "window" in joined["generation"]
    assert (broken["error_stage"], missing["error_stage"]) == ("decode", "read")


@pytest.mark.parametrize("split", [None, {"column": "audio", "by": "seconds", "size": 40}])
def test_subtitles_are_timed_right_across_pieces(run_rows, split):
    spoken = {"morning": 0, "train": 29.5, "window": 41}
    recording = np.zeros(50 * 16_000, np.float32)
    for clip, start in zip((samples(clip, 16_000) for clip in CLIPS), spoken.values(), strict=True):
        recording[int(start * 16_000) :][: len(clip)] = clip

    run_rows("subtitles", [{"audio": wav(recording, 16_000), "file_name": "talk.wav"}], split=split)

    folder = Path(run_rows.summary["job"]["output"]["path"], "export")
    cues = re.findall(r"00:00:(\S+) --> 00:00:(\S+)\n(.*)", (folder / "vtt/talk.vtt").read_text())
    for word, start in spoken.items():
        begins, ends = next(map(float, times) for *times, text in cues if word in text)
        assert start - 1.5 < begins < start + 2 and begins < ends, cues
    assert (folder / "srt/talk.srt").read_text().startswith("1\n00:00:00,000 --> ")


def test_a_named_language_is_used_as_it_is(run_rows):
    output = {"include": ["rendered_prompt"]}
    (row,) = run_rows(JOB, CLIPS[:1], prompt={"language": "de"}, sampling={"max_tokens": 2}, output=output)
    assert "<|de|>" in row["rendered_prompt"]


def test_a_clip_too_long_for_a_raw_request_is_an_error(run_rows):
    speech = samples(CLIPS[0], 16_000)
    requests = [
        {
            "prompt": "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>",
            "multi_modal_data": {"audio": wav(np.resize(speech, seconds * 16_000), 16_000)},
        }
        for seconds in (30, 54)
    ]
    job = {**JOB, "prompt": {"request": "request"}, "sampling": {"max_tokens": 2}}

    whole, cut = run_rows(job, [{"request": each} for each in requests])

    assert whole["error"] is None and "would not hear the end of this 54.0 s clip" in cut["error"]


def test_noise_gives_the_tokens_that_transformers_gives(run_rows):
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    clips = [tone(3), wav(np.random.default_rng(0).uniform(-0.3, 0.3, 48_000), 16_000)]
    output = {"include": ["output_token_ids"]}
    data = [{"audio": clip} for clip in clips]
    rows = run_rows(JOB, data, prompt={"language": "en"}, sampling={"max_tokens": 8}, output=output)

    model, processor = (
        WhisperForConditionalGeneration.from_pretrained(SPEECH),
        WhisperProcessor.from_pretrained(SPEECH),
    )
    for clip, row in zip(clips, rows, strict=True):
        heard = processor(soundfile.read(io.BytesIO(clip))[0], sampling_rate=16_000, return_tensors="pt")
        expected = model.generate(heard.input_features, language="en", max_new_tokens=1)
        assert row["output_token_ids"][0] == expected[0, -1]
        assert not set(row["output_token_ids"]) & set(model.generation_config.suppress_tokens)


@pytest.mark.release
def test_embeddings_match_transformers(run_rows):
    from transformers import WhisperModel, WhisperProcessor

    clips = [samples(clip, 16_000) for clip in CLIPS[:2]]
    rows = run_rows(
        JOB,
        [{"audio": wav(clip, 16_000)} for clip in clips],
        sampling={"max_tokens": 4},
        embeddings={"sound": {"of": "encoder"}, "words": {"span": "output"}},
        output={"include": ["prompt_token_ids", "output_token_ids"]},
    )

    model, processor = WhisperModel.from_pretrained(SPEECH), WhisperProcessor.from_pretrained(SPEECH)
    for clip, row in zip(clips, rows, strict=True):
        heard, _ = soundfile.read(io.BytesIO(wav(clip, 16_000)), dtype="float32")
        features = processor(heard, sampling_rate=16_000, return_tensors="pt").input_features
        ids = torch.tensor([row["prompt_token_ids"] + row["output_token_ids"][:-1]])
        with torch.no_grad():
            output = model(features, decoder_input_ids=ids)
        assert_close(row["sound"], output.encoder_last_hidden_state.mean(1))
        assert_close(row["words"], output.last_hidden_state[0, row["num_prompt_tokens"] :].mean(0))


def test_transcripts_are_scored_as_transformers_scores_them(run_rows):
    from transformers import AutoProcessor, WhisperForConditionalGeneration

    heard = samples(CLIPS[1], 16_000)
    job = JOB | {"task": "likelihood", "engine": {"dtype": "float32"}}
    prompt = {"language": "en", "choices": [" Good morning.", " The train"]}
    data = [{"audio": wav(heard, 16_000)}, {"audio": tone(40)}]

    row, long = run_rows(job, data, prompt=prompt, output={"include": ["prompt_token_ids"]})

    features = AutoProcessor.from_pretrained(SPEECH)(heard, sampling_rate=16_000, return_tensors="pt")
    ids, count = row["prompt_token_ids"], row["num_scored_tokens"]
    with torch.no_grad():
        model = WhisperForConditionalGeneration.from_pretrained(SPEECH, dtype=torch.float32)
        logits = model(**features, decoder_input_ids=torch.tensor([ids])).logits[0, -count - 1 : -1]
    expected = logits.log_softmax(-1)[range(count), ids[-count:]].sum().item()
    assert row["logprob"] == pytest.approx(expected, abs=0.02)
    assert (row["choice"], count) == (1, 2) and "takes whole" in long["error"]
