"""A job's `prompt` section, checked against the source's columns and applied to its rows."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import pyarrow as pa

from omni_batch.arrow import tensors
from omni_batch.config.prompt import PromptConfig
from omni_batch.config.schema import Limits
from omni_batch.errors import JobError, RowError
from omni_batch.functions import RowFunction
from omni_batch.functions.guard import each_row
from omni_batch.media import cells
from omni_batch.media.identity import UuidLedger
from omni_batch.prompts.batch_lines import read_line
from omni_batch.prompts.conversations import before_last_answer, earlier_answers, read_conversation
from omni_batch.prompts.openai import checked_tool_use
from omni_batch.prompts.placement import Items, place_media
from omni_batch.prompts.requests import ARRAY_KEYS, Fields, read_request, read_token_ids
from omni_batch.prompts.templates import Template, read_template, refuse_single_braces, require_column
from omni_batch.prompts.values import Column, Row, expect, parse_json, without_nulls
from omni_batch.records import Media, Modality, Prompt
from omni_batch.tasks import TASKS, Task

_MEDIA_KEYS: dict[str, Modality] = {
    "images": "image",
    "image_embeds": "image",
    "audio": "audio",
    "audio_embeds": "audio",
    "video": "video",
    "video_embeds": "video",
}
_PER_ROW_TYPES = {
    "sampling": dict,
    "adapter": str,
    "tools": list,
    "tool_choice": object,
    "chat_template_kwargs": dict,
    "mm_processor_kwargs": dict,
    "cache_salt": object,
    "priority": int,
}


class PromptBuilder:
    def __init__(
        self,
        config: PromptConfig,
        schema: pa.Schema,
        limits: Limits,
        timeout_s: float = math.inf,
        task: Task = TASKS["generate"],
    ) -> None:
        """`timeout_s` is the time that a template or the function may take over one row."""
        self._keeps_answer = task.scores_tokens and not config.has_continuations
        self.columns: list[str] = []
        self._timeout_s, self._task = timeout_s, task
        self._templates: list[Template] = []
        self._config, self._schema, self._limits = config, shaped_schema(config, schema), limits
        self._uuids = UuidLedger()
        self._form = self._reader_of_form()
        self._system = self._template("system")
        self._text_pair = self._template("text_pair")
        self._continuations = self._reader_of_continuations()
        refuse_single_braces(self._templates, self._schema.names)
        self._media = [
            (modality, self._media_column(key, name, modality))
            for key, modality in _MEDIA_KEYS.items()
            for name in getattr(config, key)
        ]
        self._information = [
            self._column("additional_information", name, arrays=True)
            for name in config.additional_information
        ]
        self._per_row = {
            key: self._column(f"per_row.{key}", name, functools.partial(expect, kind=kind, what=key))
            for key, kind in _PER_ROW_TYPES.items()
            if (name := getattr(config.per_row, key))
        }
        self._used = [self._schema.field(name) for name in self.columns]
        self._function = None
        if config.function:
            self._function = RowFunction(
                config.function, "prompt.function", schema, may_replace=True, timeout_s=timeout_s
            )
            self.columns = [name for name in schema.names if name in {*self.columns, *self._function.reads}]

    def build(self, table: pa.Table) -> list[Prompt | RowError]:
        """A prompt or an error for each row of a table that has `columns`."""
        return self.prompts(*self.shape(table, {}))

    def shape(
        self, table: pa.Table, refused: Mapping[int, RowError]
    ) -> tuple[pa.Table, Mapping[int, RowError]]:
        """The columns that the prompt uses, after `prompt.function`, and the rows that get no prompt."""
        if self._function is None:
            return table.select(self.columns), refused
        arrays, more = self._function(table, self._used, refused)
        shaped = pa.Table.from_arrays(arrays, schema=pa.schema(self._used)) if arrays else table.select([])
        return shaped, {**more, **refused}

    def prompts(self, table: pa.Table, refused: Mapping[int, RowError]) -> list[Prompt | RowError]:
        """From what `shape` returns."""
        columns = dict(zip(table.column_names, table.columns, strict=True))
        may_be_too_large = table.nbytes > self._limits.max_row_bytes

        def prompt(index: int) -> Prompt | RowError:
            if index in refused:
                return refused[index]
            if may_be_too_large:
                self._check_size("the row", table.slice(index, 1).nbytes, "max_row_bytes")
            return self._prompt((columns, index))

        return each_row(prompt, range(table.num_rows), self._timeout_s, "template", "the row's prompt")

    def _prompt(self, row: Row) -> Prompt:
        fields = self._form(row)
        items: Items = {}
        for modality, column in self._media:
            items.setdefault(modality, []).extend(column(row))
        if "messages" in fields:
            self._finish_chat(fields, items, row)
        elif items:
            fields["media"] = (*fields.get("media", ()), *(i for found in items.values() for i in found if i))
            if not fields["media"] and self._config.transcribes:
                raise RowError("read", f"there is no audio to transcribe in {', '.join(self._config.audio)}.")
        for media in fields.get("media", ()):
            self._check_media(media)
        if self._text_pair:
            fields["text_pair"] = self._text_pair(row)
        if self._continuations:
            fields["continuations"] = self._continuations(row)
        if self._per_row or self._information or "extras" in fields:
            self._add_row_settings(fields, row)
        if self._config.tools and not fields.get("tools"):
            fields["tools"] = self._config.tools
        if "tool_use" in fields or self._config.tool_choice:
            use = {"tool_choice": self._config.tool_choice} | fields.get("tool_use", {})
            fields["tool_use"] = checked_tool_use(use, fields.get("tools"), self._task.calls_tools)
        if self._config.chat_template_kwargs:
            own = fields.get("chat_template_kwargs") or {}
            fields["chat_template_kwargs"] = self._config.chat_template_kwargs | own
        if "messages" not in fields:
            self._refuse_chat_fields(fields, row)
        return Prompt(**fields)

    def _refuse_chat_fields(self, fields: Fields, row: Row) -> None:
        """Only a chat template can show these to the model."""
        documents = (fields.get("chat_template_kwargs") or {}).get("documents")
        system = self._system and self._system(row)
        for what, value in (
            ("tools", fields.get("tools")),
            ("documents", documents),
            ("a system turn", system),
        ):
            if value:
                raise RowError("read", f"a raw prompt has no place for {what}; give the row `messages`.")

    def _finish_chat(self, fields: Fields, items: Items, row: Row) -> None:
        messages = fields["messages"]
        if self._system and (system := self._system(row)):
            rest = messages[1:] if messages[0]["role"] in ("system", "developer") else messages
            messages = [{"role": "system", "content": system}, *rest]
        for media in fields.get("media", ()):
            items.setdefault(media.modality, []).append(media)
        fields["messages"], fields["media"] = place_media(messages, items)
        if self._config.regenerate == "all":
            for place in earlier_answers(messages):
                fields["messages"][place] = {"role": "assistant", "content": None}

    def _add_row_settings(self, fields: Fields, row: Row) -> None:
        """Columns go over what a request sets."""
        own = without_nulls({key: column(row) for key, column in self._per_row.items()})
        extras = fields.get("extras", {})
        own["additional_information"] = without_nulls({c.name: c(row) for c in self._information})
        for key in ("mm_processor_kwargs", "additional_information"):
            if own.get(key):
                extras[key] = (extras.get(key) or {}) | own[key]
        if own.get("cache_salt", "") != "":
            extras["cache_salt"] = str(own["cache_salt"])
        sampling = fields.get("sampling", {}) | without_nulls(own.get("sampling", {}))
        if "logit_bias" in sampling:
            sampling["logit_bias"] = _with_integer_keys(sampling["logit_bias"])
        template_kwargs = fields.get("chat_template_kwargs", {}) | own.get("chat_template_kwargs", {})
        if "chat_template" in template_kwargs or "tokenize" in template_kwargs:
            raise RowError("read", "a row cannot set `tokenize` or bring its own chat template.")
        if own.get("tool_choice"):
            fields["tool_use"] = fields.get("tool_use", {}) | {"tool_choice": own["tool_choice"]}
        fields.update(
            extras=extras or None,
            sampling=sampling or None,
            chat_template_kwargs=template_kwargs or None,
            tools=[expect(tool, dict, "a tool") for tool in own.get("tools") or fields.get("tools") or ()]
            or None,
            adapter=own.get("adapter") or None,
            priority=own.get("priority", fields.get("priority", 0)),
        )

    def _check_media(self, media: Media) -> None:
        self._check_size(f"the {media.modality}", media.num_bytes, "max_media_bytes")
        self._uuids.check(media)

    def _check_size(self, what: str, size: int, key: str) -> None:
        if size > (limit := getattr(self._limits, key)):
            raise RowError("read", f"{what} has {size} bytes, more than limits.{key} ({limit}).")

    def _reader_of_form(self) -> Callable[[Row], Fields]:
        config = self._config
        if user := self._template("user"):
            return lambda row: {"messages": [{"role": "user", "content": user(row)}]}
        if text := self._template("text"):
            return lambda row: {"text": text(row)}
        if config.messages is not None:
            read = functools.partial(_read_messages, keeps_answer=self._keeps_answer)
            return self._structured_column("messages", config.messages, read)
        if config.token_ids is not None:
            return self._structured_column("token_ids", config.token_ids, _read_token_ids)
        if config.embeds is not None:
            return self._structured_column("embeds", config.embeds, _read_embeds, arrays=True)
        if config.request is not None:
            return self._reader_of_request(config.request)
        return lambda row: {}

    def _reader_of_request(self, name: str) -> Callable[[Row], Fields]:
        task = self._task
        is_batch_file = name == "body" and {"custom_id", "url"} <= {*self._schema.names}
        if not (is_batch_file and task.openai_urls):
            if task.takes_pair and self._config.text_pair is None:
                read = functools.partial(read_line, url="/v1/score", task=task)
            else:
                read = functools.partial(read_request, takes_several=task.pools)
            return self._structured_column("request", name, read, arrays=ARRAY_KEYS)
        url, body = self._column("request", "url"), self._structured_column("request", name, None, ARRAY_KEYS)
        return lambda row: body.parsed(row, functools.partial(read_line, url=url(row), task=task))

    def _reader_of_continuations(self) -> Callable[[Row], tuple[str, ...]] | None:
        choices = self._config.choices
        if isinstance(choices, str):
            return self._structured_column("choices", choices, _read_choices)
        templates = [self._compiled(source, f"choices.{n}") for n, source in enumerate(choices or ())]
        if answer := self._template("answer"):
            templates = [answer]
        return (lambda row: tuple(template(row) for template in templates)) if templates else None

    def _template(self, key: str) -> Template | None:
        source = getattr(self._config, key)
        if (path := getattr(self._config, f"{key}_file", None)) is not None:
            key += "_file"
            source = read_template(path, f"prompt.{key}")
            if key == "user_file" and not source.strip():
                raise JobError(f"prompt.user_file: {path} is empty.")
        return None if source is None else self._compiled(source, key)

    def _compiled(self, source: str, key: str) -> Template:
        template = Template(source, f"prompt.{key}", self._schema, self._limits.max_row_bytes)
        self._templates.append(template)
        self.columns += [column.name for column in template.columns if column.name not in self.columns]
        return template

    def _media_column(self, key: str, name: str, modality: Modality) -> Column:
        read = cells.embeddings_in if key.endswith("_embeds") else cells.media_in
        return self._structured_column(key, name, functools.partial(read, modality=modality), arrays=True)

    def _structured_column(
        self, key: str, name: str, parse: Callable[[Any], Any] | None, arrays: bool | frozenset[str] = False
    ) -> Column:
        column = self._column(key, name, parse, arrays)
        kind = self._schema.field(name).type
        if pa.types.is_primitive(kind) and not pa.types.is_null(kind):
            raise JobError(f"prompt.{key} names the column {name!r}, whose type {kind} cannot hold {key}.")
        return column

    def _column(
        self,
        key: str,
        name: str,
        parse: Callable[[Any], Any] | None = None,
        arrays: bool | frozenset[str] = False,
    ) -> Column:
        require_column(self._schema, name, f"prompt.{key}")
        if name not in self.columns:
            self.columns.append(name)
        return Column(self._schema, name, parse, arrays)


def shaped_schema(config: PromptConfig, schema: pa.Schema) -> pa.Schema:
    """The columns that a prompt can use: the rows' own, under those that its function declares."""
    declared = config.function.fields if config.function else []
    names = {field.name for field in declared}
    return pa.schema([*(field for field in schema if field.name not in names), *declared], schema.metadata)


def _read_messages(value: Any, keeps_answer: bool) -> Fields:
    value = parse_json(value, "the conversation")
    is_body = isinstance(value, dict) and not {"messages", "prompt", "input"}.isdisjoint(value)
    fields = read_request(value) if is_body else {"messages": read_conversation(value)}
    if "messages" in fields and not keeps_answer:
        fields["messages"] = before_last_answer(fields["messages"])
    return fields


def _read_choices(value: Any) -> tuple[str, ...]:
    choices = expect(parse_json(value, "the choices"), list, "the choices")
    if not choices or not all(isinstance(choice, str) for choice in choices):
        raise RowError("read", "expected choices: a list of one or more texts, with no null.")
    return tuple(choices)


def _read_token_ids(value: Any) -> Fields:
    return {"token_ids": read_token_ids(value)}


def _read_embeds(value: Any) -> Fields:
    return {"embeds": tensors.as_embedding(parse_json(value, "the cell"))}


def _with_integer_keys(bias: Any) -> dict[int, float]:
    """JSON objects and Arrow structs have only text for keys."""
    try:
        return {int(token): value for token, value in expect(bias, dict, "logit_bias").items()}
    except ValueError, AttributeError:
        raise RowError("read", "the keys of logit_bias should be token ids.") from None
