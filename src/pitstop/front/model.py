"""What an engine gives the front. All of it is called on the engine's one thread."""

from collections.abc import Sequence
from typing import Protocol, Self

import torch


class Batch(Protocol):
    """Contexts that advance together, one row each."""

    @property
    def logits(self) -> torch.Tensor:
        """[rows, vocabulary], of each row's next token."""

    def advance(self, tokens: Sequence[int]) -> None: ...

    def keep(self, rows: Sequence[int]) -> None:
        """Rows may repeat. Keeping none ends the batch."""

    def absorb(self, other: Self) -> None:
        """Appends the rows of `other`, which ends it."""


class Runner(Protocol):
    device: torch.device
    vocabulary: int
    context: int | None  # the most tokens that a row may have
    token_bytes: int  # of cache, on one device
    can_absorb: bool

    def prefill(self, contexts: Sequence[Sequence[int]]) -> Batch: ...


class ServedWeights(Protocol):
    """Those of all ranks of a replica. The methods are the Engine protocol's."""

    @property
    def whole(self) -> bool:
        """Whether the engine may generate."""

    def attach(self, address: str, replica: str, timeout_s: float) -> None: ...

    def commit(self, version: int) -> None: ...

    def release(self) -> None: ...

    def restore(self) -> None: ...
