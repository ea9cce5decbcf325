"""Refuses values that an engine's own server accepts, and then dies of or silently replaces."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

# Logits are divided or multiplied by these in float32, where a smaller or a larger one makes them infinite.
_FACTORS, _LEAST, _MOST = ("temperature", "repetition_penalty"), 1e-30, 1e30


def check_sampling(settings: Mapping[str, Any]) -> None:
    """Raises ValueError for a factor out of range. A value that is not a number is left for the server to refuse."""
    for name in _FACTORS:
        try:
            value = float(settings[name])  # the servers take a number in quotes too
        except (KeyError, TypeError, ValueError, OverflowError):
            continue
        if value != 0 and not _LEAST <= value <= _MOST:
            advice = "; 0 samples greedily" if name == "temperature" else ""
            raise ValueError(f"{name} is {value:g}, and must be from {_LEAST:g} to {_MOST:g}{advice}")


def check_some_token_is_left(settings: Mapping[str, Any], vocabulary: int, ends: Sequence[Any]) -> None:
    """Raises ValueError if `min_tokens` forbids every token that may be sampled. `ends` are the model's stop tokens."""
    with suppress(TypeError):  # the server says what is wrong with them
        if settings.get("min_tokens"):
            allowed = set(settings.get("allowed_token_ids") or range(vocabulary))
            if allowed <= {*(settings.get("stop_token_ids") or ()), *ends}:
                raise ValueError("min_tokens forbids stop tokens, and no other token is allowed")


def check_tokens(name: str, tokens: Sequence[Any], vocabulary: int) -> None:
    """Raises ValueError for a token outside the vocabulary."""
    for token in tokens:
        if not isinstance(token, int) or not 0 <= token < vocabulary:
            raise ValueError(f"{name} has the token {token!r:.40}; the model's are 0 to {vocabulary - 1}")
