"""The four ways to split a cell. Each finds a cell's spans, and gives the piece at a span."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
from blake3 import blake3

from omni_batch.config import Job, Stage
from omni_batch.config.building import Split
from omni_batch.errors import JobError, RowError, RunError
from omni_batch.media.cells import media_in
from omni_batch.media.probe import Probe
from omni_batch.prompts.values import reader
from omni_batch.records import Excerpt, Media, ScratchFile

Span = tuple[float, float]

# A larger file is not sent to a render process with each of its pieces, but read there from a scratch file.
INLINE_BYTES = 4 << 20
CHARS_A_TOKEN = 6  # a first guess, a little above the usual
_SHORTEST_S = 0.001


class Splitter:
    def __init__(self, split: Split) -> None:
        self.split, self.column = split, split.column

    def open(self, cell: pa.Scalar) -> Any:
        """What the other methods take as `whole`. Raises RowError."""
        raise NotImplementedError

    def spans(self, whole: Any) -> Iterator[Span]:
        return self._even(len(whole))

    def piece(self, whole: Any, start: float, stop: float) -> pa.Array | list[Media]:
        """An array of one cell, or the media that a render process will decode."""
        raise NotImplementedError

    def _even(self, length: float) -> Iterator[Span]:
        number = float if self.split.by == "seconds" else int
        size, step, length, count = *map(number, (self.split.length, self.split.step, length)), 0
        while length and (not count or (count - 1) * step + size < length - _SHORTEST_S):
            yield count * step, min(count * step + size, length)
            count += 1


class Items(Splitter):
    def open(self, cell: pa.Scalar) -> pa.Array:
        return cell.values

    def piece(self, whole: pa.Array, start: float, stop: float) -> pa.Array:
        items = whole[int(start) : int(stop)]
        return items if self.split.length == 1 else pa.ListArray.from_arrays([0, len(items)], items)


class Tokens(Splitter):
    def __init__(self, split: Split, stage: Stage) -> None:
        super().__init__(split)
        self._stage = stage

    def open(self, cell: pa.Scalar) -> Any:
        self._type = cell.type
        return cell.as_py()

    def piece(self, whole: str, start: float, stop: float) -> pa.Array:
        return pa.array([whole[int(start) : int(stop)]], self._type)

    def spans(self, whole: str) -> Iterator[Span]:
        """Each piece is tokenized from its own start, as the model will see it. No huge text ever is."""
        size, step = int(self.split.length), int(self.split.step)
        start, window = 0, CHARS_A_TOKEN * (size + 8)
        while start < len(whole):
            (encoded,) = self._tokenizer.encode_batch(
                [whole[start : start + window]], add_special_tokens=False
            )
            # The window's last word may be cut, and so have other tokens.
            if len(encoded) < size + 8 and start + window < len(whole):
                window *= 2
                continue
            if len(encoded) <= size:
                yield start, len(whole)
                return
            offsets, words = encoded.offsets, encoded.word_ids
            length = _border(offsets, words, size)
            yield start, start + length
            start += min(_border(offsets, words, step), length)

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer  # transformers would import torch

        engine, model = self._stage.engine, self._stage.model
        name = engine.get("tokenizer") or model.name
        revision = engine.get("tokenizer_revision") or (model.revision if name == model.name else None)
        try:
            if not (file := Path(name, "tokenizer.json").expanduser()).parent.is_dir():
                from huggingface_hub import hf_hub_download

                options: dict[str, Any] = {
                    "token": engine.get("hf_token"),
                    "cache_dir": engine.get("download_dir"),
                }
                file = Path(hf_hub_download(name, file.name, revision=revision, **options))
            tokenizer = Tokenizer.from_file(str(file))
        except Exception as error:  # the hub's, or the parser's
            raise JobError(
                f"split.by: tokens needs the tokenizer.json of {name}, which cannot be read: {error}"
            ) from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer


def _border(offsets: list[tuple[int, int]], words: list[int], count: int) -> int:
    """The place in the text after `count` tokens or, where that loses few of them, before the word there."""
    for earlier in range(count, count * 3 // 4, -1):
        if words[earlier] != words[earlier - 1]:
            count = earlier
            break
    # Several tokens may share one character, and some tokenizers leave spaces out of every token.
    return min(offsets[count][0], offsets[count - 1][1]) or offsets[0][1] or 1


class Excerpts(Splitter):
    """Pages or seconds."""

    def __init__(self, split: Split, job: Job, fetch: Callable[[Media], Media]) -> None:
        super().__init__(split)
        self._fetch, self._probe = fetch, Probe(job.limits, job.run.stall_timeout_s)

    def open(self, cell: pa.Scalar) -> Media:
        items = media_in(
            reader(cell.type, arrays=True)(cell), "image" if self.split.by == "pages" else "audio"
        )
        if len(items) != 1 or items[0] is None:
            raise RowError("read", f"expected one file to split, found {len(list(filter(None, items)))}.")
        whole = self._fetch(items[0])
        size, file = whole.num_bytes, None
        if isinstance(whole.content, bytes) and size > INLINE_BYTES:
            file = _scratch_file(whole.content)
            whole = replace(whole, content=b"")
        whole = replace(whole, excerpt=Excerpt(0, 0, self.split.dpi, file, size))
        assert whole.excerpt is not None
        return replace(whole, excerpt=replace(whole.excerpt, stop=self._probe.length(whole)))

    def spans(self, whole: Media) -> Iterator[Span]:
        assert whole.excerpt is not None
        return self._even(whole.excerpt.stop)

    def piece(self, whole: Media, start: float, stop: float) -> list[Media]:
        if self.split.by == "seconds":
            return [_excerpt(whole, float(start), float(stop))]
        return [_excerpt(whole, page, page + 1) for page in range(int(start), int(stop))]


def _excerpt(whole: Media, start: float, stop: float) -> Media:
    assert whole.excerpt is not None
    share = int(whole.excerpt.num_bytes * (stop - start) / whole.excerpt.stop)
    digest = blake3(f"{whole.digest} {start} {stop} {whole.excerpt.dpi}".encode()).hexdigest()
    return replace(
        whole, digest=digest, excerpt=replace(whole.excerpt, start=start, stop=stop, num_bytes=share)
    )


def _scratch_file(content: bytes) -> ScratchFile:
    try:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        file.write(content)
        file.flush()
    except OSError as error:
        raise RunError(
            f"cannot write a scratch file in {tempfile.gettempdir()}, to split a large file: {error}. "
            "Free some space or set TMPDIR, and the same command resumes the job."
        ) from None
    return ScratchFile(file)


def splitter_for(job: Job, stage: Stage, fetch: Callable[[Media], Media]) -> Splitter:
    split = stage.split
    assert split is not None
    if split.cuts_media:
        return Excerpts(split, job, fetch)
    return Tokens(split, stage) if split.by == "tokens" else Items(split)
