"""What a trainer minimises. The micro-batches' shares add up to the same gradient however a batch is cut."""

import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from pitstop.algorithms import losses
from pitstop.algorithms.custom import own_loss
from pitstop.algorithms.registry import algorithm_of
from pitstop.config.schema import Average, Config
from pitstop.protocols import Example

_STALE_CAP = 2.0


def token_weights(lengths: Sequence[int], average: Average, max_tokens: int) -> list[float]:
    """What each token of each episode counts for, in an update on episodes with so many sampled tokens."""
    episodes, tokens = len(lengths), sum(lengths)
    divisors = {"tokens": tokens, "constant": episodes * max_tokens, "sum": episodes}
    return [1 / divisors.get(average, episodes * length) for length in lengths]


class Objective:
    def __init__(self, config: Config) -> None:
        settings, self._algorithm = config.algorithm, algorithm_of(config)
        self._loss = own_loss(settings.loss, config) if settings.loss else self._algorithm.loss
        self._kl = 0 if self._algorithm.kl_in_reward else settings.kl
        self._cap = settings.importance_cap or (_STALE_CAP if settings.max_staleness else None)
        # Whether a sequence whose advantages are all zero has a gradient.
        self.needs_all = bool(self._kl or settings.loss or self._algorithm.teacher)

    def policy(self, examples: Sequence[Example], logprobs: Tensor) -> Tensor:
        if not examples:
            return logprobs.sum()
        old = _joined((example.old for example in examples), logprobs)
        reference = _joined((example.reference for example in examples), logprobs)
        tokens = losses.Tokens(
            logprobs=logprobs,
            old_logprobs=old if len(old) else logprobs.detach(),
            sampling_logprobs=_joined((example.trajectory.sampled_logprobs for example in examples), logprobs),
            reference_logprobs=reference if len(reference) else None,
            advantages=_joined((example.advantages for example in examples), logprobs),
            lengths=[len(example.advantages) for example in examples],
            episode_log_ratios=[example.log_ratio for example in examples],
        )
        loss = self._loss(tokens, self._algorithm.clip_low, self._algorithm.clip_high)
        if self._cap:
            loss = loss * losses.importance(tokens, self._cap)
        if self._kl:
            loss = loss + self._kl * losses.kl(logprobs, reference)
        return _checked(_weighted(loss, examples), logprobs)

    def value(self, examples: Sequence[Example], values: Tensor) -> Tensor:
        returns = _joined((example.returns for example in examples), values)
        return _checked(_weighted(losses.value_error(values, returns), examples), values)


def _checked(loss: Tensor, outputs: Tensor) -> Tensor:
    """Makes the gradient NaN if the loss or an output is not finite. That reaches every rank, and so all skip it."""
    finite = loss.isfinite() & outputs.isfinite().all()
    return loss + outputs.sum() * torch.where(finite, 0.0, torch.nan)


def _weighted(loss: Tensor, examples: Sequence[Example]) -> Tensor:
    return (loss * _joined(([example.weight] * len(example.advantages) for example in examples), loss)).sum()


def _joined(lists: Iterable[Sequence[float]], like: Tensor) -> Tensor:
    return torch.tensor(list(itertools.chain.from_iterable(lists)), dtype=like.dtype, device=like.device)
