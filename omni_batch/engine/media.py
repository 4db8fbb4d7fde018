"""A prompt's media in the form that this model's processor takes."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from vllm.config import ModelConfig
from vllm.multimodal.video import get_video_loader_backend_for_processor
from vllm.transformers_utils.processor import get_video_processor_cls_name

from omni_batch.errors import RowError
from omni_batch.media.decode import decode_audio, decode_image, decode_video
from omni_batch.omni.payload import to_torch
from omni_batch.omni.processor import usable_embeddings
from omni_batch.records import Media, Prompt, Tensor
from omni_batch.worker.messages import Settings

FRAMES_FOR_IMAGE_MODELS = 8

Item = tuple[str, str, Any]  # modality, id, data


class MediaLoader:
    def __init__(self, renderer: Any) -> None:
        self._model: ModelConfig = renderer.model_config
        self._modalities = renderer.mm_processor.info.supported_mm_limits if renderer.mm_processor else {}
        self._decoded: dict[tuple[str, str | None], list[Item]] = {}

    def load(self, prompt: Prompt, settings: Settings) -> tuple[Prompt, dict[str, Any]]:
        """The prompt with vLLM's content parts, and the keys that give vLLM the media themselves."""
        if not self._modalities:
            raise RowError(
                "validate", f"the row has {prompt.media[0].modality}, and the model takes only text"
            )
        # Rows that share media come one after another, so the last row's are the ones worth keeping.
        known, self._decoded = self._decoded, {}
        for media in prompt.media:
            key = (media.modality, media.digest)
            self._decoded[key] = self._decoded.get(key) or known.get(key) or self._items(media, settings)
        groups = [self._decoded[media.modality, media.digest] for media in prompt.media]
        data, ids = defaultdict(list), defaultdict(list)
        for modality, uuid, item in (item for group in groups for item in group):
            data[modality].append(item)
            # Always content hashes: vLLM's own ids are slow to make, or are counters that collide.
            ids[modality].append(uuid)
        if prompt.messages is not None:
            prompt = replace(prompt, messages=_with_placeholders(prompt.messages, groups))
        return prompt, {"multi_modal_data": dict(data), "multi_modal_uuids": dict(ids)}

    def forget(self) -> None:
        self._decoded = {}

    def _items(self, media: Media, settings: Settings) -> list[Item]:
        digest, limits = str(media.digest), settings.limits
        if media.is_embedding:
            assert isinstance(media.content, Tensor)
            embeds = usable_embeddings(to_torch(media.content), encoder_width(self._model), self._model.dtype)
            return [(media.modality, digest, embeds)]
        if media.modality == "image":
            return [("image", digest, decode_image(media, limits))]
        if media.modality == "audio":
            return [("audio", digest, decode_audio(media, None, limits))]
        native = "video" in self._modalities
        options = self._video_options(settings.stage.prompt.video_frames, native)
        frames, metadata = decode_video(media, limits, **options)
        if native:
            return [("video", f"{digest}-{len(frames)}", (frames, metadata))]
        indices = metadata["frames_indices"]
        return [("image", f"{digest}-{index}", frame) for index, frame in zip(indices, frames, strict=True)]

    def _video_options(self, frames: int | None, native: bool) -> dict[str, Any]:
        options = dict(self._model.get_multimodal_config().media_io_kwargs.get("video", {}))
        if frames:
            return options | {"num_frames": frames}
        if not native:
            return {"num_frames": FRAMES_FOR_IMAGE_MODELS} | options
        backend = get_video_loader_backend_for_processor(get_video_processor_cls_name(self._model))
        return ({"video_backend": backend} if backend else {}) | options


def encoder_width(model: ModelConfig) -> int:
    """DeepStack encoders, as in Qwen3-VL, put several layers' features side by side."""
    config = getattr(model.hf_config, "thinker_config", model.hf_config)
    stacked = getattr(getattr(config, "vision_config", None), "deepstack_visual_indexes", None) or ()
    return model.get_inputs_embeds_size() * (1 + len(stacked))


def _with_placeholders(messages: list[dict[str, Any]], groups: list[list[Item]]) -> list[dict[str, Any]]:
    """A part with an id and no URL makes vLLM write the model's placeholder and fetch nothing."""
    remaining = iter(groups)

    def expanded(part: dict[str, Any]) -> list[dict[str, Any]]:
        if part["type"] not in ("image", "audio", "video"):
            return [part]
        return [{f"{modality}_url": None, "uuid": uuid} for modality, uuid, _ in next(remaining)]

    return [
        {**message, "content": [new for part in message["content"] for new in expanded(part)]}
        if isinstance(message.get("content"), list)
        else message
        for message in messages
    ]
