"""What decoding asks for before it takes it, and how render processes share that memory."""

import io
import multiprocessing
import random
import time

import pytest
from PIL import Image

from omni_batch.config import Limits
from omni_batch.errors import RowError
from omni_batch.media.allowance import Allowance
from omni_batch.media.decode import decode_image
from omni_batch.media.video import decode_video
from omni_batch.records import Media
from tests.reference import movie

SHARES, SHARE = 5, 100


@pytest.mark.release
def test_a_videos_frames_are_asked_for_before_they_are_decoded():
    video, asked = Media("video", movie(seconds=2)), []
    frames, _ = decode_video(video, Limits(), asked.append, num_frames=7)
    assert asked == [frames.nbytes]
    with pytest.raises(RowError, match=r"prompt\.video_frames"):
        decode_video(video, Limits(), Allowance(1, 1000, frames.nbytes - 1).reserve, num_frames=7)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_processes_together_stay_within_the_allowance_and_a_larger_row_runs_alone():
    context, allowance = multiprocessing.get_context("fork"), Allowance(SHARES, SHARE, 10_000)
    held, peak = context.Value("i"), context.Value("i")

    def work(index):
        allowance.index, rng = index, random.Random(index)
        for _ in range(40):
            allowance.reserve(size := rng.choice([30, 100, 101, 250, 480, 2000]))
            with held.get_lock():
                held.value += min(size, SHARES * SHARE)
                peak.value = max(peak.value, held.value)
            time.sleep(0.001)
            with held.get_lock():
                held.value -= min(size, SHARES * SHARE)
            allowance.release()

    processes = [context.Process(target=work, args=(index,)) for index in range(SHARES)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)

    assert [process.exitcode for process in processes] == [0] * SHARES and peak.value == SHARES * SHARE


@pytest.mark.parametrize(
    ("format", "refusal"), [("TIFF", "2 pages"), ("GIF", "animation"), ("WEBP", "animation"), ("MPO", None)]
)
def test_an_image_with_further_pages_or_frames_is_not_cut_to_its_first(format, refusal):
    file = io.BytesIO()
    Image.new("RGB", (8, 8), "red").save(
        file, format, save_all=True, append_images=[Image.new("RGB", (8, 8))]
    )
    if refusal:
        with pytest.raises(RowError, match=refusal):
            decode_image(Media("image", file.getvalue()), Limits())
    else:  # a camera's JPEG, with a preview or a depth map
        assert decode_image(Media("image", file.getvalue()), Limits()).getpixel((0, 0))[0] > 250
