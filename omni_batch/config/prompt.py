"""How a row becomes a prompt."""

from typing import Any, Literal, Self

from pydantic import PositiveInt, model_validator

from omni_batch.config.function import Function
from omni_batch.config.section import Names, Section

FORMS = ("user", "user_file", "messages", "text", "token_ids", "embeds", "request")


class PerRow(Section):
    sampling: str | None = None
    """Column of sampling parameters (a struct or JSON text) that override the job's."""
    adapter: str | None = None
    """Column naming one of `model.adapters`."""
    tools: str | None = None
    """Column of tool definitions."""
    tool_choice: str | None = None
    """Column of values for `prompt.tool_choice`."""
    chat_template_kwargs: str | None = None
    """Column of chat-template arguments."""
    mm_processor_kwargs: str | None = None
    """Column of arguments for the model's media processor."""
    cache_salt: str | None = None
    """Column of salts; only rows with the same salt share cached prefixes."""
    priority: str | None = None
    """Column of integers; lower runs first within the lookahead."""


class PromptConfig(Section):
    system: str | None = None
    """Template of the system turn. It takes the place of a conversation's own."""
    system_file: str | None = None
    """File holding that template."""
    user: str | None = None
    """Template of one user turn."""
    user_file: str | None = None
    """File holding that template."""
    messages: str | None = None
    """Column of conversations; a final assistant turn is dropped and regenerated, unless it is scored."""
    regenerate: Literal["last", "all"] = "last"
    """The assistant turns of `messages` to replace. With `all`, each sees the new ones before it."""
    text: str | None = None
    """Template of a raw prompt, with no chat template."""
    text_pair: str | None = None
    """Template of the second text, for `task: score`."""
    answer: str | None = None
    """Template of the text that `task: likelihood` scores, as what follows the prompt."""
    choices: str | list[str] | None = None
    """In place of `answer`: a column of lists of such texts, or a list of templates."""
    token_ids: str | None = None
    """Column of token ids."""
    embeds: str | None = None
    """Column of `[tokens, hidden]` prompt embeddings."""
    request: str | None = None
    """Column of vLLM-style request dicts."""
    images: Names = []
    """Image columns."""
    audio: Names = []
    """Audio columns. With no other prompt, the audio is transcribed."""
    video: Names = []
    """Video columns."""
    image_embeds: Names = []
    """Columns of stored encoder outputs that stand in for images."""
    audio_embeds: Names = []
    """Columns of stored encoder outputs that stand in for audio."""
    video_embeds: Names = []
    """Columns of stored encoder outputs that stand in for videos."""
    video_frames: PositiveInt | None = None
    """Frames taken from each video; by default vLLM's choice for the model, or 8 for an image-only model."""
    language: str | None = None
    """Language code of the speech to transcribe; by default detected for each clip."""
    timestamps: bool = False
    """Add `segments`, with their times, to a transcription."""
    tools: list[dict[str, Any]] | None = None
    """Tool definitions for the chat template."""
    tool_choice: str | dict[str, Any] | None = None
    """`auto`, `none`, `required`, or the function to call: its name, or OpenAI's object."""
    chat_template: str | None = None
    """A chat template to use in place of the model's."""
    chat_template_kwargs: dict[str, Any] = {}
    """Arguments for the chat template, such as `enable_thinking`."""
    truncate: Literal["left", "right"] | None = None
    """The side to cut from an over-long prompt, which `truncated` then flags. Unset, it is an error."""
    additional_information: Names = []
    """Columns that travel with the request to the engine."""
    function: Function | None = None
    """Your function that filters or reshapes each row before its prompt is made."""
    per_row: PerRow = PerRow()

    @property
    def transcribes(self) -> bool:
        return bool(self.audio) and all(getattr(self, form) is None for form in FORMS)

    @property
    def template_files(self) -> dict[str, str]:
        """Paths, by the key whose template each holds."""
        paths = {"system": self.system_file, "user": self.user_file}
        return {key: path for key, path in paths.items() if path is not None}

    @property
    def outside_keys(self) -> list[str]:
        """The keys that name code to import or a file to open."""
        return [*["function"] * bool(self.function), *(f"{key}_file" for key in self.template_files)]

    @property
    def has_continuations(self) -> bool:
        return self.answer is not None or self.choices is not None

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        given = [form for form in FORMS if getattr(self, form) is not None]
        if len(given) != 1 and not self.transcribes:
            raise ValueError(
                f"give exactly one of {', '.join(FORMS)}; found {' and '.join(given) or 'none'}."
            )
        return self

    @model_validator(mode="after")
    def _no_key_is_idle(self) -> Self:
        if self.system is not None and self.system_file is not None:
            raise ValueError("give system or system_file, not both.")
        if self.answer is not None and self.choices is not None:
            raise ValueError("give answer or choices, not both.")
        if self.choices == []:
            raise ValueError("choices is empty.")
        if self.timestamps and not self.transcribes:
            raise ValueError("timestamps apply to a transcription: give prompt.audio and no other prompt.")
        if self.regenerate == "all" and self.messages is None:
            raise ValueError("regenerate applies to a conversation: use it with messages.")
        is_chat = any(form is not None for form in (self.user, self.user_file, self.messages, self.request))
        for key in ("system", "system_file", "tools", "tool_choice", "chat_template", "chat_template_kwargs"):
            if getattr(self, key) and not is_chat:
                raise ValueError(f"{key} applies to a chat: use it with user, messages or request.")
        for key in ("images", "audio", "video", "image_embeds", "audio_embeds", "video_embeds"):
            if getattr(self, key) and self.embeds is not None:
                raise ValueError(f"embeds is the whole prompt, so {key} cannot go with it.")
        return self
