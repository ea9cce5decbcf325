"""Loads the functions that a config names as `file.py:function` or `module:function`."""

import functools
import importlib.util
import math
import pkgutil
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from pitstop.errors import InputError


def load_function(spec: str, kind: str) -> Callable[..., Any]:
    """`kind` is what error messages call it, such as "reward"."""
    source, colon, name = spec.rpartition(":")
    if not colon:
        raise InputError(f"write the {kind} {spec!r} as file.py:function")
    if source.endswith(".py") and not Path(source).is_file():
        raise InputError(f"the {kind} file {source} does not exist")
    try:
        module = _import_file(source) if source.endswith(".py") else pkgutil.resolve_name(source)
    except (Exception, SystemExit) as error:
        raise InputError(f"importing {source} raised {described(error, source)}") from None
    if not callable(function := getattr(module, name, None)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise InputError(f"{source} has no function {name!r}; it has {', '.join(own) or 'none'}")
    return function


def described(error: BaseException, source: Any) -> str:
    """The error, and the last line that it passed through in `source`: the user's file, or a function of it."""
    file = source if isinstance(source, str) else getattr(getattr(source, "__code__", None), "co_filename", None)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    theirs = frames and not getattr(source, "__module__", "").startswith("pitstop.")
    at = f"\n  at {frames[-1].filename}, line {frames[-1].lineno}: {frames[-1].line}" if theirs else ""
    return f"{type(error).__name__}: {error}{at}"


def as_number(result: Any) -> float:
    """NaN for what is not one."""
    try:
        return math.nan if isinstance(result, str | bytes) else float(result)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return math.nan


@functools.cache
def _import_file(path: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"pitstop_user_{len(sys.modules)}", path)
    assert spec and spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    sys.path.append(str(Path(path).parent))  # so that it can import the files beside it
    spec.loader.exec_module(module)
    return module
