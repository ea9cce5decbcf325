"""Defines what `pitstop verify` asks a replica about its live weights, and what the replica answers."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import msgspec
import torch

from pitstop.refit.layout.boxes import Box
from pitstop.refit.ops.digest import Method

PROMPT_TOKENS = 256  # of each prompt that a server remembers
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_STRETCH = 1 << 20  # elements
_KEY = 0x1E3779B97F4A7C15


class Slice(msgspec.Struct, frozen=True, array_like=True):
    """Names a box of a checkpoint tensor, as a rank holds it and digests it."""

    name: str
    box: Box
    dtype: str
    method: Method


class Suspect(msgspec.Struct, frozen=True):
    """Gives the checkpoint's `row_sums` of a slice whose digest differs."""

    slice: Slice
    sums: list[int]


class Rows(msgspec.Struct, frozen=True):
    """Says how many rows of a suspect differ, and gives the first few."""

    slice: Slice
    count: int
    first: dict[int, bytes]  # by their number within the slice


class Inspect(msgspec.Struct, frozen=True, tag=True):
    """Asks for the digests of the places into which a checkpoint with these tensors would be loaded."""

    shapes: dict[str, tuple[int, ...]]
    dtypes: dict[str, str]
    suspects: list[Suspect] = []
    adapter: list[str] = []  # those among them that are the factors of a LoRA adapter


class RankReading(msgspec.Struct, frozen=True):
    """Holds what one rank has read of its weights."""

    digests: list[tuple[Slice, int]] = []
    transformed: list[str] = []  # the tensors to which the engine's loader does more than copy
    rows: list[Rows] = []
    derived: list[str] = []  # what the engine computes from its weights after loading, by its own names
    version: int | None = None  # of its last refit
    adapter_scale: float | None = None  # if it serves an adapter; it then reads nothing unless it is asked about one
    misfit: str | None = None  # why such a checkpoint could not be loaded
    doubt: str | None = None  # why the weights may lie otherwise than the loader leaves them


class Inspection(msgspec.Struct, frozen=True):
    """Describes a replica at one moment between two tokens."""

    ranks: list[RankReading] = []  # none while it is paused, or its weights are released or half replaced
    prompts: list[list[int]] = []  # how its latest distinct prompts began, which its prefix cache may hold
    takes_text: bool = False
    chat_template: str | None = None


@runtime_checkable
class Inspectable(Protocol):
    """Marks an engine whose live weights `pitstop verify` can read. It judges any other by its logprobs."""

    async def inspect(self, request: Inspect, timeout_s: float) -> Inspection:
        """Reads the weights of all ranks between the same two tokens. It changes no weight, cache or request.

        It raises NoRouteError if the server lacks Pitstop's plugin.
        """


def probe_start(first: int, second: int) -> list[int]:
    """Returns how a probe's prompt begins. Its third token marks it, so that no server remembers it as a client's."""
    return [first, second, (31 * first + 17 * second + 7) % 251]


def is_probe(prompt: Sequence[int]) -> bool:
    return len(prompt) > 2 and list(prompt[:3]) == probe_start(prompt[0], prompt[1])


def row_sums(data: torch.Tensor) -> list[int]:
    """Returns a checksum of the bits of each row, which runs along the last dimension. It is alike on every device.

    Each element has an odd factor of its own, so a change to one element always changes its row's sum.
    """
    if data.ndim > 2:
        return [total for matrix in data for total in row_sums(matrix)]
    rows = torch.atleast_2d(data).view(_INTEGERS[data.itemsize])
    factors = torch.arange(1, 2 * rows.shape[1], 2, device=data.device) * _KEY
    factors = factors ^ (factors >> 32 << 1)  # or opposite changes a few places apart would often cancel
    parts = rows.split(max(1, _STRETCH // rows.shape[1]))
    return torch.cat([(part.long() * factors).sum(-1) for part in parts]).tolist()
