"""Defines what an engine supplies to the server. Every method is called on the engine's one thread."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
import torch

from pitstop.errors import InputError
from pitstop.inspection import Inspect, RankReading


class Batch(Protocol):
    """Holds contexts that decode together, one row each."""

    @property
    def logits(self) -> torch.Tensor:
        """Returns the logits of each row's next token, as [rows, vocabulary]."""

    def advance(self, tokens: Sequence[int]) -> None: ...

    def keep(self, rows: Sequence[int], to_cache: Sequence[int] = ()) -> None:
        """Keeps only `rows`; keeping none ends the batch. Those in `to_cache` leave for the prefix cache, if any."""

    def join(self, contexts: Sequence[np.ndarray], sampled: Sequence[int] = ()) -> bool:
        """Does what `prefill` does, into further rows. Returns False if they need a batch of their own."""


class RoutedBatch(Batch, Protocol):
    """Is the batch of a runner that has `records_routing = True`."""

    def routing(self, row: int) -> torch.Tensor:
        """Returns the experts of each token that the row has read, as [tokens, layers, experts of each]."""


class Runner(Protocol):
    """Runs a model: it prefills contexts into batches, and says how much KV cache they take."""

    device: torch.device
    vocabulary: int
    context: int | None  # the most tokens that a row may have
    token_bytes: int  # of cache, on one device

    def cache_tokens(self, rows: int, width: int) -> int:
        """Returns how many tokens of cache that many rows take, with their padding, if the longest has `width`."""

    def reserve(self, tokens: int, budget: int) -> None:
        """Says that no batch will take more cache than `tokens`. Prefixes may have what a batch leaves of `budget`."""

    def cached(self, context: np.ndarray) -> int:
        """Returns how many of a context's tokens a prefill would take from the prefix cache."""

    def clear_prefixes(self) -> None:
        """Empties the prefix cache, which holds only for the weights that filled it."""

    def prefill(self, contexts: Sequence[np.ndarray], sampled: Sequence[int] = ()) -> Batch:
        """Starts a batch. `sampled` says how many tokens of each context follow its prompt, which others may share."""

    def continuation_logits(self, prompt: list[int], rows: list[list[int]], chunk: int) -> Iterator[torch.Tensor]:
        """Yields the logits that predict equally long rows after the prompt, as [rows, up to `chunk`, vocabulary]."""


def check_tokens(runner: Runner, highest: int, length: int, what: str) -> None:
    if highest >= runner.vocabulary:
        raise InputError(f"token {highest} is outside the model's {runner.vocabulary} tokens")
    if runner.context and length > runner.context:
        raise InputError(f"the prompt and {what} come to {length} tokens; the model takes {runner.context}")


class ServedWeights(Protocol):
    """Refits and releases the weights of all ranks of a replica. The methods are those of the `Engine` protocol."""

    @property
    def whole(self) -> bool:
        """Returns whether the weights are complete, so that the engine may generate."""

    def attach(self, address: str, replica: str, timeout_s: float) -> None: ...

    def commit(self, version: int) -> None: ...

    def inspect(self, request: Inspect) -> list[RankReading]: ...

    def release(self) -> None: ...

    def restore(self) -> None: ...
