"""Everything that can be found wrong with a job once vLLM is imported, before any weights load."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm import SamplingParams
from vllm.config import ModelConfig, VllmConfig
from vllm.exceptions import VLLMClientError
from vllm.renderers.hf import ChatTemplateResolutionError

from omni_batch.backend.messages import EngineSpec, Launch, StageSettings, Work
from omni_batch.columns.table import Widths
from omni_batch.config import Stage
from omni_batch.engine import internals
from omni_batch.engine.arguments import vllm_config
from omni_batch.engine.media import encoder_column_width, encoder_width
from omni_batch.engine.parameters import Parameters, model_for_tasks
from omni_batch.engine.parsing import parser_of
from omni_batch.engine.render import RowRenderer, one_thread
from omni_batch.engine.scheduler import attends_ahead
from omni_batch.engine.speech import Transcriber
from omni_batch.errors import JobError, RowError
from omni_batch.omni import omni_renderer
from omni_batch.records import Media, Prompt, Tensor

_PARSER_KEYS = ("reasoning_parser", "tool_call_parser")


def checked_renderer(launch: Launch) -> Any:
    """The renderer of the engine to launch, once the later stages have been found sound too."""

    def build(spec: EngineSpec) -> Any:
        with _blaming("engine"), one_thread():
            return omni_renderer(vllm_config(spec, launch.rows, launch.memory_bytes))

    renderer = build(launch.engine)
    for settings in launch.later:
        shared = launch.engine.serves(settings.stage)
        checked_widths(renderer if shared else build(EngineSpec.of(settings.stage)), settings)
    return renderer


def checked_widths(renderer: Any, settings: StageSettings) -> Widths:
    config, stage = renderer.config, settings.stage
    model = config.model_config
    _check_task(model, stage)
    with _blaming("sampling"):
        params = Parameters(model, settings).for_row(None, "")[0]
        if isinstance(params, SamplingParams):
            params.verify(
                model, config.speculative_config, config.structured_outputs_config, renderer.tokenizer
            )
        else:
            params.verify(model)
    with _blaming(", ".join(f"engine.{key}" for key in _PARSER_KEYS if stage.engine.get(key))):
        parser_of(renderer, stage)
    _check_prompt(renderer, settings)
    if stage.kind.scores_tokens:
        with _blaming("task"):
            _check_scoring(renderer, stage)
    for name in stage.embeddings:
        with _blaming(f"embeddings.{name}"):
            _check_embedding(config, stage, name)
    pooled = stage.kind.width(model_for_tasks(model), stage.sampling)
    return Widths(model.get_hidden_size(), encoder_column_width(model, stage), pooled)


def _check_task(model: ModelConfig, stage: Stage) -> None:
    if model.is_encoder_decoder and not model.is_multimodal_model and model.using_transformers_backend():
        raise JobError(
            f"model.name: vLLM does not run text encoder-decoder models such as {stage.model.name}."
        )
    if objection := stage.kind.objection(model_for_tasks(model)):
        raise JobError(f"task: {stage.model.name} {objection}")


def _check_prompt(renderer: Any, settings: StageSettings) -> None:
    stage, prompt = settings.stage, settings.stage.prompt
    taken = renderer.mm_processor.info.supported_mm_limits if renderer.mm_processor else {}
    for key, modalities in {"images": {"image"}, "audio": {"audio"}, "video": {"video", "image"}}.items():
        if getattr(prompt, key) and not taken.keys() & {*modalities, "vision_chunk"}:
            raise JobError(f"prompt.{key}: {stage.model.name} takes no {key}.")
    for modality in ("image", "audio", "video"):
        if getattr(prompt, f"{modality}_embeds") and prompt.text is None and prompt.token_ids is None:
            _check_takes_embeddings(renderer, settings, modality)
    if prompt.transcribes:
        with _blaming("prompt"):
            Transcriber(renderer, prompt.language, prompt.timestamps)
    elif any(form is not None for form in (prompt.user, prompt.user_file)):
        try:
            RowRenderer(renderer).chat(
                settings, Prompt(messages=[{"role": "user", "content": "?"}]), {}, None
            )
        except ChatTemplateResolutionError:
            raise JobError(
                f"prompt.user: {stage.model.name} has no chat template. "
                "Use prompt.text, or give prompt.chat_template."
            ) from None
        except ValueError, VLLMClientError:
            pass  # the template may need what only real rows have


def _check_takes_embeddings(renderer: Any, settings: StageSettings, modality: Any) -> None:
    width = encoder_width(renderer.model_config, modality)
    blank = Media(
        modality, Tensor(bytes(4 * width), (1, width), "float32"), digest="blank", is_embedding=True
    )
    probe = Prompt(messages=[{"role": "user", "content": [{"type": modality}]}], media=(blank,))
    with one_thread():
        (outcome,) = RowRenderer(renderer).render(settings, [Work(0, probe, "")])
    if isinstance(outcome, RowError):
        raise JobError(
            f"prompt.{modality}_embeds: vLLM takes no stored encoder outputs for {settings.stage.model.name} "
            f"({outcome}). Give the media themselves."
        )


def _hiding_states(config: VllmConfig) -> dict[str, Any]:
    """The features with which rank 0 does not see each position's final state, and whether each is in use."""
    parallel = config.parallel_config
    return {
        "speculative decoding": config.speculative_config is not None,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "kv_sharing_fast_prefill": config.cache_config.kv_sharing_fast_prefill,
        "a diffusion model": config.model_config.is_diffusion,
    }


def _check_scoring(renderer: Any, stage: Stage) -> None:
    model = renderer.model_config
    unsupported = _hiding_states(renderer.config) | {
        "a model whose prompt tokens see those after them": attends_ahead(renderer.config),
        "no tokenizer": stage.prompt.has_continuations and renderer.tokenizer is None,
    }
    for feature, used in unsupported.items():
        if used:
            raise ValueError(f"tokens cannot be scored with {feature}.")
    if stage.top_k > (size := model.get_vocab_size()):
        raise JobError(f"sampling.logprobs: {stage.top_k} is more than the vocabulary's {size} tokens.")


def _check_embedding(config: VllmConfig, stage: Stage, name: str) -> None:
    embedding, model, parallel = stage.embeddings[name], config.model_config, config.parallel_config
    unsupported = _hiding_states(config) | {
        "sequence parallelism and an inner layer": (
            embedding.layers != [-1] and parallel.use_sequence_parallel_moe
        ),
        "video pruning": embedding.of == "encoder" and stage.engine.get("video_pruning_rate"),
    }
    for feature, used in unsupported.items():
        if used:
            raise ValueError(f"embeddings cannot be captured with {feature}.")
    if embedding.of == "encoder" and not model.is_multimodal_model:
        raise ValueError(f"{stage.model.name} has no media encoder.")
    for layer in embedding.layers:
        internals.layer_index(model, layer)


@contextmanager
def _blaming(key: str) -> Iterator[None]:
    """vLLM reports a wrong setting in many ways. An OSError is not one: it is an outage, and is retried."""
    try:
        yield
    except (
        ValueError,
        TypeError,
        KeyError,
        AttributeError,
        AssertionError,
        NotImplementedError,
        VLLMClientError,
    ) as error:
        raise JobError(f"{key}: {error}") from error
