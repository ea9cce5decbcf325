"""Turns a chunk of logits into what a head needs of their softmax, after temperature.

A rank may have only some columns of the vocabulary, so each function gives parts that ranks can combine. Targets and
ids count from the rank's first column, and any columns after the first `columns` are padding.
"""

from typing import Any

import torch
from torch import Tensor

from pitstop.trainers.compiled import CHUNK_LOGITS
from pitstop.trainers.micro_batch import Entropy, MicroBatch

_NEVER = -1e30  # a logit without probability; an infinite one would make NaN of a row that has no other
_NEGLIGIBLE = -80.0  # a logprob below which nothing counts; times its probability, -inf would be NaN
_STRIDE = 13  # between the rows that are measured; a prime, so that they fall on all positions of equal replies
_PIECES = 4  # of a chunk, so that an eager entropy needs no more memory than the logprobs do


def softmax_parts(
    logits: Tensor, targets: Tensor, temperature: float, columns: int | None = None, entropy: Entropy = "off"
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns each row's target logit and its logsumexp, whose difference is the logprob, and its entropy if asked.

    A target that has no column gives zero. Compiled, this reads half-precision logits, computes in float32, and writes
    nothing of their size but their gradient.
    """
    tempered = logits.float() / temperature
    picked = torch.where(torch.arange(logits.shape[1], device=logits.device) == targets[:, None], tempered, 0.0).sum(-1)
    tempered = _without_padding(tempered, columns)
    if entropy == "off":
        return picked, tempered.logsumexp(-1), None
    # Spelt out, so that the entropy takes no pass over the logits beside the two of the logsumexp.
    top = tempered.detach().amax(-1)
    shifted = (tempered - top[:, None]).clamp(min=_NEGLIGIBLE)
    weights = shifted.exp()
    total = weights.sum(-1)
    entropies = total.log() - (weights * shifted).sum(-1) / total
    return picked, top + total.log(), entropies if entropy == "trained" else entropies.detach()


def masked_parts(
    logits: Tensor, targets: Tensor, ids: Tensor, temperature: float, rows: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns each target's logit, and the logsumexp over its sampling mask. Their difference is the logprob.

    Each target has a row of `ids`, which is padded with negative numbers. With `rows`, targets share rows of logits.
    """
    width, rows = logits.shape[1], torch.arange(len(ids), device=ids.device) if rows is None else rows
    # Read once, so that the target's two gradients are added in float32.
    kept = logits.flatten().gather(0, (rows[:, None] * width + ids % width).flatten()).view(ids.shape)
    is_own, tempered = (ids >= 0) & (ids < width), kept.float() / temperature
    picked = torch.where(is_own & (ids == targets[:, None]), tempered, 0.0).sum(-1)
    return picked, torch.where(is_own, tempered, _NEVER).logsumexp(-1)


def entropy_parts(logits: Tensor, batch: MicroBatch, columns: int | None = None) -> tuple[Tensor, Tensor]:
    """Returns each row's logsumexp and its entropy, without compiled code.

    That takes passes of its own. So for the metric alone, a large micro-batch has NaN in all but a few rows.
    """
    if batch.entropy == "trained":
        return _Entropy.apply(logits, batch.temperature, columns)
    stride = _STRIDE if len(batch.targets) * logits.shape[1] >= CHUNK_LOGITS else 1
    sums, entropies = torch.full((2, len(logits)), torch.nan, device=logits.device)
    sums[::stride], entropies[::stride] = _Entropy.apply(logits.detach()[::stride], batch.temperature, columns)
    return sums, entropies


def pooled_entropy(sums: Tensor, entropies: Tensor) -> Tensor:
    """Returns each row's entropy from the logsumexp and the entropy of each rank's columns, as [rows, ranks]."""
    shares = sums.log_softmax(-1).clamp(min=_NEGLIGIBLE)
    return (shares.exp() * (entropies - shares)).sum(-1)


class _Entropy(torch.autograd.Function):
    """Computes the logsumexp and the entropy a few rows at a time, and keeps only the logits for the backward pass."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, temperature: float, columns: int | None) -> tuple[Tensor, Tensor]:
        sums, entropies = [], []
        for piece in logits.tensor_split(_PIECES):
            tempered = _tempered(piece, temperature, columns)
            probs = tempered.softmax(-1, dtype=torch.float32)
            sums.append(tempered.amax(-1) - probs.amax(-1).log())
            entropies.append(torch.special.entr(probs, out=probs).sum(-1))
        ctx.temperature, ctx.columns, joined = temperature, columns, torch.cat(entropies)
        ctx.save_for_backward(logits, joined)
        return torch.cat(sums), joined

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        logits, entropies = ctx.saved_tensors
        grad_logits = torch.empty_like(logits)
        of_rows = [entropies[:, None], *(gradient[:, None] / ctx.temperature for gradient in gradients)]
        pieces = (tensor.tensor_split(_PIECES) for tensor in (grad_logits, logits, *of_rows))
        for out, piece, entropy, grad_sums, grad_entropy in zip(*pieces, strict=True):
            logprobs = _tempered(piece, ctx.temperature, ctx.columns).log_softmax(-1, dtype=torch.float32)
            probs = logprobs.exp()
            out.copy_(logprobs.clamp_(min=_NEGLIGIBLE).add_(entropy).mul_(-grad_entropy).add_(grad_sums).mul_(probs))
        return grad_logits, None, None


def _tempered(logits: Tensor, temperature: float, columns: int | None) -> Tensor:
    tempered = logits if temperature == 1 else logits.float() / temperature
    return tempered if columns is None or columns >= logits.shape[1] else _without_padding(tempered.float(), columns)


def _without_padding(tempered: Tensor, columns: int | None) -> Tensor:
    if columns is None:
        return tempered
    return torch.where(torch.arange(tempered.shape[1], device=tempered.device) < columns, tempered, _NEVER)
