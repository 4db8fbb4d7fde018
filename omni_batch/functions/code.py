"""Finding a user's function, and telling whether it has changed."""

import dis
import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, reduce
from types import CodeType, FunctionType, MethodType, NoneType
from typing import Any

from blake3 import blake3

from omni_batch.config.function import FunctionConfig
from omni_batch.errors import JobError
from omni_batch.functions.dependencies import definitions


def load(config: FunctionConfig, key: str) -> Callable[..., Any]:
    if not isinstance(config.call, str):
        return config.call
    module, _, name = config.call.partition(":")
    if os.getcwd() not in sys.path:  # a console script does not put it there
        sys.path.insert(0, os.getcwd())
    if module not in sys.modules:
        importlib.invalidate_caches()
    try:
        function: Any = reduce(getattr, name.split("."), importlib.import_module(module))
    except (Exception, SystemExit) as error:  # importing runs the user's code
        cause = f"{type(error).__name__}: {error}"
        raise JobError(f"{key}: cannot import {config.call} from {os.getcwd()}: {cause}") from None
    if not callable(function):
        raise JobError(f"{key}: {config.call} is a {type(function).__name__}, not a function.")
    return function  # type: ignore[no-any-return]


def describe(config: FunctionConfig | None, key: str) -> dict[str, Any] | None:
    """What a resume compares."""
    if config is None:
        return None
    function = load(config, key)
    columns = [f"{field.name}: {field.type}" for field in config.fields]
    source, dependencies = _digest(_sources(function, set())), _digest(_dependencies(function))
    return {"source": source, "dependencies": dependencies, "columns": columns, "reads": config.reads}


def _digest(texts: Iterator[str]) -> str:
    return blake3("\n".join(texts).encode(errors="backslashreplace")).hexdigest(8)


def _dependencies(value: Any) -> Iterator[str]:
    while isinstance(value, partial | MethodType):
        value = value.func if isinstance(value, partial) else value.__func__
    value = inspect.unwrap(value)
    if isinstance(value, FunctionType):
        return definitions(value.__module__, _global_names(value.__code__))
    return definitions(type(value).__module__, [type(value).__name__])


def _sources(value: Any, seen: set[int]) -> Iterator[str]:
    """The source of a callable, then that of the constants and of its own module's functions that it uses."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, partial):
        yield from _sources(value.func, seen)
        yield repr([*map(_constant, value.args), {k: _constant(v) for k, v in value.keywords.items()}])
    elif isinstance(value, MethodType):
        yield from _sources(value.__func__, seen)
    elif not isinstance(value, FunctionType):
        yield _source(value if isinstance(value, type) else type(value)) or type(value).__qualname__
    else:
        # A lambda's source is its whole line, and a function typed at a prompt has none.
        yield (value.__name__ != "<lambda>" and _source(value)) or _compiled(value.__code__)
        for used in _used_by(value):
            if isinstance(used, FunctionType) and used.__module__ == value.__module__:
                yield from _sources(used, seen)
            else:
                yield _constant(used)


def _source(definition: Any) -> str | None:
    with suppress(OSError, TypeError):
        return inspect.getsource(definition)
    return None


def _compiled(code: CodeType) -> str:
    constants = [
        _compiled(each) if isinstance(each, CodeType) else _constant(each) for each in code.co_consts
    ]
    return repr((code.co_code, code.co_names, constants))


def _used_by(function: FunctionType) -> Iterator[Any]:
    yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    yield getattr(function, "__wrapped__", None)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not yet assigned
            yield cell.cell_contents
    yield from map(function.__globals__.get, _global_names(function.__code__))


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _constant(value: Any) -> str:
    """Empty for a mutable value, which may be a cache or a counter and differ in every run."""
    if isinstance(value, tuple):
        return repr(list(map(_constant, value)))
    if isinstance(value, frozenset):
        return repr(sorted(map(_constant, value)))
    if isinstance(value, re.Pattern):
        return repr((value.pattern, value.flags))
    return repr(value) if isinstance(value, str | bytes | int | float | NoneType) else ""
