"""Finding a user's function."""

import importlib
import os
import sys
from collections.abc import Callable
from functools import reduce
from typing import Any

from omni_batch.config.function import FunctionConfig
from omni_batch.errors import JobError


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
