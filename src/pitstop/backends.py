"""Finds an engine, a trainer or a launcher by its short name, or as `module:Class`."""

import pkgutil
from importlib.metadata import entry_points
from typing import Any, Literal

from pitstop.errors import InputError


def find_backend(kind: Literal["engine", "trainer", "launcher"], name: str) -> Any:
    known = entry_points(group=f"pitstop.{kind}s")
    if name in known.names:
        return known[name].load()
    if ":" not in name:
        raise InputError(f"unknown {kind} {name!r}; choose from {', '.join(sorted(known.names))}, or give module:Class")
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot load the {kind} {name}: {error}") from None
