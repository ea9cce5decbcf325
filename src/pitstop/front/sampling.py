"""Turns logits into tokens."""

from collections.abc import Sequence

import torch

from pitstop.errors import WorkerError


def sample(
    logits: torch.Tensor,  # [rows, vocabulary]
    temperatures: Sequence[float],
    draws: Sequence[float],
) -> tuple[list[int], list[float]]:
    """A token for each row, and its logprob after temperature. Temperature 0 takes the likeliest token.

    Each row brings its own uniform draw from [0, 1), so its token does not depend on the rest of the batch.
    """
    temperature = torch.tensor(temperatures, device=logits.device)[:, None]
    logprobs = (logits.float() / temperature.where(temperature > 0, 1)).log_softmax(-1)
    # In float32 a sum near 1 would swallow the tail of a large vocabulary.
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
    thresholds = torch.tensor(draws, dtype=torch.float64, device=logits.device)[:, None] * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, thresholds, right=True).clamp(max=logits.shape[-1] - 1)
    if 0 in temperatures:
        tokens = tokens.where(temperature > 0, logprobs.argmax(-1, keepdim=True))
    chosen = logprobs.gather(-1, tokens)[:, 0]
    if not chosen.isfinite().all():
        raise WorkerError("the model's logits are not finite")
    return tokens[:, 0].tolist(), chosen.tolist()
