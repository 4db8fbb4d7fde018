"""Every key of a job, with its default and its meaning."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from omni_batch.config.branching import Branching, branchings, stage_prefix
from omni_batch.config.building import Export, Retry, Split
from omni_batch.config.cluster import ClusterConfig as ClusterConfig
from omni_batch.config.engine import parses_tool_calls
from omni_batch.config.function import Function, FunctionConfig
from omni_batch.config.prompt import PromptConfig as PromptConfig
from omni_batch.config.section import Names, Section
from omni_batch.tasks import CALLING_TOOLS, TASKS, Task


class ModelConfig(Section):
    name: str
    """Hub id or folder; with `endpoint`, the name that the server knows."""
    revision: str | None = None
    """Branch, tag or commit. It is resolved once, and a resumed job keeps that commit."""
    adapters: dict[str, str] = {}
    """LoRA adapters: name to hub id or folder."""
    adapter: str | None = None
    """The adapter for rows that name none."""
    endpoint: Names = []
    """Base URL of an OpenAI-compatible server, or a list of them, in place of a local engine."""
    api_key_env: Names = []
    """Environment variable that holds the servers' key, or a list with one for each server."""

    @model_validator(mode="after")
    def _servers_are_named_safely(self) -> Self:
        """What is found is not quoted, since it may be a key."""
        if not all(
            re.fullmatch(r"https?://(\[[\w:.]+\]|[\w.-]+)(:\d{1,5})?(/[^\s?#]*)?", u) for u in self.endpoint
        ):
            raise ValueError(
                "endpoint should be a URL such as http://host:8000/v1, with no password or query. "
                "Name the variable that holds a key in model.api_key_env."
            )
        if not all(re.fullmatch(r"[A-Z_][A-Z0-9_]*", name) for name in self.api_key_env):
            raise ValueError("api_key_env should be the name of an environment variable, in capitals.")
        if len(self.api_key_env) not in (0, 1, len(self.endpoint)):
            raise ValueError("api_key_env should name one variable, or one for each server in endpoint.")
        return self

    @model_validator(mode="after")
    def _adapter_is_listed(self) -> Self:
        if self.adapter is not None and self.adapter not in self.adapters:
            raise ValueError(f"adapter {self.adapter!r} is not among model.adapters: {list(self.adapters)}.")
        return self


class SourceConfig(Section):
    path: Names = []
    """File, folder, glob, fsspec URL or hub dataset id, or a list of them."""
    data: Any = Field(default=None, exclude=True, repr=False)
    """From Python, in place of `path`: an Arrow table, a `datasets` dataset or a list of dicts."""
    format: str | None = None
    """The files' format, where their names do not tell."""
    subset: str | None = None
    """Subset (configuration) of a Hugging Face dataset."""
    split: str | None = None
    """Split of a Hugging Face dataset."""
    revision: str | None = None
    """Branch, tag or commit of a hub dataset."""
    limit: NonNegativeInt | None = None
    """Use only the first rows."""
    media_root: str | None = None
    """Folder that relative media paths start from; by default the source's."""
    allowed_hosts: Names = []
    """Hosts that media may be fetched from although their address is not public."""
    use_proxy: bool = False
    """Fetch media URLs through `https_proxy` and `http_proxy`. The address check then trusts the proxy."""
    storage_options: dict[str, Any] = Field(default={}, exclude=True, repr=False)
    """Options for the source's fsspec file system. Never recorded."""

    @model_validator(mode="after")
    def _path_or_data(self) -> Self:
        if bool(self.path) == (self.data is not None):
            raise ValueError("give source.path or, from Python, source.data.")
        return self


class Limits(Section):
    max_pixels: PositiveInt = 250_000_000
    """Pixels in an image or a video frame."""
    max_media_bytes: PositiveInt = 1 << 30
    """Encoded size of one image, clip or video."""
    max_duration_s: PositiveFloat = 4 * 3600
    """Length of a clip or video."""
    max_row_bytes: PositiveInt = 1536 << 20
    """Size of the columns that one row's prompt uses."""
    max_pieces: int = Field(default=10_000, ge=1, le=100_000)
    """Pieces that `split` makes of one row."""
    fetch_timeout_s: PositiveFloat = 60
    """Time for one attempt to fetch a URL."""


class Embedding(Section):
    of: Literal["hidden", "encoder"] = "hidden"
    """The language model's hidden states, or the media encoder's output."""
    span: Literal["prompt", "output", "all"] = "prompt"
    """The positions of `hidden` to use."""
    pool: Literal["mean", "last", "none"] = "mean"
    """How positions become one vector; `none` keeps them all."""
    layer: int | list[int] = -1
    """Index into transformers' `hidden_states`; -1 is after the final norm. A list puts them side by side."""
    dtype: Literal["float32", "float16", "bfloat16"] = "float32"
    """Type of the stored numbers."""
    normalize: bool = False
    """Scale each vector to unit length."""

    @property
    def layers(self) -> list[int]:
        return self.layer if isinstance(self.layer, list) else [self.layer]

    @model_validator(mode="after")
    def _positions_make_sense(self) -> Self:
        if not self.layers:
            raise ValueError("layer is an empty list.")
        if self.of == "encoder" and (self.span, self.layer) != ("prompt", -1):
            raise ValueError("span and layer apply to `of: hidden` only.")
        return self


class OutputConfig(Section):
    path: str
    """Output folder, local or an fsspec URL."""
    format: Literal["parquet", "arrow"] = "parquet"
    """Format of the part files."""
    keep: Literal["all"] | Names | None = Field(default=None, union_mode="left_to_right")
    """A list of input columns to copy, or all; by default all but embedded media and tensors."""
    include: list[str] = []
    """Further columns to write, such as `output_token_ids`, `logprobs` or `rendered_prompt`."""
    prefix: str = ""
    """Text put before the name of each column that the run adds."""
    conversation: str | None = None
    """Column to write the conversation of `prompt.messages` to, in its own layout, with the new answers."""
    function: Function | None = None
    """Your function that filters each answered row, or adds columns to it."""
    part_rows: PositiveInt | None = None
    """Input rows in a part file; by default chosen for parts of about 256 MB. Fixed by the first run."""
    hub_repo: str | None = None
    """Hub dataset to upload the finished output to."""
    hub_private: bool = True
    """Keep that dataset private."""
    storage_options: dict[str, Any] = Field(default={}, exclude=True, repr=False)
    """Options for the output's fsspec file system. Never recorded."""


class RunConfig(Section):
    max_error_rate: float = Field(default=0.05, ge=0, le=1)
    """Share of bad rows above which the exit status is 1."""
    retry_errors: bool = False
    """Compute the error rows again, and only those."""
    overwrite: bool = False
    """Delete what an earlier run wrote and start over, unless it is this same job, unfinished."""
    update: bool = False
    """Bring the output folder up to date with an edited source or job, computing only what changed."""
    estimate: PositiveInt | None = None
    """Run this many rows, drawn at random, and project tokens, hours and size for the whole job."""
    dry_run: bool = False
    """Load no weights and write nothing: show the first prompts and estimate the job."""
    reuse: Names = []
    """Earlier output folders. A row whose request is unchanged is copied from them."""
    shard: str = "0/1"
    """`i/n`: do the i-th of n equal ranges of rows, counting from 0. `auto` asks Slurm or Kubernetes."""
    render_processes: PositiveInt | None = None
    """Processes that decode and render; by default chosen from the cores and memory granted."""
    lookahead_rows: PositiveInt = 200_000
    """Rows looked at together to find duplicates, shared media and shared prefixes."""
    lookahead_mb: PositiveInt = 512
    """Memory for those rows, undecoded."""
    window_mb: PositiveInt | None = None
    """Memory for rendered requests, and again for the runner's; by default a quarter of that granted."""
    max_restarts: NonNegativeInt = 8
    """Restarts of a dead or hung worker, with no row succeeding in between, before the job fails."""
    stall_timeout_s: PositiveFloat = 600
    """Time that counts as a hang: between engine steps, to render a batch, or for one row's function."""
    startup_timeout_s: PositiveFloat = 3600
    """Time for the engine to load and compile the model, counted from a download's last progress."""

    @field_validator("shard")
    @classmethod
    def _shard_is_i_of_n(cls, shard: str) -> str:
        match = re.fullmatch(r"(\d+)/(\d+)", shard)
        if not match or int(match[1]) >= int(match[2]):
            raise ValueError(f"expected i/n with 0 <= i < n, found {shard!r}.")
        return shard

    def rows_of(self, total: int) -> range:
        index, count = map(int, self.shard.split("/"))
        return range(total * index // count, total * (index + 1) // count)


class Stage(Section):
    name: str = Field(default="", pattern=r"^\w*$")
    """Name of the stage, put before its columns' names."""
    task: Literal[*TASKS] = "generate"  # type: ignore[valid-type]
    """What the model does."""
    model: ModelConfig
    engine: dict[str, Any] = {}
    """Any vLLM engine argument, or `tool_call_parser`."""
    prompt: PromptConfig
    sampling: dict[str, Any] = {}
    """Any vLLM sampling parameter or pooling parameter. `likelihood` takes only `logprobs`."""
    embeddings: dict[str, Embedding] = {}
    split: Split | None = None
    when: str | None = None
    """An expression. Rows for which it is false skip this stage, and have nulls in its columns."""
    gather: bool = False
    """One request for each input row, with the columns of its pieces and samples as lists."""
    retry: Retry | None = None
    function: Function | None = None
    """Your function that adds columns to each of this stage's answers, or filters them."""

    @property
    def kind(self) -> Task:
        """The object for `task`."""
        if self.task == "generate" and (self.model.endpoint or parses_tool_calls(self.engine)):
            return CALLING_TOOLS
        return TASKS[self.task]

    @property
    def top_k(self) -> int:
        """How many of the likeliest tokens to keep for each scored token."""
        return (self.kind.scores_tokens and self.sampling.get("logprobs")) or 0

    @model_validator(mode="after")
    def _fits_the_task(self) -> Self:
        self.kind.check(self)
        if self.embeddings and self.kind.pools:
            raise ValueError(
                f"embeddings are captured while generating or with `likelihood`; the task is {self.task!r}."
            )
        if (self.prompt.tool_choice or self.prompt.per_row.tool_choice) and not self.kind.calls_tools:
            raise ValueError("tool_choice needs `task: generate`, and engine.tool_call_parser.")
        has_pair = self.prompt.text_pair is not None and self.prompt.text is not None
        if self.kind.takes_pair != has_pair and not (self.kind.takes_pair and self.prompt.request):
            raise ValueError("`task: score` and prompt.text with prompt.text_pair go together.")
        if self.prompt.regenerate == "all" and (not self.kind.generates or self.sampling.get("n", 1) != 1):
            raise ValueError(
                "prompt.regenerate=all needs `task: generate` and one sample a row (sampling.n)."
            )
        return self

    @model_validator(mode="after")
    def _builds_sensibly(self) -> Self:
        if self.retry and not self.kind.generates:
            raise ValueError(f"retry draws another answer, and `task: {self.task}` draws none.")
        if (
            self.retry
            and self.retry.attempts > 1
            and not self.retry.sampling
            and self.sampling.get("temperature") == 0
        ):
            raise ValueError("at temperature 0, every try gives the same answer. Set retry.sampling.")
        if self.prompt.timestamps and not self.kind.generates:
            raise ValueError("prompt.timestamps needs `task: generate`.")
        if self.split and self.split.cuts_media:
            key = "images" if self.split.by == "pages" else "audio"
            if self.split.column not in getattr(self.prompt, key):
                raise ValueError(
                    f"to show the {self.split.by} of {self.split.column!r}, name it in prompt.{key}."
                )
        return self


STAGE_KEYS = tuple(key for key in Stage.model_fields if key != "name")


class Job(Section):
    """A job with no `stages` of its own is loaded as one unnamed stage."""

    source: SourceConfig
    stages: list[Stage] = Field(min_length=1)
    output: OutputConfig
    run: RunConfig = RunConfig()
    limits: Limits = Limits()
    cluster: ClusterConfig = ClusterConfig()
    export: dict[Annotated[str, Field(pattern=r"^\w[\w-]*$")], Export] = {}

    def branching(self, number: int) -> Branching:
        return branchings(self.output.prefix, map(vars, self.stages))[number]

    @property
    def functions(self) -> list[FunctionConfig]:
        found = [
            each for s in self.stages for each in (s.prompt.function, s.function, s.retry and s.retry.until)
        ]
        return [each for each in (*found, self.output.function) if isinstance(each, FunctionConfig)]

    def with_prompt_keys(self, number: int, keys: dict[str, Any]) -> Self:
        """A copy, with these keys set in one stage's prompt."""
        stages, stage = list(self.stages), self.stages[number]
        stages[number] = stage.model_copy(update={"prompt": stage.prompt.model_copy(update=keys)})
        return self.model_copy(update={"stages": stages})

    def with_templates(self, templates: Iterable[Mapping[str, str]]) -> Self:
        """A copy, with each template file replaced by its text where `templates` has that."""
        job = self
        for number, texts in enumerate(templates):
            for key in job.stages[number].prompt.template_files.keys() & texts.keys():
                job = job.with_prompt_keys(number, {key: texts[key], f"{key}_file": None})
        return job

    def prefix(self, stage: Stage) -> str:
        """What stands before the names of this stage's columns."""
        return stage_prefix(self.output.prefix, stage.name)

    @property
    def conversation_stage(self) -> Stage:
        """The stage whose answers go into `output.conversation`."""
        for stage in reversed(self.stages):
            if stage.prompt.messages and stage.kind.generates:
                return stage
        raise ValueError("output.conversation needs answers generated for prompt.messages.")

    @model_validator(mode="after")
    def _conversation_is_at_hand(self) -> Self:
        stage = self.conversation_stage if self.output.conversation else self.stages[-1]
        if stage is not self.stages[-1] and stage.prompt.function:
            raise ValueError("output.conversation: only in the last stage may prompt.function precede it.")
        later = self.stages[self.stages.index(stage) + 1 :]
        if any(each.gather for each in later):
            raise ValueError("output.conversation: a later stage gathers the answers that would go in it.")
        return self

    @model_validator(mode="after")
    def _top_tokens_are_counted(self) -> Self:
        asked = sorted({"top_token_ids", "top_logprobs"} & set(self.output.include))
        if asked and not any(stage.top_k for stage in self.stages):
            raise ValueError(f"output.include: {asked[0]} needs `task: likelihood` and sampling.logprobs.")
        return self

    @model_validator(mode="after")
    def _stages_chain(self) -> Self:
        names = [stage.name for stage in self.stages]
        if len(names) > 1 and (not all(names) or len(set(names)) < len(names)):
            raise ValueError(f"each stage needs a name of its own; found {names}.")
        for number, stage in enumerate(self.stages):
            if stage.gather and not self.branching(number).follows_branches:
                raise ValueError("gather needs an earlier stage with `split`, or with sampling.n above 1.")
        return self
