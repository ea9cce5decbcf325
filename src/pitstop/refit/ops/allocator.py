"""Reads and changes the settings that torch's GPU allocator takes from the environment."""

import os
from collections.abc import Mapping

ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # torch reads the first that is set
EXPANDABLE_SEGMENTS = "expandable_segments:True"


def allocator_settings(variables: Mapping[str, str]) -> str | None:
    return next((variables[name] for name in ALLOCATOR_VARIABLES if name in variables), None)


def has_expandable_segments(variables: Mapping[str, str]) -> bool:
    """Says whether either variable asks for them, because other libraries do not read them in torch's order."""
    return any(EXPANDABLE_SEGMENTS in _options(variables.get(name, "")) for name in ALLOCATOR_VARIABLES)


def drop_expandable_segments() -> None:
    """Turns them off for the processes that this one starts, and keeps the allocator's other settings."""
    for name in ALLOCATOR_VARIABLES:
        if name in os.environ:
            os.environ[name] = ",".join(each for each in _options(os.environ[name]) if each != EXPANDABLE_SEGMENTS)


def _options(settings: str) -> list[str]:
    return "".join(settings.split()).split(",")
