"""Conversations and preference pairs, in the layouts that TRL's trainers take."""

import base64
import posixpath
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from omni_batch.arrow.python import to_python
from omni_batch.config import Job, Stage
from omni_batch.errors import JobError
from omni_batch.export.prompts import StoredPrompts
from omni_batch.export.selection import Candidate
from omni_batch.media.identity import mime_type
from omni_batch.records import Media, Prompt

Json = dict[str, Any]

_ANSWER = ("generation", "reasoning", "answers", "tool_calls")
_MEDIA_KEYS = {"image": "images", "audio": "audios", "video": "videos"}


class Examples:
    def __init__(self, job: Job, number: int, key: str, schema: pa.Schema, record: Mapping[str, Any]) -> None:
        """`schema` is the output's, and `record` its stored plan."""
        stage, prefix = job.stages[number], job.branching(number).prefix
        self._key, self._media_root = key, record.get("media_root") or ""
        if (
            not stage.kind.generates
            or stage.prompt.transcribes
            or stage.prompt.token_ids
            or stage.prompt.embeds
        ):
            raise JobError(f"{key}: the stage must generate answers to a conversation or a text.")
        try:
            self._prompts = StoredPrompts(job, number, schema, record)
        except JobError as error:
            raise JobError(f"{key}: {error} `as: rows` needs no prompts.") from None
        self._own = {name: prefix + name for name in _ANSWER if prefix + name in schema.names}
        self._repeats = any(map(_may_multiply, job.stages[number + 1 :]))
        self.columns = [*self._own.values(), *self._prompts.columns]

    def conversations(
        self, table: pa.Table, groups: list[list[Candidate]], only_best: bool
    ) -> Iterator[Json]:
        for group in self._answered(table, groups):
            seen = set()
            for _, prompt, answer in group[: 1 if only_best else None]:
                asked, reply, extras = self._parts(prompt, answer)
                example = (
                    {"messages": asked + reply} if prompt.messages else {"prompt": asked, "completion": reply}
                )
                if self._repeats:  # a later stage gave each answer several rows
                    if (key := repr((example, extras))) in seen:
                        continue
                    seen.add(key)
                yield example | extras

    def preferences(self, table: pa.Table, groups: list[list[Candidate]]) -> Iterator[Json]:
        for group in self._answered(table, groups):
            (top, prompt, best), *others = group
            asked, chosen, extras = self._parts(prompt, best)
            for rank, other, answer in reversed(others):
                same, rejected, _ = self._parts(other, answer)
                if rank < top and same == asked and other.media == prompt.media and rejected != chosen:
                    yield {"prompt": asked, "chosen": chosen, "rejected": rejected} | extras
                    break

    def _answered(
        self, table: pa.Table, groups: list[list[Candidate]]
    ) -> Iterator[list[tuple[Any, Prompt, Json]]]:
        taken = table.take(pa.array([each.place for group in groups for each in group], pa.int64()))
        prompts = iter(self._prompts(taken))
        answers = zip(*(to_python(taken[name]) for name in self._own.values()), strict=True)
        for group in groups:
            found = [
                (each.rank, next(prompts), dict(zip(self._own, next(answers), strict=True))) for each in group
            ]
            if found := [each for each in found if each[2]["generation"] is not None]:
                yield [(rank, self._checked(prompt), answer) for rank, prompt, answer in found]

    def _checked(self, prompt: Prompt | None) -> Prompt:
        if prompt:
            return prompt
        raise JobError(
            f"{self._key}: a prompt that was built again is not the one that was answered. Its template file "
            "or prompt.function has changed, or does not give the same result twice. A prompt that holds a "
            "credential is not stored, and needs the job's `export` key. The answers are safe in data/."
        )

    def _parts(self, prompt: Prompt, answer: Json) -> tuple[Any, Any, Json]:
        """The prompt and the answer, both as text or both as turns, and the example's other keys."""
        extras: Json = {"tools": prompt.tools} if prompt.tools else {}
        for media in prompt.media:
            extras.setdefault(_MEDIA_KEYS[media.modality], []).append(self._reference(media))
        if prompt.messages is None:
            return prompt.text, answer["generation"], extras
        earlier = iter(answer.get("answers") or ())
        turns = [
            turn | {"content": next(earlier)} if turn["content"] is None else turn for turn in prompt.messages
        ]
        reply = {"role": "assistant", "content": answer["generation"]}
        reply |= {"reasoning_content": answer["reasoning"]} if answer.get("reasoning") else {}
        reply |= {"tool_calls": answer["tool_calls"]} if answer.get("tool_calls") else {}
        *asked, reply = map(_in_parts, [*turns, reply]) if prompt.media else [*turns, reply]
        return asked, [reply], extras

    def _reference(self, media: Media) -> str:
        if media.location:
            return (
                media.location
                if "://" in media.location
                else posixpath.join(self._media_root, media.location)
            )
        if not isinstance(media.content, bytes):
            raise JobError(f"{self._key}: JSON cannot hold the {media.modality} arrays of these prompts.")
        return f"data:{mime_type(media)};base64,{base64.b64encode(media.content).decode()}"


def _may_multiply(stage: Stage) -> bool:
    rows_may_set_n = stage.prompt.per_row.sampling or stage.prompt.request or stage.prompt.messages
    return bool(stage.split or stage.sampling.get("n", 1) != 1 or rows_may_set_n)


def _in_parts(turn: Json) -> Json:
    return (
        turn | {"content": [{"type": "text", "text": turn["content"]}]}
        if isinstance(turn["content"], str)
        else turn
    )
