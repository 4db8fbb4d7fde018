"""What a job may ask of a local engine, and a server cannot give."""

from collections.abc import Iterator, Mapping
from typing import Any

from omni_batch.columns.table import included
from omni_batch.config import Job, Stage
from omni_batch.config.engine import deciding_answers
from omni_batch.errors import JobError, suggest
from omni_batch.prompts.openai import SAME_KEYS

_GENERATING = frozenset((*SAME_KEYS, "logprobs")) - {"dimensions"}
_POOLING = frozenset(("dimensions", "use_activation"))
# A tokenizer serves `split`. The server has its own parsers, and their columns are always there.
_HARMLESS_ENGINE_KEYS = ("tokenizer", "tokenizer_revision", "reasoning_parser", "tool_call_parser")
_LOCAL_PROMPT_KEYS = (
    *("embeds", "image_embeds", "audio_embeds", "video_embeds"),
    *("chat_template", "truncate", "additional_information"),
)


def check_endpoints(job: Job) -> None:
    for stage in job.stages:
        if stage.model.endpoint and (objection := next(_objections(job, stage), None)):
            raise JobError(objection)


def unknown_option(stage: Stage, sampling: Mapping[str, Any]) -> str | None:
    """vLLM's server ignores a key that it does not know, so a misspelt one would go unnoticed."""
    known = _GENERATING if stage.kind.generates else _POOLING
    for key, value in sampling.items():
        if key not in known and value is not None:
            return f"sampling.{key}: a request to model.endpoint has no such option.{suggest(key, known)}"
    return None


def _objections(job: Job, stage: Stage) -> Iterator[str]:
    prompt, remedy = stage.prompt, "Run this stage without model.endpoint."
    if stage.embeddings:
        yield f"embeddings: a server does not give hidden states or encoder outputs. {remedy}"
    if stage.kind.scores_tokens:
        yield f"task: a server does not give `{stage.task}`. {remedy}"
    if "rendered_prompt" in included(job, stage):
        yield f"output.include: a server does not give rendered_prompt. {remedy}"
    for key in _LOCAL_PROMPT_KEYS:
        if getattr(prompt, key):
            yield f"prompt.{key}: a server does not take this. {remedy}"
    if (prompt.text or prompt.token_ids) and (prompt.images or prompt.audio or prompt.video):
        yield "prompt: a server takes media only in a chat. Use prompt.user or prompt.messages."
    for key, value in deciding_answers(stage.engine).items():
        if key not in _HARMLESS_ENGINE_KEYS and value is not None:
            yield f"engine.{key}: with model.endpoint, set this on the server, and to null in the job."
    for sampling in (stage.sampling, stage.retry.sampling if stage.retry else {}):
        if objection := unknown_option(stage, sampling):
            yield objection
