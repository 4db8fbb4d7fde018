import numpy as np
import pytest
from PIL import Image

from omni_batch.columns.schema import kept_columns
from omni_batch.config.load import load_job
from omni_batch.plan.output import settle_output
from omni_batch.sources import open_source

URL = "data:image/png;base64,AAAA"


def said(content):
    return [{"role": "user", "content": content}]


@pytest.mark.parametrize(
    ("prompt", "cells", "is_kept"),
    [
        (
            {"request": "x"},
            [{"prompt": "a"}, {"prompt": "b", "multi_modal_data": {"image": Image.new("L", (2, 2))}}],
            False,
        ),
        ({"request": "x"}, [{"prompt": "a"}] * 1500 + [{"prompt_embeds": np.ones((2, 3))}], False),
        ({"messages": "x"}, [said([{"type": "image_url", "image_url": {"url": URL}}])], False),
        ({"messages": "x"}, [said([{"input_audio": {"data": "AAAA", "format": "wav"}}])], False),
        ({"messages": "x"}, [f'[{{"role": "user", "content": [{{"image": "{URL}"}}]}}]'], False),
        ({"user": "?", "images": "x"}, ["a.png", URL], False),
        ({"user": "?"}, [{"a": 1}, {"b": np.ones((2, 3))}], False),
        ({"user": "?", "images": "x"}, ["a.png"], True),
        ({"request": "x"}, [{"prompt": "a"}, {"prompt": "b", "multi_modal_data": {"image": "a.png"}}], True),
        ({"messages": "x"}, [said(f'Why is <img src="{URL}"> blank?'), said([{"text": "a"}])], True),
    ],
)
def test_embedded_media_are_left_out_by_default(prompt, cells, is_kept):
    values = {"model": {"name": "m"}, "prompt": prompt, "output": {"path": "out"}}
    job = load_job(values, overrides={"source.data": [{"id": 1, "x": cell} for cell in cells]})
    source = open_source(job.source)
    assert kept_columns(settle_output(job, source), source.schema) == (["id", "x"] if is_kept else ["id"])
    everything = job.model_copy(update={"output": job.output.model_copy(update={"keep": "all"})})
    assert kept_columns(settle_output(everything, source), source.schema) == ["id", "x"]
