"""Turns logits into tokens."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from pitstop.errors import InputError, WorkerError
from pitstop.messages import SamplingParams

_BLOCK = 128  # tokens; most vocabularies are a multiple of it
_BELOW_ONE = 1 - 2**-53
_MIN_TEMPERATURE, _MAX_TEMPERATURE = 1e-6, 1e6  # far inside what float32 can divide any logit by


def check_temperature(temperature: float) -> None:
    if temperature and not _MIN_TEMPERATURE <= temperature <= _MAX_TEMPERATURE:
        allowed = f"{_MIN_TEMPERATURE:g} to {_MAX_TEMPERATURE:g}"
        raise InputError(f"temperature is {temperature:g}; use 0 for greedy sampling, or {allowed}")


def not_finite(dtype: torch.dtype) -> WorkerError:
    cause = "; its activations may be too large for float16, so try bfloat16" if dtype == torch.float16 else ""
    return WorkerError(f"the model's logits are not finite{cause}")


def sample(
    logits: torch.Tensor,  # [rows, vocabulary]
    settings: Sequence[SamplingParams],
    draws: Sequence[float],
) -> tuple[list[int], list[float], dict[int, np.ndarray]]:
    """Returns each row's token, its logprob after temperature, top-k and top-p, and by row any sampling masks.

    Each row brings its own uniform draw from [0, 1), so its token does not depend on the rest of the batch.
    """
    temperatures = [params.temperature for params in settings]
    # Not blocking, so that on a GPU all of this is queued while the model is still running.
    given = torch.tensor([temperatures, draws], dtype=torch.float64).to(logits.device, non_blocking=True)
    temperature, draw = given[0, :, None].float(), given[1, :, None]
    rows, vocabulary = logits.shape
    scaled = logits if set(temperatures) <= {0, 1} else logits / temperature.where(temperature > 0, 1)
    probs = scaled.softmax(-1, dtype=torch.float32)
    wanted = []
    for (top_k, top_p, returns_mask), alike in _truncations(settings).items():
        index = torch.tensor(alike).to(logits.device, non_blocking=True)
        kept, ids = _likeliest(probs[index], top_k, top_p)
        probs.index_fill_(0, index, 0)[index[:, None], ids] = kept
        if returns_mask:
            wanted.append((alike, ids.int().masked_fill_(kept == 0, -1)))
    # A running sum over the whole vocabulary is slow, so the draw picks a block, and what is left of it a token.
    blocks = (F.pad(probs, (0, -vocabulary % _BLOCK)) if vocabulary % _BLOCK else probs).view(rows, -1, _BLOCK)
    block, draw = _pick(blocks.sum(-1), draw)
    within, _ = _pick(blocks.take_along_dim(block[..., None], 1)[:, 0], draw)
    tokens = (block * _BLOCK + within).clamp(max=vocabulary - 1)
    if 0 in temperatures:
        tokens = tokens.where(temperature > 0, logits.argmax(-1, keepdim=True))
    logprobs = probs.gather(-1, tokens)[:, 0].log().tolist()
    if not all(map(math.isfinite, logprobs)):
        raise not_finite(logits.dtype)
    masks: dict[int, np.ndarray] = {}
    for alike, ids in wanted:
        masks |= {row: padded[padded >= 0] for row, padded in zip(alike, ids.cpu().numpy(), strict=True)}
    return tokens[:, 0].tolist(), logprobs, masks


def _truncations(settings: Sequence[SamplingParams]) -> dict[tuple[int | None, float, bool], list[int]]:
    """Returns the rows that have top-k or top-p, by those two and by whether they return their mask."""
    rows = defaultdict(list)
    for row, params in enumerate(settings):
        if params.truncates:
            rows[params.top_k, params.top_p, params.returns_mask].append(row)
    return rows


def _likeliest(probs: torch.Tensor, top_k: int | None, top_p: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the renormalised probabilities of each row's `top_k` tokens, in falling order, and their ids.

    Top-p is applied to what top-k leaves, as transformers does it. A token that it drops has the probability 0.
    """
    kept, ids = probs.topk(min(top_k or probs.shape[1], probs.shape[1]))
    if top_p < 1:
        ends = kept.cumsum(-1, dtype=torch.float64)
        kept = kept.masked_fill(ends - kept >= top_p * ends[:, -1:], 0)
    return kept / kept.sum(-1, keepdim=True), ids


def _pick(weights: torch.Tensor, draw: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the column in whose share of its row the draw falls, and how far into it, which is uniform again."""
    ends = weights.cumsum(-1, dtype=torch.float64)  # in float32 a sum near 1 would swallow the tail
    point = draw * ends[:, -1:]
    column = torch.searchsorted(ends, point, right=True).clamp(max=weights.shape[-1] - 1)
    share = weights.gather(-1, column)
    return column, (1 - (ends.gather(-1, column) - point) / share).clamp(0, _BELOW_ONE)
