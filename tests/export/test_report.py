import base64
import io
import subprocess
import sys
import threading
from html.parser import HTMLParser
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from omni_batch.columns.schema import identity_fields, output_schema, stage_fields
from omni_batch.columns.table import Widths
from omni_batch.config.load import load_job
from omni_batch.export.report import charts, previews, sample, write_report
from omni_batch.export.summary import record_run
from omni_batch.media.fetch import Fetcher
from omni_batch.plan import make_plan
from omni_batch.store.ledger import INDEX

DATA = Path(__file__).parents[2] / "jobs/data"
MARKUP = '</title></p><script>alert(1)</script><img src="x"> {{ 7*7 }} ${x}'
TIMINGS = {
    "total_s": 100.0,
    "startup_s": 20.0,
    "compute_s": 80.0,
    "rows_per_s": 10.0,
    "tokens_per_s": 1000.0,
    "engine_waited": {"read": 0.25, "render": 0.0, "write": 0.0},
    "timeline": [(s, 10 * max(s - 20, 0), 1000 * max(s - 20, 0)) for s in range(1, 100)],
}


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.source, self.tags, self.pieces = source, [], []
        self.feed(source)
        self.text = " ".join(" ".join(self.pieces).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.pieces.append(data)

    def all(self, wanted):
        return [attributes for tag, attributes in self.tags if tag == wanted]

    def thumbnails(self):
        files = [base64.b64decode(image["src"].partition(",")[2]) for image in self.all("img")]
        return [Image.open(io.BytesIO(file)) for file in files]


def answered(n):
    reason = "length" if n % 4 == 0 else "stop"
    return {
        "generation": f"answer {n}.",
        "finish_reason": reason,
        "num_prompt_tokens": 7,
        "num_output_tokens": 3,
    }


def failed(n):
    return {"error": f"cannot decode '{n}.jpg'", "error_stage": "decode"}


def report(root, data, answer=answered, done=None, **job):
    """The report of an output whose row n holds `answer(n)` in each stage."""
    (root / "model").mkdir(parents=True)
    pq.write_table(pa.table(data), root / "in.parquet")
    base = {"model": {"name": str(root / "model")}, "source": {"path": str(root / "in.parquet")}}
    base |= {} if "stages" in job else {"prompt": {"user": "{{ q }}"}}
    job["output"] = {"path": str(root / "out"), "keep": [], **job.get("output", {})}
    plan = make_plan(load_job(base | job), lambda source: None)
    job, rows = plan.job, range(plan.source.num_rows if done is None else done)

    added, values = [], [{INDEX: n} for n in rows]
    for number, stage in enumerate(job.stages):
        added += stage_fields(job, stage, Widths(4, 4, 4))
        for n, row in enumerate(values):
            row |= dict(
                zip((field.name for field in identity_fields(job)), ("in.parquet", n, 0), strict=True)
            )
            row |= {job.prefix(stage) + name: value for name, value in answer(n).items()}
        schema = output_schema(job, plan.source.schema, added).append(pa.field(INDEX, pa.int64()))
        if not plan.source.num_rows:
            plan.ledger(number).write_empty(schema)
        elif rows:
            with plan.ledger(number).writer(rows) as writer:
                writer.add(pa.Table.from_pylist(values, schema))
    write_report(plan, record_run(plan, rows, {"status": "complete", "timings": TIMINGS if rows else {}}))
    return Page(plan.folder.read("report.html").decode())


def questions(count):
    return {"q": pa.array([f"question {n}?" for n in range(count)], pa.string())}


def encoded(image, **options):
    file = io.BytesIO()
    image.save(file, **{"format": "PNG", **options})
    return file.getvalue()


@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_the_figures_and_each_prompt_beside_its_answer(tmp_path, format):
    def answer(n):
        return failed(n) if n in (1, 2) else answered(n)

    page = report(tmp_path, questions(42), answer, output={"format": format, "part_rows": 10, "prefix": "x_"})
    assert "Errors 2 4.8% of rows" in page.text
    assert "Cut off 27.5% 11 of 40 answers" in page.text
    assert "2 decode cannot decode '1.jpg'" in page.text
    assert "in.parquet, row 2 cannot decode '2.jpg'" in page.text
    assert "row 4 user question 4? answer · 7 tokens in, 3 out · cut off answer 4." in page.text
    assert "7 tokens: 40" in page.text
    assert "Starting the engine 20 s 20% Computing 1 min 60% Waiting for the source 20 s 20%" in page.text
    assert "10.0 rows/s" in page.text


def test_text_stays_text_and_nothing_is_loaded(tmp_path):
    def answer(n):
        vector = {"v": [n, 1, 2, 3]}
        return answered(n) | vector | {"generation": MARKUP} if n else failed(n) | {"error": MARKUP}

    page = report(tmp_path, {"q": [MARKUP + "\x1b[2J"] * 3}, answer, embeddings={"v": {}})
    assert page.text.count(MARKUP) == 10  # three prompts, two answers, their points, and the error thrice
    assert "\\x1b[2J" in page.text
    assert not {tag for tag, _ in page.tags} & {"script", "img", "link", "iframe"}
    assert all(link["href"].startswith("#") for link in page.all("a"))


def test_credentials_are_hidden(tmp_path):
    secret = "a-long-secret"
    data = {"q": [f"{secret} at https://me:password@example.org/a", "." * 1495 + secret]}
    page = report(tmp_path, data, engine={"hf_token": secret})
    assert "*** at https://***@example.org/a" in page.text
    assert secret[:5] not in page.source


def test_thumbnails_look_as_the_model_saw_them(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    images = [
        encoded(Image.new("RGB", (896, 448), "red"), format="JPEG", exif=exif),
        encoded(Image.new("RGBA", (8, 8))),
        encoded(Image.fromarray(np.full((8, 8), 32768, np.uint16))),
        b"<html>",
    ]
    page = report(tmp_path, {"image": images}, prompt={"user": "?", "images": "image"})
    turned, transparent, deep = page.thumbnails()
    assert turned.size == (112, 224)
    assert transparent.getpixel((0, 0)) == (255, 255, 255)
    assert deep.getpixel((0, 0)) == pytest.approx((128, 128, 128), abs=2)
    assert "image, no preview" in page.text


def test_a_video_file_gives_a_frame_and_a_clip_a_player(tmp_path):
    data = {"video": [str(DATA / "videos/cat.mp4")], "clip": [b"RIFF"]}
    page = report(tmp_path, data, prompt={"user": "?", "video": "video", "audio": "clip"})
    assert len(page.thumbnails()) == 1
    assert [player["src"] for player in page.all("audio")] == ["data:audio/wav;base64,UklGRg=="]


def test_a_stalled_fetch_is_not_waited_for(tmp_path, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(previews, "FETCH_DEADLINE_S", 0)
    monkeypatch.setattr(Fetcher, "fetch", lambda self, media: released.wait() and media)
    page = report(tmp_path, {"image": ["a.png"]}, prompt={"user": "?", "images": "image"})
    released.set()
    assert "image, no preview" in page.text


def test_every_kind_of_embedding_is_mapped(tmp_path):
    def answer(n):
        vector = [n % 2, 1 - n % 2, n / 1000, 0]
        return (
            answered(n) | {"a": vector, "b": [vector] * n, "c": [[vector, vector]]} if n < 29 else failed(n)
        )

    kinds = {"a": {"dtype": "float16"}, "b": {"pool": "none"}, "c": {"of": "encoder", "pool": "none"}}
    page = report(tmp_path, questions(30), answer, embeddings=kinds)
    assert all(f"{name} rows, 4 dimensions" in page.text for name in ("a 29", "b 28", "c 29"))
    sides = [float(point["cx"].rstrip("%")) > 50 for point in page.all("circle") if "cx" in point][:29]
    assert sorted([sum(sides), 29 - sum(sides)]) == [14, 15]


def test_the_projection_is_that_of_a_singular_value_decomposition():
    vectors = np.random.default_rng(0).normal(size=(50, 8)) * np.arange(1, 9)
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    left, values, _ = np.linalg.svd(units - units.mean(axis=0), full_matrices=False)
    points, kept = charts.projection(vectors)
    assert [abs(np.corrcoef(points[:, n], left[:, n])[0, 1]) for n in (0, 1)] == pytest.approx([1, 1])
    assert kept == pytest.approx((values[:2] ** 2).sum() / (values**2).sum())
    assert (charts.projection(np.ones((3, 8)))[0] == 0.5).all()


@pytest.mark.parametrize(
    ("task", "prompt", "values", "shown"),
    [
        ("embed", {}, {"embedding": [1, 2, 3, 4]}, "embedding 3 rows, 4 dimensions"),
        ("classify", {}, {"label": "spam"}, "label · 7 tokens in spam"),
        ("score", {"text_pair": "b"}, {"score": 0.0}, "paired with b score · 7 tokens in 0 "),
    ],
)
def test_the_other_tasks(tmp_path, task, prompt, values, shown):
    row = values | {"num_prompt_tokens": 7, "num_output_tokens": 0}
    page = report(tmp_path, questions(3), lambda n: row, task=task, prompt={"text": "{{ q }}", **prompt})
    assert shown in page.text
    assert "Cut off" not in page.text


def test_each_stage_is_shown(tmp_path):
    stages = [{"name": name, "prompt": {"user": "{{ q }}"}} for name in ("draft", "final")]
    page = report(tmp_path, questions(4), stages=stages)
    for name in ("draft", "final"):
        assert f"Cut off: {name} 25%" in page.text
        assert f"Output tokens: {name}" in page.text
        assert f"{name}: answer · 7 tokens in, 3 out answer 1." in page.text


@pytest.mark.parametrize(
    ("rows", "done", "shown"),
    [(0, 0, "The output has no rows"), (5, 0, "No part of the output"), (5, 5, "Errors 5 100% of rows")],
)
def test_outputs_with_no_answers(tmp_path, rows, done, shown):
    assert shown in report(tmp_path, questions(rows), failed, done, embeddings={"v": {}}).text


def test_what_is_read_does_not_grow_with_the_job(tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "MAX_BYTES", 1)
    for parts in (8, 24):
        page = report(tmp_path / str(parts), questions(64 * parts), output={"part_rows": 64})
        assert f"From 16 of {64 * parts:,} rows" in page.text


def test_neither_torch_nor_vllm_is_imported():
    imports = "import sys, omni_batch.export.report, omni_batch.export.publish"
    code = f"{imports}; print({{'torch', 'vllm'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_datasets_loads_kept_media_as_features_and_the_card_names_the_run(tmp_path, tiny_model, run_rows):
    cells = {
        "image": [{"bytes": encoded(Image.new("RGB", (3, 2))), "path": None}],
        "audio": pq.read_table(DATA / "speech.parquet")["audio"].to_pylist()[:1],
    }
    features = datasets.Features(image=datasets.Image(), audio=datasets.Audio())
    pq.write_table(pa.table(cells, features.arrow_schema), tmp_path / "in.parquet")
    job = {"model": {"name": tiny_model}, "prompt": {"user": "Hello"}, "sampling": {"max_tokens": 4}}
    for format in ("parquet", "arrow"):
        folder = tmp_path / format
        output = {"path": folder, "keep": "all", "format": format}
        (row,) = run_rows(job, source={"path": str(tmp_path / "in.parquet")}, output=output)
        loaded = datasets.load_dataset(str(folder), split="train", cache_dir=str(tmp_path / "cache"))
        assert {name: loaded.features[name] for name in features} == features
        assert loaded.select_columns("image")[0]["image"].size == (3, 2)
        assert loaded.data["generation"].to_pylist() == [row["generation"]]
        card = (folder / "README.md").read_text()
        assert all(fact in card for fact in (f"name: {tiny_model}", "revision:", "user: Hello", "vllm 0."))
