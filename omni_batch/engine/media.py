"""A prompt's media in the form that this model's processor takes."""

import base64
import io
import wave
from collections import defaultdict
from dataclasses import replace
from typing import Any

from PIL import Image
from vllm.config import ModelConfig
from vllm.multimodal.video import get_video_loader_backend_for_processor
from vllm.transformers_utils.processor import get_video_processor_cls_name
from vllm.utils.mistral import is_mistral_tokenizer

from omni_batch.backend.messages import StageSettings
from omni_batch.config import Stage
from omni_batch.errors import RowError
from omni_batch.media.allowance import Allowance
from omni_batch.media.decode import decode_audio, decode_image
from omni_batch.media.video import decode_video
from omni_batch.omni.payload import to_torch, unpack
from omni_batch.omni.processor import usable_embeddings
from omni_batch.records import Media, Prompt, Tensor

FRAMES_FOR_IMAGE_MODELS = 8
# The processor works on a copy of what was decoded.
DECODED_COPIES = 2

Item = tuple[str, str, Any]  # modality, id, data


class MediaLoader:
    def __init__(self, renderer: Any, allowance: Allowance | None = None) -> None:
        self._model: ModelConfig = renderer.model_config
        self._info = renderer.mm_processor.info if renderer.mm_processor else None
        self._modalities = self._info.supported_mm_limits if self._info else {}
        self._part = _blank_part if is_mistral_tokenizer(renderer.tokenizer) else _placeholder_part
        self._allowance = allowance
        self._decoded: dict[tuple[str, str | None, bool], list[Item]] = {}

    def load(self, prompt: Prompt, settings: StageSettings) -> tuple[Prompt, dict[str, Any]]:
        """The prompt with vLLM's content parts, and the keys that give vLLM the media themselves."""
        if not self._modalities:
            raise RowError(
                "validate", f"the row has {prompt.media[0].modality}, and the model takes only text"
            )
        keys = [
            (m.modality, m.digest, m.modality == "video" and self._takes_sound(prompt)) for m in prompt.media
        ]
        # Rows that share media come one after another, so the last row's are the ones worth keeping.
        self._decoded = {key: self._decoded[key] for key in keys if key in self._decoded}
        if self._allowance and len(self._decoded) < len(set(keys)):
            self._allowance.release()
        for key, media in zip(keys, prompt.media, strict=True):
            if key not in self._decoded:
                self._decoded[key] = self._items(media, settings, with_sound=key[2])
        groups = [self._decoded[key] for key in keys]
        data, ids = defaultdict(list), defaultdict(list)
        for modality, uuid, item in (item for group in groups for item in group):
            data[modality].append(item)
            # Always content hashes: vLLM's own ids are slow to make, or are counters that collide.
            ids[modality].append(uuid)
        if prompt.messages is not None:
            prompt = replace(prompt, messages=self._with_parts(prompt.messages, groups))
        extras: dict[str, Any] = {"multi_modal_data": dict(data), "multi_modal_uuids": dict(ids)}
        if any(with_sound for _, _, with_sound in keys):  # vLLM pairs them only if the request itself says so
            extras["mm_processor_kwargs"] = unpack(_own_arguments(prompt)) | {"use_audio_in_video": True}
        return prompt, extras

    def forget(self) -> None:
        self._decoded = {}
        if self._allowance:
            self._allowance.release()

    def reserve(self, num_bytes: int) -> None:
        if self._allowance:
            self._allowance.reserve(DECODED_COPIES * num_bytes)

    def _items(self, media: Media, settings: StageSettings, with_sound: bool) -> list[Item]:
        digest, limits = str(media.digest), settings.limits
        if media.is_embedding:
            assert isinstance(media.content, Tensor)
            width = encoder_width(self._model, media.modality)
            return [
                (media.modality, digest, usable_embeddings(to_torch(media.content), width, self._model.dtype))
            ]
        if media.modality == "image":
            return [("image", digest, decode_image(media, limits, self.reserve))]
        if media.modality == "audio":
            return [("audio", digest, decode_audio(media, None, limits, self.reserve))]
        native = "video" in self._modalities
        options = self._video_options(settings.stage.prompt.video_frames, native)
        frames, metadata = decode_video(media, limits, self.reserve, **options)
        if not native:
            indices = metadata["frames_indices"]
            return [
                ("image", f"{digest}-{index}", frame) for index, frame in zip(indices, frames, strict=True)
            ]
        items: list[Item] = [("video", f"{digest}-{len(frames)}", (frames, metadata))]
        if with_sound:
            if isinstance(media.content, Tensor):
                raise RowError(
                    "decode", "the processor is set to use each video's sound, and frames have none."
                )
            items.append(("audio", f"{digest}-sound", decode_audio(media, None, limits, self.reserve)))
        return items

    def _takes_sound(self, prompt: Prompt) -> bool:
        given = (self._model.get_multimodal_config().mm_processor_kwargs or {}) | _own_arguments(prompt)
        return bool(given.get("load_audio_from_video", given.get("use_audio_in_video")))

    def _video_options(self, frames: int | None, native: bool) -> dict[str, Any]:
        options = dict(self._model.get_multimodal_config().media_io_kwargs.get("video", {}))
        if frames:
            return options | {"num_frames": frames}
        if not native:
            return {"num_frames": FRAMES_FOR_IMAGE_MODELS} | options
        backend = get_video_loader_backend_for_processor(get_video_processor_cls_name(self._model))
        frame_limits: Any = getattr(self._info, "get_video_frame_limits", dict)()  # vLLM 0.32 has none
        return ({"video_backend": backend} if backend else {}) | frame_limits | options

    def _with_parts(self, messages: list[dict[str, Any]], groups: list[list[Item]]) -> list[dict[str, Any]]:
        remaining = iter(groups)

        def expanded(part: dict[str, Any]) -> list[dict[str, Any]]:
            if part["type"] not in ("image", "audio", "video"):
                return [part]
            return [self._part(*item) for item in next(remaining)]

        return [
            {**message, "content": [new for part in message["content"] for new in expanded(part)]}
            if isinstance(message.get("content"), list)
            else message
            for message in messages
        ]


def encoder_width(model: ModelConfig, modality: str) -> int:
    """DeepStack vision encoders, as in Qwen3-VL, put several layers' features side by side."""
    config = getattr(model.hf_config, "thinker_config", model.hf_config)
    stacked = getattr(getattr(config, "vision_config", None), "deepstack_visual_indexes", None) or ()
    return model.get_inputs_embeds_size() * (1 if modality == "audio" else 1 + len(stacked))


def encoder_column_width(model: ModelConfig, stage: Stage) -> int:
    """That of the widest modality that the stage's rows can hold."""
    prompt = stage.prompt
    sees = (
        prompt.images,
        prompt.video,
        prompt.image_embeds,
        prompt.video_embeds,
        prompt.messages,
        prompt.request,
    )
    return encoder_width(model, "image" if any(sees) else "audio")


def _own_arguments(prompt: Prompt) -> dict[str, Any]:
    return (prompt.extras or {}).get("mm_processor_kwargs") or {}


def _placeholder_part(modality: str, uuid: str, data: Any) -> dict[str, Any]:
    """A part with an id and no URL makes vLLM write the model's placeholder and fetch nothing."""
    return {"type": f"{modality}_url", f"{modality}_url": {"url": None}, "uuid": uuid}


def _blank_part(modality: str, uuid: str, data: Any) -> dict[str, Any]:
    """Mistral's tokenizer opens each part to count its tokens. A blank of the same size will do."""
    file = io.BytesIO()
    if modality == "audio":
        samples, rate = data
        with wave.open(file, "wb") as clip:
            clip.setparams((1, 1, round(rate), 0, "NONE", ""))
            clip.writeframes(bytes(len(samples)))
        encoded = base64.b64encode(file.getvalue()).decode()
        return {"type": "input_audio", "input_audio": {"data": encoded, "format": "wav"}}
    Image.new("1", data.size if isinstance(data, Image.Image) else data.shape[1::-1]).save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}
