"""What an engine gives the front. All of it is called on the engine's one thread."""

from collections.abc import Iterator, Sequence
from typing import Protocol, Self

import torch

from pitstop.errors import InputError


class Batch(Protocol):
    """Contexts that advance together, one row each."""

    @property
    def logits(self) -> torch.Tensor:
        """[rows, vocabulary], of each row's next token."""

    def advance(self, tokens: Sequence[int]) -> None: ...

    def keep(self, rows: Sequence[int]) -> None:
        """Rows may repeat. Keeping none ends the batch."""

    def merge(self, other: Self) -> None:
        """Appends the rows of `other`, which ends it."""


class Runner(Protocol):
    device: torch.device
    vocabulary: int
    context: int | None  # the most tokens that a row may have
    token_bytes: int  # of cache, on one device
    can_merge: bool

    def cache_tokens(self, rows: int, width: int) -> int:
        """Returns how many tokens of cache that many rows take, with their padding, if the longest has `width`."""

    def reserve(self, tokens: int) -> None:
        """Says that no batch will take more cache than that."""

    def prefill(self, contexts: Sequence[Sequence[int]]) -> Batch: ...

    def continuation_logits(self, prompt: list[int], rows: list[list[int]], chunk: int) -> Iterator[torch.Tensor]:
        """The logits that predict rows of one length after the prompt, in pieces [rows, up to `chunk`, vocabulary]."""


def check_tokens(runner: Runner, highest: int, length: int, what: str) -> None:
    if highest >= runner.vocabulary:
        raise InputError(f"token {highest} is outside the model's {runner.vocabulary} tokens")
    if runner.context and length > runner.context:
        raise InputError(f"the prompt and {what} come to {length} tokens; the model takes {runner.context}")


class ServedWeights(Protocol):
    """Those of all ranks of a replica. The methods are the Engine protocol's."""

    @property
    def whole(self) -> bool:
        """Whether the engine may generate."""

    def attach(self, address: str, replica: str, timeout_s: float) -> None: ...

    def commit(self, version: int) -> None: ...

    def release(self) -> None: ...

    def restore(self) -> None: ...
