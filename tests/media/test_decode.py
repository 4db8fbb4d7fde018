import copy
import io
import struct
import zlib

import av
import numpy as np
import pytest
import soundfile
from PIL import Image, ImageDraw, ImageFile, ImageOps

from omni_batch.arrow.tensors import from_numpy
from omni_batch.config.schema import Limits
from omni_batch.errors import RowError
from omni_batch.media.decode import decode_audio, decode_image, open_container
from omni_batch.media.fetch import Fetcher
from omni_batch.media.video import decode_video
from omni_batch.records import Media

LIMITS = Limits()
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 10, 3), dtype=np.uint8)


def encode(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def media(modality, content, rate=None):
    return Media(modality, from_numpy(content) if isinstance(content, np.ndarray) else content, rate=rate)


def pixels_of(content, limits=LIMITS):
    image = decode_image(media("image", content), limits)
    assert image.mode == "RGB"
    return np.asarray(image)


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF"])
def test_every_orientation_is_turned_once(format):
    turned = PIXELS.transpose(1, 0, 2)
    upright = [PIXELS, PIXELS[:, ::-1], PIXELS[::-1, ::-1], PIXELS[::-1]]
    upright += [turned, turned[:, ::-1], turned[::-1, ::-1], turned[::-1]]
    for orientation, expected in enumerate(upright, 1):
        content = encode(Image.fromarray(PIXELS), format, exif=exif(orientation), lossless=True)
        image = decode_image(media("image", content), LIMITS)
        assert np.array_equal(image, expected)
        assert np.array_equal(ImageOps.exif_transpose(image), expected)


@pytest.mark.parametrize("size", [(1, 1), (7, 3), (2401, 1999)])  # the last is larger than Pillow's blocks
@pytest.mark.parametrize("format", ["JPEG", "TIFF", "BMP"])
def test_the_array_of_a_decoded_image_is_pillows_own(size, format):
    pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), dtype=np.uint8)
    content = encode(Image.fromarray(pixels), format)
    expected = np.asarray(Image.open(io.BytesIO(content)))
    image = decode_image(media("image", content), LIMITS)
    assert np.array_equal(np.array(image.copy()), expected)
    assert np.array_equal(np.asarray(image, np.float32), expected.astype(np.float32))


@pytest.mark.parametrize(
    "change",
    [
        lambda image: image.paste("red", (0, 0, 3, 3)),
        lambda image: image.putalpha(7),
        lambda image: image.thumbnail((4, 4)),
        lambda image: ImageDraw.Draw(image).line((0, 0, 5, 5), "red"),
        lambda image: np.array(image).fill(0),
    ],
)
def test_a_processor_that_changes_its_copy_of_an_image_leaves_the_original(change):
    image = decode_image(media("image", PIXELS), LIMITS)
    changed, expected = image.copy(), Image.fromarray(PIXELS)
    change(changed)
    change(expected)
    assert np.array_equal(changed, expected)
    assert np.array_equal(copy.deepcopy(image), PIXELS)
    assert np.array_equal(image, PIXELS)


def test_a_sideways_jpeg_is_upright_from_bytes_path_and_url(tmp_path, serve):
    content = encode(Image.fromarray(PIXELS), "JPEG", exif=exif(6))
    (tmp_path / "a.jpg").write_bytes(content)
    server = serve({"/a.jpg": content})
    fetcher = Fetcher(str(tmp_path), False, [server.host], LIMITS, {})
    expected = np.rot90(np.asarray(Image.open(io.BytesIO(content))), -1)
    for given in ({"content": content}, {"location": "a.jpg"}, {"location": f"{server.url}/a.jpg"}):
        assert np.array_equal(decode_image(fetcher.fetch(Media("image", **given)), LIMITS), expected)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("broken", [b"Exif\0\0garbage!", b"Exif\0\0MM\0*\0\0\0\x08\xff\xff\x01"])
def test_broken_exif_is_ignored(format, broken):
    image = Image.fromarray(PIXELS)
    assert np.array_equal(pixels_of(encode(image, format, exif=broken)), pixels_of(encode(image, format)))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_black_on_transparent_black_is_laid_on_white(mode):
    image = Image.new(mode, (2, 1))
    image.putpixel((0, 0), {"RGBA": (0, 0, 0, 255), "LA": (0, 255), "P": 1}[mode])
    if mode == "P":
        image.putpalette([0] * 6)
        image.info["transparency"] = 0
    assert pixels_of(encode(image)).tolist() == [[[0, 0, 0], [255, 255, 255]]]


def test_other_modes_become_rgb():
    assert pixels_of(encode(Image.new("CMYK", (1, 1), (0, 255, 255, 0)), "TIFF")).tolist() == [[[255, 0, 0]]]
    assert pixels_of(encode(Image.new("1", (1, 1), 1))).tolist() == [[[255, 255, 255]]]


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled(format):
    grey = Image.fromarray(np.array([[0, 257, 128 * 257, 65535]], np.uint16))
    assert pixels_of(encode(grey, format))[0, :, 0].tolist() == [0, 1, 128, 255]


@pytest.mark.parametrize("size", [(1, 1), (3000, 4)])
def test_odd_sizes_are_read(size):
    assert pixels_of(encode(Image.new("RGB", size))).shape == (size[1], size[0], 3)


def test_arrays_of_pixels():
    for array in (PIXELS, PIXELS.transpose(2, 0, 1), PIXELS / 255, PIXELS.astype(np.int64)):
        assert np.array_equal(pixels_of(array), PIXELS)
    assert np.array_equal(pixels_of(PIXELS[..., 0])[..., 2], PIXELS[..., 0])
    for array in (PIXELS / 255 - 0.5, PIXELS.ravel(), np.zeros((9, 9, 9))):
        with pytest.raises(RowError):
            pixels_of(array)


def test_bad_images_are_row_errors(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    whole = encode(Image.effect_noise((64, 64), 50), "JPEG")
    postscript = encode(Image.new("L", (1, 1)), "EPS")
    cases = {
        whole[:1500]: "truncated",
        b"": "empty",
        b"<html>404</html>": "<html>",
        postscript: "unknown format",
    }
    for content, cause in cases.items():
        with pytest.raises(RowError, match=cause) as caught:
            pixels_of(content)
        assert caught.value.stage == "decode"


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [16_000, 100_000])
def test_a_huge_declared_size_is_refused_before_loading(side, monkeypatch):
    small = encode(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", side, side) + small[24:29]
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("pixels were loaded"))
    with pytest.raises(RowError, match="max_pixels"):
        pixels_of(small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:])


def stereo_tone(rate=48_000):
    """One second at 440 Hz, `[samples, 2]`, whose channels average to an amplitude of 0.4."""
    return np.sin(2 * np.pi * 440 * np.arange(rate) / rate)[:, None] * [0.6, 0.2]


def sound_file(samples, format="WAV", rate=48_000):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format=format)
    return file.getvalue()


def assert_is_the_tone(samples, rate):
    assert samples.dtype == np.float32
    assert samples.shape == (pytest.approx(rate, rel=0.03),)
    assert np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples) == pytest.approx(440, abs=2)
    assert samples.std() * 2**0.5 == pytest.approx(0.4, rel=0.05)


@pytest.mark.parametrize("format", ["WAV", "FLAC", "OGG", "MP3"])
@pytest.mark.parametrize("rate", [16_000, None])
def test_stereo_files_become_mono_at_the_rate(format, rate):
    samples, found = decode_audio(media("audio", sound_file(stereo_tone(), format)), rate, LIMITS)
    assert found == (rate or 48_000)
    assert_is_the_tone(samples, found)


def test_samples_equal_those_of_soundfile():
    content = sound_file(stereo_tone(), "FLAC")
    expected = soundfile.read(io.BytesIO(content), dtype="float32")[0].mean(axis=1)
    assert np.array_equal(decode_audio(media("audio", content), None, LIMITS)[0], expected)


def test_integer_samples_in_a_video_container_are_scaled():
    file = io.BytesIO()
    with av.open(file, "w", format="matroska") as container:
        stream = container.add_stream("pcm_s16le", rate=48_000, layout="stereo")
        packed = (stereo_tone() * 32767).astype(np.int16).reshape(1, -1)
        frame = av.AudioFrame.from_ndarray(packed, format="s16", layout="stereo")
        frame.sample_rate = 48_000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    assert_is_the_tone(*decode_audio(media("audio", file.getvalue()), None, LIMITS))


def test_arrays_of_samples():
    tone = stereo_tone()
    integers = [(tone * 32767).astype(dtype) for dtype in (np.int16, np.int64)]
    for array in (tone, tone.T, tone.mean(axis=1), *integers, (tone * 127 + 128).astype(np.uint8)):
        assert_is_the_tone(*decode_audio(media("audio", array, 48_000), 16_000, LIMITS))
    assert_is_the_tone(*decode_audio(media("audio", stereo_tone(16_000)), 16_000, LIMITS))


def test_a_long_clip_comes_whole():
    content = sound_file(np.zeros(35 * 8000), rate=8000)
    assert len(decode_audio(media("audio", content), 16_000, LIMITS)[0]) == 35 * 16_000


@pytest.mark.parametrize(
    ("clip", "cause"),
    [
        (media("audio", b"<html>404</html>"), "<html>"),
        (media("audio", sound_file(np.zeros(0))), "no samples"),
        (media("audio", sound_file(np.zeros(3 * 48_000), "FLAC")), "max_duration_s"),
        (media("audio", np.zeros(30), 10), "max_duration_s"),
        (media("audio", np.full(9, np.nan), 8000), "NaN"),
        (media("audio", np.zeros(9)), "needs its rate"),
        (media("audio", encode(Image.new("L", (4, 4)))), "no sound track"),
    ],
)
def test_bad_audio_is_a_row_error(clip, cause):
    with pytest.raises(RowError, match=cause):
        decode_audio(clip, None, Limits(max_duration_s=2))


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    (tmp_path / "private.wav").write_bytes(sound_file(stereo_tone()))
    (tmp_path / "private.mp4").write_bytes(video_file(3))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RowError):
        decode_audio(media("audio", b"ffconcat version 1.0\nfile private.wav\n"), None, LIMITS)
    with pytest.raises(RowError):
        decode_video(media("video", b"ffconcat version 1.0\nfile private.mp4\n"), LIMITS)


def frames(count):
    """Red rises with the frame's index."""
    pixels = np.zeros((count, 32, 48, 3), np.uint8)
    pixels[..., 0] = (np.arange(count) // 2)[:, None, None]
    return pixels


def video_file(count, format="mp4", codec="mpeg4", **options):
    file = io.BytesIO()
    with av.open(file, "w", format=format, container_options=options) as container:
        stream = container.add_stream(codec, rate=25, width=48, height=32)
        for frame in frames(count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode(None))
    return file.getvalue()


def live_recording(count):
    return video_file(count, "webm", "libvpx", live="1")


@pytest.mark.parametrize(
    "make", [video_file, live_recording, frames, lambda count: frames(count).transpose(0, 3, 1, 2)]
)
def test_sampled_frames_keep_their_true_timing(make):
    pixels, metadata = decode_video(media("video", make(380), 25), LIMITS, num_frames=8)
    indices = [0, 54, 108, 162, 216, 270, 324, 379]
    assert (pixels.shape, pixels.dtype) == ((8, 32, 48, 3), np.uint8)
    assert (metadata["fps"], metadata["total_num_frames"], metadata["frames_indices"]) == (25, 380, indices)
    assert pixels[:, 16, 24, 0] == pytest.approx(np.array(indices) // 2, abs=6)


def test_a_tag_that_is_not_utf_8_is_no_error():
    file = io.BytesIO()
    with soundfile.SoundFile(file, "w", 16_000, 1, format="WAV") as sound:
        sound.title = "cafX"
        sound.write(np.zeros(1600))
    with open_container(file.getvalue().replace(b"cafX", b"caf\xe9"), LIMITS) as container:
        assert container.metadata["title"].startswith("caf")


@pytest.mark.parametrize("make", [video_file, frames])
def test_a_clip_under_a_second_has_a_frame(make):
    assert len(decode_video(media("video", make(3), 25), LIMITS, fps=1)[0]) == 1


def test_bad_videos_are_row_errors():
    whole = video_file(50)
    for content, limits, cause in [
        (whole[: len(whole) // 2], LIMITS, "cannot decode the video"),
        (sound_file(stereo_tone()), LIMITS, "no picture track"),
        (whole, Limits(max_duration_s=1), "max_duration_s"),
        (whole, Limits(max_pixels=1000), "48x32"),
        (PIXELS, LIMITS, r"found \[6, 10, 3\]"),
    ]:
        with pytest.raises(RowError, match=cause):
            decode_video(media("video", content), limits)
