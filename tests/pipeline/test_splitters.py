"""Texts, documents and recordings in pieces, with real tokenizers and decoders and no model."""

import io
import json
import os
import random
import signal
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from tokenizers import Tokenizer

import omni_batch
from omni_batch import JobError
from omni_batch.config import Limits
from omni_batch.config.load import load_job
from omni_batch.errors import RowError
from omni_batch.media.decode import decode_audio
from omni_batch.media.excerpts import page_image
from omni_batch.media.probe import Probe
from omni_batch.pipeline import splitters
from omni_batch.pipeline.read import read_inputs
from omni_batch.plan import make_plan
from omni_batch.records import Media
from tests.models import EMBEDDER, TEXT
from tests.stand_in import Backend


@pytest.fixture
def branches(tmp_path, monkeypatch):
    """The carried columns and the prompt of each branch of a job's first stage."""
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()

    def read(source, **job):
        job = {"model": {"name": "model"}, "source": source, "output": {"path": "out"}, **job}
        plan = make_plan(load_job(job), lambda source: None)
        rows = range(plan.source.num_rows)
        inputs = read_inputs(plan, 0, rows, [np.array(rows)])
        return [
            each for carried, prompts in inputs for each in zip(carried.to_pylist(), prompts, strict=True)
        ]

    return read


@pytest.mark.parametrize("model", [EMBEDDER, TEXT])
@pytest.mark.parametrize("overlap", [0, 5])
def test_chunks_fit_their_size_and_lose_no_text(branches, model, overlap):
    chance, tokenizer = random.Random(overlap), Tokenizer.from_pretrained(model)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    words = ["the", "unbelievably", "\U0001f600", "\u4e09\u56db", "  ", "\r\n", "e\u0301", "x" * 150, "a.b,c"]
    texts = [" ".join(chance.choices(words, k=chance.randint(1, 200))) for _ in range(12)]
    split = {"column": "text", "by": "tokens", "size": 16, "overlap": overlap}

    found = branches(
        {"data": pa.table({"text": texts})}, model={"name": model}, split=split, prompt={"text": "{{ text }}"}
    )

    for number, text in enumerate(texts):
        reached = 0
        for piece, (row, prompt) in enumerate(each for each in found if each[0]["source_row"] == number):
            start, end = row["piece_start"], row["piece_end"]
            assert (row["piece"], row["text"], prompt.text) == (piece, text[start:end], text[start:end])
            assert start == reached or (overlap and start < reached)
            assert len(tokenizer.encode(prompt.text, add_special_tokens=False)) <= 16
            reached = end
        assert reached == len(text)


def test_a_folder_of_texts_reads_as_saved_or_names_the_cause(branches):
    Path("texts/deep").mkdir(parents=True)
    contents = {"a.txt": "caf\u00e9\r\n".encode("utf-8-sig"), "b.txt": "caf\u00e9".encode("utf-16")}
    for name, content in (contents | {"c.txt": "caf\u00e9".encode("cp1252"), "deep/d.md": b"# D"}).items():
        Path("texts", name).write_bytes(content)

    (_, marked), (_, wide), (_, latin), (row, deep) = branches(
        {"path": "texts"}, prompt={"text": "{{ text }}"}
    )

    assert (marked.text, deep.text, row["file_name"]) == ("caf\u00e9\r\n", "# D", "deep/d.md")
    assert "UTF-16" in wide.message and "c.txt: it is not UTF-8" in latin.message


def save_pages(path, shades, **options):
    first, *others = (Image.new("L", (72, 144), shade) for shade in shades)
    first.save(path, save_all=True, append_images=others, **options)


@pytest.mark.parametrize("inline_bytes", [0, 1 << 20])
def test_each_page_is_drawn_alone_and_a_bad_file_is_one_error(branches, monkeypatch, inline_bytes):
    monkeypatch.setattr(splitters, "INLINE_BYTES", inline_bytes)
    Path("documents").mkdir()
    save_pages("documents/a.pdf", [10, 120, 240])
    save_pages("documents/b.tiff", [50, 200])
    save_pages("documents/long.pdf", range(5))
    Path("documents/c.pdf").write_bytes(b"%PDF-1.4 and nothing else")
    locked = b"trailer\n<< /Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O (%b) /U (%b) >>" % (
        b"o" * 32,
        b"u" * 32,
    )
    Path("documents/d.pdf").write_bytes(Path("documents/a.pdf").read_bytes().replace(b"trailer\n<<", locked))
    job = {"split": {"column": "document", "by": "pages", "dpi": 144}, "limits": {"max_pieces": 4}}

    found = branches({"path": "documents"}, prompt={"user": "?", "images": "document"}, **job)

    *pages, (_, broken), (_, encrypted), (_, long) = found
    places = [(row["file_name"], row["piece"], row["piece_start"], row["piece_end"]) for row, _ in pages]
    assert places == [
        (name, n, n, n + 1) for name, count in (("a.pdf", 3), ("b.tiff", 2)) for n in range(count)
    ]
    media = [prompt.media[0] for _, prompt in pages]
    images = [page_image(each.excerpt.path or each.content, each.excerpt, lambda *_: None) for each in media]
    assert [np.mean(image) for image in images] == pytest.approx([10, 120, 240, 50, 200], abs=2)
    assert [image.size for image in images] == [(144, 288)] * 3 + [(72, 144)] * 2
    assert len({each.digest for each in media}) == 5 and all(
        bool(each.content) == bool(inline_bytes) for each in media
    )
    assert "c.pdf" in broken.message and "encrypted" in encrypted.message and "max_pieces (4)" in long.message


def test_a_file_that_hangs_its_parser_is_an_error_and_the_next_is_read(tmp_path):
    save_pages(tmp_path / "a.pdf", [1, 2])
    probe, media = Probe(Limits(), timeout_s=2), Media("image", (tmp_path / "a.pdf").read_bytes())
    assert probe.length(media) == 2
    os.kill(probe._child[0].pid, signal.SIGSTOP)
    with pytest.raises(RowError, match="hung"):
        probe.length(media)
    assert probe.length(media) == 2


@pytest.mark.parametrize(("format", "codec"), [("wav", "pcm_s16le"), ("mp3", "libmp3lame"), ("mp4", "aac")])
def test_seconds_are_those_of_the_whole_recording(branches, format, codec):
    times = np.arange(25 * 16_000) / 16_000
    file = io.BytesIO()
    with av.open(file, "w", format=format) as container:
        stream = container.add_stream(codec, 16_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.sin(times**2 * 40, dtype="f")[None] / 2, "flt", "mono")
        frame.sample_rate, frame.pts = 16_000, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    split = {"column": "audio", "by": "seconds", "size": 10, "overlap": 2}

    found = branches({"data": [{"audio": file.getvalue()}]}, split=split, prompt={"audio": "audio"})

    whole, _ = decode_audio(Media("audio", file.getvalue()), 16_000, Limits())
    spans = [(row["piece_start"], row["piece_end"]) for row, _ in found]
    assert spans == [(0, 10), (8, 18), (16, pytest.approx(25, abs=0.15))]
    for (start, _), (_, prompt) in zip(spans, found, strict=True):
        piece, _ = decode_audio(prompt.media[0], 16_000, Limits())
        assert np.abs(piece[:140_000] - whole[int(start * 16_000) :][:140_000]).mean() < 0.01


def test_a_later_stage_sees_the_same_pieces_and_a_gather_the_whole(tmp_path, monkeypatch):
    Backend().install(monkeypatch, with_report=True)
    text = "One two three four five."
    stages = [
        {
            "name": "a",
            "split": {"column": "text", "by": "tokens", "size": 3},
            "prompt": {"text": "{{ text }}"},
        },
        {"name": "b", "prompt": {"text": "{{ a_piece }}{{ text }}"}},
        {"name": "c", "gather": True, "prompt": {"text": "{{ b_generation | length }} {{ text }}"}},
    ]
    job = {"model": {"name": TEXT}, "sampling": {"temperature": 0}, "stages": stages}

    summary = omni_batch.run(job, source={"data": [{"text": text}]}, output={"path": tmp_path})

    (row,) = summary.dataset().to_table().to_pylist()
    assert row["b_generation"] == ["0One two three~greedy", "1 four five.~greedy"]
    assert (row["text"], row["c_generation"], row["a_piece"]) == (text, f"2 {text}~greedy", [0, 1])
    assert "2 pieces" in (tmp_path / "report.html").read_text()
    assert json.loads((tmp_path / "summary.json").read_text())["stages"][0]["prompt_tokens"] == len(text)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"split": {"column": "q", "by": "items"}}, "needs a list"),
        ({"split": {"column": "other", "by": "tokens"}}, "split.column names the column 'other'"),
        ({"split": {"column": "q", "by": "pages"}}, "prompt.images"),
        ({"split": {"column": "q", "by": "tokens", "size": 4, "overlap": 4}}, "less than size"),
        ({"when": "{{ q }}"}, "no braces"),
        ({"when": "generation"}, "when names the column"),
        ({"gather": True}, "gather needs an earlier stage"),
        ({"retry": {"until": "scor > 3"}}, "retry.until names the column 'scor'"),
        ({"retry": {"until": "true"}, "sampling": {"temperature": 0}}, "same answer"),
        ({"export": {"x": {"as": "preference"}}}, "needs `best`"),
        ({"export": {"x": {"as": "srt"}}}, "prompt.timestamps"),
        ({"export": {"x": {"as": "messages"}}, "output.keep": []}, "output.keep"),
        ({"export": {"../x": {}}}, "pattern"),
    ],
)
def test_a_wrong_job_is_refused_before_anything_is_written(tmp_path, keys, message):
    job = {"model": {"name": str(tmp_path)}, "prompt": {"user": "{{ q }}"}, "source": {"data": [{"q": "?"}]}}
    with pytest.raises(JobError, match=message):
        omni_batch.run(job, output={"path": tmp_path / "out"}, **keys)
    assert not (tmp_path / "out").exists()
