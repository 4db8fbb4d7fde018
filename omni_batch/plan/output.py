"""The output's defaults that depend on what the source's rows hold, settled before the first of them."""

import pyarrow as pa
import pyarrow.compute as pc

from omni_batch.columns.schema import kept_columns
from omni_batch.config import Job
from omni_batch.prompts.embedded import embeds_media, may_embed_media
from omni_batch.sources import Source

SAMPLE_ROWS = 1000
_ASKS = {"logprobs": r'"logprobs":\s*(true|\d)', "prompt_logprobs": r'"prompt_logprobs":\s*\d'}


def settle_output(job: Job, source: Source) -> Job:
    """The job with `output.keep` and `output.include` made explicit, where the rows call for that."""
    settled = {}
    if job.output.keep is None:
        kept = kept_columns(job, source.schema)
        if embedded := _embedded_columns(job, source, kept):
            settled["keep"] = [name for name in kept if name not in embedded]
    if source.format == "openai_batch" and job.stages[-1].kind.generates:
        settled["include"] = list(dict.fromkeys([*job.output.include, *_asked_for(source)]))
    return job.model_copy(update={"output": job.output.model_copy(update=settled)})


def without_speech(job: Job) -> Job:
    include = [name for name in job.output.include if name != "speech"]
    return job.model_copy(update={"output": job.output.model_copy(update={"include": include})})


def _embedded_columns(job: Job, source: Source, kept: list[str]) -> set[str]:
    prompts = [stage.prompt for stage in job.stages]
    undecided = [name for name in may_embed_media(source.schema, prompts) if name in kept]
    is_at_hand = isinstance(job.source.data, list | tuple)
    rows = range(source.num_rows if is_at_hand else min(source.num_rows, SAMPLE_ROWS))
    found: set[str] = set()
    for batch in source.read(rows, undecided) if undecided else ():
        found.update(name for name in set(undecided) - found if embeds_media(batch.table[name].to_pylist()))
        if len(found) == len(undecided):
            break
    return found


def _asked_for(source: Source) -> list[str]:
    """Optional columns that some line of the batch file needs for its response."""
    asked = set()
    for batch in source.read(range(source.num_rows), ["url", "body"]):
        bodies = batch.table["body"].cast(pa.string())
        asked |= {
            name for name, ask in _ASKS.items() if pc.any(pc.match_substring_regex(bodies, ask)).as_py()
        }
        if pc.any(pc.starts_with(batch.table["url"], "/v1/audio/tran")).as_py():
            asked.add("speech")
    return sorted(asked)
