"""Loads the functions that a config names as `file.py:function` or `module:function`.

A file is imported as a submodule of this module, under a name that spells its path. So another process, such as a
worker of a `spawn` pool, finds the file from the name alone, and two files called `rewards.py` do not collide.
"""

import importlib.util
import linecache
import math
import sys
import traceback
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from pitstop.errors import InputError

E = TypeVar("E", bound=Exception)
__path__: list[str] = []  # lets this module have submodules
_FILES = f"{__name__}."


def load_function(spec: str, kind: str) -> Callable[..., Any]:
    """Imports and returns the function. `kind` is what error messages call it, such as "reward"."""
    source, colon, name = spec.rpartition(":")
    if not colon:
        raise InputError(f"write the {kind} {spec!r} as file.py:function")
    if source.endswith(".py") and not Path(source).is_file():
        raise InputError(f"the {kind} file {source} does not exist")
    try:
        module = _imported(_module_name(source))
    except (Exception, SystemExit) as error:
        raise InputError(f"importing {source} raised {described(error, source)}") from None
    if not callable(function := getattr(module, name, None)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise InputError(f"{source} has no function {name!r}; it has {', '.join(own) or 'none'}")
    return function


def described(error: BaseException, source: Any) -> str:
    """Returns the error and the last line that it passed through in `source`: a file, a module or a function."""
    module = _module_name(source) if isinstance(source, str) else getattr(source, "__module__", None) or ""
    at = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        name, file = frame.f_globals.get("__name__", ""), frame.f_code.co_filename
        is_ours = name.startswith("pitstop.") and not name.startswith(_FILES)
        if f"{module}.".startswith(f"{name}.") and not is_ours:  # the module, or a package that holds it
            at = f"\n  at {file}, line {line}: {linecache.getline(file, line).strip()}"
    return f"{type(error).__name__}: {error}{at}"


def with_traceback(ours: E, theirs: BaseException) -> E:
    """Adds the traceback of the user's error to ours, as a note, which can leave the process with it."""
    ours.add_note("".join(traceback.format_exception(theirs)).rstrip())
    return ours


def as_number(result: Any) -> float:
    """Returns the result as a float, or NaN if it is not a number."""
    try:
        return math.nan if isinstance(result, str | bytes) else float(result)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return math.nan


def _module_name(source: str) -> str:
    if not source.endswith(".py"):
        return source.replace(":", ".")
    return _FILES + quote(str(Path(source).absolute())).replace(".", "%2E")


def _imported(name: str) -> Any:
    """Returns a module, or a class in one. `pkgutil.resolve_name` would hide why a submodule cannot be imported."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        parent, _, attribute = name.rpartition(".")
        if parent and f"{name}.".startswith(f"{error.name}.") and hasattr(owner := _imported(parent), attribute):
            return getattr(owner, attribute)
        raise


class _FileFinder:
    """Tells Python's import system which file a name of `_module_name` stands for."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if not name.startswith(_FILES):
            return None
        path = Path(unquote(name.removeprefix(_FILES)))
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # so that it can import the files beside it
        return importlib.util.spec_from_file_location(name, path)


sys.meta_path.append(_FileFinder())
