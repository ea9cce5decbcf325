"""Defines what a trainer minimises, and its learning rate over a run.

The micro-batches' shares of the loss add up to the same gradient however a batch is cut.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Literal

import torch
from torch import Tensor

from pitstop.algorithms import losses
from pitstop.algorithms.custom import custom_loss
from pitstop.algorithms.registry import algorithm_of
from pitstop.config.schema import Average, Config
from pitstop.protocols import Example

_STALE_CAP = 2.0  # the default importance cap of a run with staleness


def lr_factor(step: int, steps: int, warmup_steps: int, schedule: Literal["constant", "linear", "cosine"]) -> float:
    """Returns the factor on the learning rate at a step, which is counted from 1.

    A decay heads for zero one step past the end, so that no step is wasted.
    """
    if step <= warmup_steps:
        return step / warmup_steps
    done = (step - warmup_steps - 1) / (steps - warmup_steps)
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[schedule]


def token_weights(lengths: Sequence[int], average: Average, max_tokens: int) -> list[float]:
    """Returns the weight of a token of each episode in an update. `lengths` count the episodes' sampled tokens."""
    episodes = len(lengths)
    if average == "sequences":
        return [1 / (episodes * length) for length in lengths]
    divisors = {"tokens": sum(lengths), "constant": episodes * max_tokens, "sum": episodes}
    return [1 / divisors[average] for _ in lengths]


class Objective:
    """Computes a micro-batch's share of the configured loss, for the policy or for the value model."""

    def __init__(self, config: Config) -> None:
        settings, self._algorithm = config.algorithm, algorithm_of(config)
        self._loss = custom_loss(settings.loss, config) if settings.loss else self._algorithm.loss
        self._kl = 0 if self._algorithm.kl_in_reward else settings.kl
        self._cap = settings.importance_cap or (_STALE_CAP if settings.max_staleness else None)
        # Whether a sequence whose advantages are all zero has a gradient.
        self.needs_all = bool(self._kl or settings.loss or self._algorithm.teacher)

    def policy(self, examples: Sequence[Example], logprobs: Tensor) -> Tensor:
        """Returns the weighted policy loss, with any importance correction and KL penalty."""
        if not examples:
            return logprobs.sum()
        old = _flat_tensor((example.old for example in examples), logprobs)
        reference = _flat_tensor((example.reference for example in examples), logprobs)
        tokens = losses.Tokens(
            logprobs=logprobs,
            old_logprobs=old if len(old) else logprobs.detach(),
            sampling_logprobs=_flat_tensor((example.trajectory.sampled_logprobs for example in examples), logprobs),
            reference_logprobs=reference if len(reference) else None,
            advantages=_flat_tensor((example.advantages for example in examples), logprobs),
            lengths=[len(example.advantages) for example in examples],
            episode_log_ratios=[example.log_ratio for example in examples],
        )
        loss = self._loss(tokens, self._algorithm.clip_low, self._algorithm.clip_high)
        if self._cap:
            loss = loss * losses.importance(tokens, self._cap)
        if self._kl:
            loss = loss + self._kl * losses.kl(logprobs, reference)
        return _nan_unless_finite(_weighted(loss, examples), logprobs)

    def value(self, examples: Sequence[Example], values: Tensor) -> Tensor:
        """Returns the value model's weighted squared error."""
        returns = _flat_tensor((example.returns for example in examples), values)
        return _nan_unless_finite(_weighted(losses.value_error(values, returns), examples), values)


def _nan_unless_finite(loss: Tensor, outputs: Tensor) -> Tensor:
    """Makes the gradient NaN if the loss or an output is not finite. That reaches every rank, and so all skip it."""
    finite = loss.isfinite() & outputs.isfinite().all()
    return loss + outputs.sum() * torch.where(finite, 0.0, torch.nan)


def _weighted(loss: Tensor, examples: Sequence[Example]) -> Tensor:
    return (loss * _flat_tensor(([example.weight] * len(example.advantages) for example in examples), loss)).sum()


def _flat_tensor(lists: Iterable[Sequence[float]], like: Tensor) -> Tensor:
    return torch.tensor(list(itertools.chain.from_iterable(lists)), dtype=like.dtype, device=like.device)
