"""Defines what a trainer minimises, and its learning rate over a run.

The micro-batches' shares of the loss add up to the same gradient however a batch is cut.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from pitstop.algorithms import losses
from pitstop.algorithms.custom import custom_loss
from pitstop.algorithms.registry import is_own
from pitstop.config.schema import Average, TrainerConfig
from pitstop.errors import InputError
from pitstop.messages import LossSpec
from pitstop.trajectory import Example


def lr_factor(step: int, steps: int, settings: TrainerConfig) -> float:
    """Returns the factor on the learning rate at a step, which is counted from 1.

    A decay heads for its floor one step past the end, so that no step is wasted.
    """
    warmup, start, floor = settings.warmup_steps, settings.warmup_from, settings.min_lr_ratio
    if step <= warmup:
        return step / warmup if start is None else start + (1 - start) * (step - 1) / warmup
    done = (step - warmup - 1) / (steps - warmup)
    left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[settings.schedule]
    return floor + (1 - floor) * left


def token_weights(lengths: Sequence[int], average: Average, max_tokens: int) -> list[float]:
    """Returns the weight of a token of each episode in an update. `lengths` count the episodes' tokens in the loss."""
    episodes = len(lengths)
    if average == "sequences":
        return [1 / (episodes * length) if length else 0.0 for length in lengths]
    divisors = {"tokens": sum(lengths), "constant": episodes * max_tokens, "sum": episodes}
    return [1 / divisors[average] if length else 0.0 for length in lengths]


def needs_all(spec: LossSpec) -> bool:
    """Says whether an example whose advantages are all zero can have a gradient, as it can in the user's own loss."""
    return bool(spec.entropy) or reads_reference(spec)


def reads_reference(spec: LossSpec) -> bool:
    """Says whether the loss may read the reference's logprobs. If it cannot, the trainer is not sent them."""
    return bool(spec.kl) or spec.name == "distill" or spec.name not in losses.LOSSES


def reads_sampling_logprobs(spec: LossSpec) -> bool:
    """Says whether the loss may read the engine's logprobs. If it cannot, the trainer is not sent them."""
    return bool(spec.importance_cap) or spec.kl_correction == "sampling" or spec.name not in losses.LOSSES


class Objective:
    """Computes some examples' share of a loss, for the policy or for the value model."""

    def __init__(self, spec: LossSpec, function: Callable[..., Any] | None = None) -> None:
        """Loads the loss that `spec` names, unless the user's own `function` takes its place."""
        self._spec, self._distills = spec, function is None and spec.name == "distill"
        if function is not None or is_own(spec.name):
            self._loss = custom_loss(spec.name if function is None else function)
        elif spec.name in losses.LOSSES:
            self._loss = losses.LOSSES[spec.name]
        else:
            raise InputError(
                f"unknown loss {spec.name!r}; choose from {', '.join(losses.LOSSES)}, or give file.py:function"
            )

    def policy(self, examples: Sequence[Example], logprobs: Tensor, entropies: Tensor | None = None) -> Tensor:
        """Returns the weighted policy loss, with any importance correction, KL penalty and entropy bonus."""
        if not examples:
            return logprobs.sum()
        spec, inputs = self._spec, self._inputs(examples, logprobs)
        loss = self._loss(inputs, spec.clip_low, spec.clip_high)
        if spec.dual_clip and spec.name in losses.DIVERGENCES:
            loss = losses.ratio_capped(loss, inputs, spec.dual_clip)
        elif spec.dual_clip:
            loss = losses.dual_clipped(loss, inputs.advantages, spec.dual_clip)
        if spec.importance_cap:
            loss = loss * losses.importance(inputs, spec.importance, spec.importance_cap, spec.importance_floor)
        if spec.kl and inputs.reference_logprobs is not None:
            weights = losses.kl_weights(inputs, spec.kl_correction)
            kl = losses.kl(logprobs, inputs.reference_logprobs, spec.kl_estimator, spec.kl_clamp, weights)
            loss = loss + spec.kl * kl
        if spec.entropy:
            if entropies is None:
                raise InputError("algorithm.entropy needs each token's entropy, which this trainer does not compute")
            loss = loss - spec.entropy * entropies
        return _nan_unless_finite(_weighted(loss, examples), logprobs)

    def clipped_tokens(self, example: Example, logprobs: np.ndarray) -> int:
        """Counts the tokens whose loss at these logprobs is changed by `clip_low` or `clip_high`."""
        if self._loss is losses.sapo:  # whose gate is soft
            return 0
        inputs = self._inputs([example], torch.tensor(logprobs))
        clipped = self._loss(inputs, self._spec.clip_low, self._spec.clip_high)
        return int(((clipped - self._loss(inputs, math.inf, math.inf)).abs() > 0).sum())

    def value(self, examples: Sequence[Example], values: Tensor) -> Tensor:
        """Returns the value model's weighted squared error."""
        if not examples:
            return values.sum()
        returns = _of_all([example.returns for example in examples], values)
        if returns is None:
            raise InputError("the value model learns from returns, which an example lacks")
        if not self._spec.value_clip:
            errors = losses.value_error(values, returns)
        elif (old := _of_all([example.values for example in examples], values)) is not None:
            errors = losses.clipped_value_error(values, returns, old, self._spec.value_clip)
        else:
            raise InputError("a clipped value loss needs the values before the first update, which an example lacks")
        return _nan_unless_finite(_weighted(errors, examples), values)

    def linearised(self, example: Example, logprobs: np.ndarray) -> Example:
        """Returns an example whose `linear` loss has the gradient that this loss has at these logprobs.

        So a loss that cannot travel to the trainer is differentiated where it is.
        """
        leaf = torch.tensor(logprobs, requires_grad=True)
        with torch.enable_grad():
            [gradient] = torch.autograd.grad(self.policy([replace(example, weight=1.0)], leaf), leaf)
        return Example(example.segments, example.weight, gradient.numpy())

    def _inputs(self, examples: Sequence[Example], logprobs: Tensor) -> losses.LossInputs:
        inputs = _inputs(examples, logprobs)
        if inputs.reference_logprobs is None and (self._spec.kl or self._distills):
            raise InputError("the loss needs the reference's or the teacher's logprobs, which an example lacks")
        return losses.taught(inputs, self._spec.kl_clamp) if self._distills else inputs


def _inputs(examples: Sequence[Example], logprobs: Tensor) -> losses.LossInputs:
    old = _of_all([example.old for example in examples], logprobs)
    return losses.LossInputs(
        logprobs=logprobs,
        old_logprobs=logprobs.detach() if old is None else old,
        sampling_logprobs=_tensor([example.logprobs for example in examples], logprobs),
        reference_logprobs=_of_all([example.reference for example in examples], logprobs),
        advantages=_tensor([np.broadcast_to(each.advantages, each.sampled_count) for each in examples], logprobs),
        lengths=[segment.sampled_count for example in examples for segment in example.segments],
        episode_log_ratios=[example.log_ratio for example in examples for _ in example.segments],
        episode_sampling_log_ratios=[example.sampling_log_ratio for example in examples for _ in example.segments],
    )


def _nan_unless_finite(loss: Tensor, outputs: Tensor) -> Tensor:
    """Makes the gradient NaN if the loss or an output is not finite. That reaches every rank, and so all skip it."""
    finite = loss.isfinite() & outputs.isfinite().all()
    return loss + outputs.sum() * torch.where(finite, 0.0, torch.nan)


def _weighted(loss: Tensor, examples: Sequence[Example]) -> Tensor:
    return (loss * _tensor([np.broadcast_to(each.weight, each.sampled_count) for each in examples], loss)).sum()


def _of_all(arrays: Sequence[np.ndarray | None], like: Tensor) -> Tensor | None:
    given = [array for array in arrays if array is not None]
    return _tensor(given, like) if len(given) == len(arrays) else None


def _tensor(arrays: Sequence[np.ndarray], like: Tensor) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays)).to(like.dtype).to(like.device)
