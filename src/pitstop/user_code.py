"""Loads the functions that a config names as `file.py:function` or `module:function`.

A file is imported as a submodule of this module, under a name that spells its path. So another process, such as a
worker of a `spawn` pool, finds the file from the name alone, and two files called `rewards.py` do not collide. Each
folder on that path is a package, so that relative imports work.
"""

import importlib.util
import linecache
import math
import multiprocessing
import sys
import traceback
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from pitstop.errors import InputError

E = TypeVar("E", bound=Exception)
__path__: list[str] = []  # lets this module have submodules
_FILES = f"{__name__}."
_FOLDER = "%2F"  # ends the name of a folder, which may stand beside a file of the same name


def load_function(spec: str, kind: str) -> Callable[..., Any]:
    """Imports and returns the function. `kind` is what error messages call it, such as "reward"."""
    source, colon, name = spec.rpartition(":")
    if not colon:
        raise InputError(f"write the {kind} {spec!r} as file.py:function")
    if source.endswith(".py"):
        if not Path(source).is_file():
            raise InputError(f"the {kind} file {source} does not exist")
        _let_import_from(Path(source).absolute().parent)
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
    parts = Path(source.removesuffix(".py")).absolute().parts[1:]
    return _FILES + f"{_FOLDER}.".join(quote(part).replace(".", "%2E") for part in parts)


def _let_import_from(folder: Path) -> None:
    """Lets a file import those beside it by their names, and likewise the package that it is in."""
    above = next((each for each in (folder, *folder.parents) if not (each / "__init__.py").is_file()), folder)
    for each in map(str, (folder, above)):
        if each not in sys.path:
            sys.path.append(each)


def _imported(name: str) -> Any:
    """Returns a module, or a class in one. `pkgutil.resolve_name` would hide why a submodule cannot be imported."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        parent, _, attribute = name.rpartition(".")
        if parent and f"{name}.".startswith(f"{error.name}.") and hasattr(owner := _imported(parent), attribute):
            return getattr(owner, attribute)
        raise


def defer_packages(*names: str) -> None:
    """Lets this process import the modules of these installed packages without running their `__init__.py`.

    So can the workers of its `spawn` pools, which unpickle their parent's `_config` before any function.
    """
    _FINDER.deferred.update(names)
    multiprocessing.current_process()._config[__name__] = _FINDER  # type: ignore[attr-defined]


class _DeferredLoader(SourceFileLoader):
    """Runs a package's `__init__.py` only once something is asked for that is not one of its modules."""

    def exec_module(self, module: ModuleType) -> None:
        def attribute(name: str) -> Any:
            is_probe = name.startswith("__") and name not in ("__all__", "__version__")  # as `inspect` makes of all
            if is_probe or PathFinder.find_spec(name, module.__path__):
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            del module.__getattr__
            SourceFileLoader.exec_module(self, module)
            return getattr(module, name)

        if Path(self.path).is_file():
            vars(module)["__getattr__"] = attribute


class _Finder:
    """Tells Python's import system what the names of `_module_name` stand for, and defers packages."""

    def __init__(self) -> None:
        self.deferred: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return defer_packages, tuple(self.deferred)

    def find_spec(self, name: str, path: Sequence[str] | None, *_: object) -> ModuleSpec | None:
        if name in self.deferred:
            specs = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
            found = next(filter(None, specs), None)
            return (
                _package(name, Path(found.origin).parent) if found and found.origin and found.parent == name else None
            )
        if not name.startswith(_FILES):
            return None
        place = Path("/", *map(unquote, name.removeprefix(_FILES).split(".")))
        if name.endswith(_FOLDER):
            return _package(name, place)
        file = place.with_name(f"{place.name}.py")
        return importlib.util.spec_from_file_location(name, file) if file.is_file() else None


def _package(name: str, folder: Path) -> ModuleSpec | None:
    file = str(folder / "__init__.py")
    return importlib.util.spec_from_file_location(name, file, loader=_DeferredLoader(name, file))


_FINDER = _Finder()
sys.meta_path.insert(0, _FINDER)
