"""A video to the frames and metadata that vLLM's loader gives."""

import contextlib
import io
from functools import partial
from typing import Any

import av
import numpy as np

from omni_batch.arrow.tensors import to_numpy
from omni_batch.config.schema import Limits
from omni_batch.media.decode import (
    Reserve,
    check_duration,
    check_pixels,
    content_of,
    image_of_array,
    open_container,
    to_uint8,
    unlimited,
)
from omni_batch.media.seek import CannotSeek, Open, read_by_seeking
from omni_batch.records import Media, Tensor


def decode_video(
    media: Media, limits: Limits, reserve: Reserve = unlimited, **loader_options: Any
) -> tuple[np.ndarray, dict[str, Any]]:
    """Sampled `[frames, height, width, 3]` pixels, and vLLM's metadata of their timing."""
    from vllm.multimodal.media import ImageMediaIO, VideoMediaIO

    loader = VideoMediaIO(ImageMediaIO(), **loader_options)
    with content_of(media) as content:
        if isinstance(content, Tensor):
            return _video_of_array(to_numpy(content), media.rate, loader, limits)
        with open_container(content, limits) as container:
            if not container.streams.video:
                raise ValueError("it has no picture track")
            stream = container.streams.video[0]
            check_pixels(stream.cctx.width, stream.cctx.height, limits)
            frame_bytes = 3 * stream.cctx.width * stream.cctx.height
            if container.duration is None:
                content = _with_duration(container)
        open_video = partial(open_container, content, limits)
        loader.video_loader = _extended(loader.video_loader, frame_bytes, reserve, open_video)
        frames, metadata = loader.load_bytes(content).media
        if not len(frames):
            raise ValueError("no frame could be read")
        if metadata["total_num_frames"] < 1:
            raise ValueError("its length is unknown")
        check_duration(metadata["duration"], limits)
        return frames, metadata


def _extended(sampler: Any, frame_bytes: int, reserve: Reserve, open_video: Open) -> Any:
    """vLLM's frame sampler, which alone knows which frames the model takes."""
    from vllm.multimodal.video import VideoLoader

    reads_in_order = sampler.read_frames.__func__ is VideoLoader.read_frames.__func__

    class Extended(type(sampler)):  # type: ignore[misc]
        @classmethod
        def compute_frames_index_to_sample(cls, *args: Any, **kwargs: Any) -> list[int]:
            indices = super().compute_frames_index_to_sample(*args, **kwargs)
            reserve(len(indices) * frame_bytes)
            return indices

        @classmethod
        def read_frames(cls, capture: Any, indices: list[int], *args: Any, **kwargs: Any) -> Any:
            if reads_in_order and not kwargs.get("frame_recovery"):
                distinct = sorted(set(map(int, indices)))
                with contextlib.suppress(CannotSeek):
                    return read_by_seeking(open_video, distinct, capture), distinct
            return super().read_frames(capture, indices, *args, **kwargs)

    return Extended()


def _with_duration(recording: av.container.InputContainer) -> bytes:
    """Browsers record with no duration, and vLLM's loader would then give the first frame alone."""
    file = io.BytesIO()
    with av.open(file, "w", format="matroska") as copy:
        stream = copy.add_stream_from_template(recording.streams.video[0], opaque=True)
        for packet in recording.demux(video=0):
            if packet.size:
                packet.stream = stream
                copy.mux(packet)
    return file.getvalue()


def _video_of_array(
    frames: np.ndarray, fps: float | None, loader: Any, limits: Limits
) -> tuple[np.ndarray, dict[str, Any]]:
    from vllm.multimodal.image import convert_image_mode
    from vllm.multimodal.video import VideoBackend, VideoSourceMetadata, VideoTargetMetadata

    if frames.ndim != 4 or not frames.size:
        raise ValueError(
            f"expected an array of [frames, height, width, channels], found {list(frames.shape)}"
        )
    fps = fps or 1.0  # vLLM's own assumption for frames with no timing
    source = VideoSourceMetadata(len(frames), fps, len(frames) / fps)
    check_duration(source.duration, limits)
    target = VideoTargetMetadata(loader.num_frames, loader.kwargs.get("fps", -1), limits.max_duration_s)
    indices = VideoBackend.compute_frames_index_to_sample(source, target)
    images = [image_of_array(frame, limits) for frame in to_uint8(frames[indices])]
    pixels = np.stack([np.asarray(convert_image_mode(image, "RGB")) for image in images])
    return pixels, VideoBackend.create_hf_metadata(source, indices, "array")
