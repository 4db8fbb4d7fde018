"""Telling whether a user's function has changed: a hash of its source and of the values that it uses."""

import dis
import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, NoneType
from typing import Any

from blake3 import blake3

from omni_batch.config.function import FunctionConfig
from omni_batch.errors import JobError
from omni_batch.functions.code import load
from omni_batch.functions.dependencies import definitions, user_file


@dataclass
class _Pinned:
    call: Callable[..., Any]
    digests: dict[str, Any]
    files: dict[str, str]  # the hash of each module of the user's that is imported again on arrival

    def __call__(self, row: Any) -> Any:
        return self.call(row)


def describe(config: FunctionConfig | None, key: str) -> dict[str, Any] | None:
    """What a resume compares."""
    if config is None:
        return None
    function = load(config, key)
    columns = [f"{field.name}: {field.type}" for field in config.fields]
    if not isinstance(function, _Pinned):
        return _digests(function) | {"columns": columns, "reads": config.reads}
    for file, digest in function.files.items():
        if _file_digest(file) != digest:
            raise JobError(
                f"{key}: it uses {file}, which is missing or was edited after the job was submitted."
            )
    return function.digests | {"columns": columns, "reads": config.reads}


def pinned(config: FunctionConfig) -> FunctionConfig:
    """Attach the function's hashes, for another process that lacks a script's or a notebook's source."""
    if isinstance(config.call, str):
        return config
    parts = list(_parts(config.call, set()))
    modules = {getattr(part, "__module__", "") for part in parts} | {
        name for name, _ in _defined(config.call)
    }
    files = filter(None, map(user_file, modules - {"__main__"}))
    function: Any = _Pinned(config.call, _digests(config.call), {file: _file_digest(file) for file in files})
    function.__module__, _, function.__qualname__ = config.name.partition(":")
    return config.model_copy(update={"call": function})


def _digests(function: Callable[..., Any]) -> dict[str, Any]:
    parts = list(_parts(function, set()))
    return {
        "source": _digest(part if isinstance(part, str) else _source(part) for part in parts),
        "dependencies": _digest(statement for _, statement in _defined(function)),
    }


def _digest(texts: Iterable[str]) -> str:
    return blake3("\n".join(texts).encode(errors="backslashreplace")).hexdigest(8)


def _file_digest(file: str) -> str:
    with suppress(OSError):
        return blake3(Path(file).read_bytes()).hexdigest(8)
    return ""


def _defined(value: Any) -> Iterator[tuple[str, str]]:
    while isinstance(value, partial | MethodType):
        value = value.func if isinstance(value, partial) else value.__func__
    value = inspect.unwrap(value)
    if isinstance(value, FunctionType):
        return definitions(value.__module__, _globals_read(value.__code__))
    return definitions(type(value).__module__, [type(value).__name__])


def _parts(value: Any, seen: set[int]) -> Iterator[str | FunctionType | type]:
    """A callable's definition, then the constants (as text) and its own module's functions that it uses."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, partial):
        yield from _parts(value.func, seen)
        yield repr([*map(_constant, value.args), {k: _constant(v) for k, v in value.keywords.items()}])
    elif isinstance(value, MethodType):
        yield from _parts(value.__func__, seen)
    elif not isinstance(value, FunctionType):
        yield value if isinstance(value, type) else type(value)
    else:
        yield value
        for used in _used_by(value):
            if isinstance(used, FunctionType) and used.__module__ == value.__module__:
                yield from _parts(used, seen)
            else:
                yield _constant(used)


def _used_by(function: FunctionType) -> Iterator[Any]:
    yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    yield getattr(function, "__wrapped__", None)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not yet assigned
            yield cell.cell_contents
    yield from map(function.__globals__.get, _globals_read(function.__code__))


def _source(definition: FunctionType | type) -> str:
    """The source, or else the bytecode: a lambda's source is its whole line, and a REPL keeps none."""
    with suppress(OSError, TypeError):
        if definition.__name__ != "<lambda>":
            return inspect.getsource(definition)
    return definition.__qualname__ if isinstance(definition, type) else _constant(definition.__code__)


def _constant(value: Any) -> str:
    """Empty for a mutable value, which may be a cache or a counter and differ in every run."""
    if isinstance(value, CodeType):
        return repr((value.co_code, value.co_names, list(map(_constant, value.co_consts))))
    if isinstance(value, tuple):
        return repr(list(map(_constant, value)))
    if isinstance(value, frozenset):
        return repr(sorted(map(_constant, value)))
    if isinstance(value, re.Pattern):
        return repr((value.pattern, value.flags))
    return repr(value) if isinstance(value, str | bytes | int | float | NoneType) else ""


def _globals_read(code: CodeType) -> Iterator[str]:
    """The names in order, with repeats. Stored hashes depend on both."""
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_read(constant)
