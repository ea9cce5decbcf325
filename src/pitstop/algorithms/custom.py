"""Wraps a user's own advantage or loss function, so that it stands where a built-in one does."""

import inspect
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from pitstop.algorithms.losses import Loss, LossInputs
from pitstop.algorithms.registry import Advantage, algorithm_of, is_own
from pitstop.config.schema import Config
from pitstop.errors import InputError
from pitstop.user_code import described, load_function

_TENSORS = ("logprobs", "old_logprobs", "sampling_logprobs", "reference_logprobs", "advantages")


def try_custom_functions(config: Config) -> None:
    """Calls the user's advantage and loss once each, so that a mistake shows before any process starts."""
    if is_own(config.algorithm.advantage):
        custom_advantage(config.algorithm.advantage)([float(sample % 2) for sample in range(config.rollout.samples)])
    if is_own(config.algorithm.loss):
        logprobs = torch.tensor([-0.5, -1.0, -2.0])
        reference = logprobs if config.algorithm.kl > 0 or algorithm_of(config).teacher else None
        inputs = LossInputs(logprobs.clone().requires_grad_(), logprobs, logprobs, reference, torch.ones(3), [3])
        custom_loss(config.algorithm.loss)(inputs, 0, 0)


def custom_advantage(spec: str) -> Advantage:
    """Loads the user's advantage, and checks on each call that it returns a finite number for each reward."""
    function, label = load_function(spec, "advantage"), f"the advantage {Path(spec).name}"

    def advantage(rewards: Sequence[float]) -> list[float]:
        result = _called(function, label, list(rewards))
        try:
            values = [float(value) for value in result]
        except (TypeError, ValueError):
            values = []
        if len(values) != len(rewards) or not all(map(math.isfinite, values)):
            raise InputError(f"{label} returned {result!r:.80}, not a finite number for each of {list(rewards)!r:.80}")
        return values

    return advantage


def custom_loss(given: str | Callable[..., Any]) -> Loss:
    """Loads the user's loss. It is called on one sequence at a time, so it cannot depend on how a batch is cut."""
    if isinstance(given, str):
        function, label = load_function(given, "loss"), f"the loss {Path(given).name}"
    else:
        function, label = given, f"the loss {getattr(given, '__name__', type(given).__name__)}"
    signature = inspect.signature(function)

    def of_sequence(tensors: dict[str, torch.Tensor]) -> torch.Tensor:
        result = _called(function, label, **tensors)
        if not (torch.is_tensor(result) and result.shape == tensors["logprobs"].shape and result.requires_grad):
            raise InputError(
                f"{label} returned {result!r:.80}; it must return a tensor that is computed from logprobs, "
                "with a value for each token"
            )
        return result

    def loss(inputs: LossInputs, low: float, high: float) -> torch.Tensor:
        names = _declared(signature, label, has_reference=inputs.reference_logprobs is not None)
        sequences = zip(*(getattr(inputs, name).split(inputs.lengths) for name in names), strict=True)
        return torch.cat([of_sequence(dict(zip(names, tensors, strict=True))) for tensors in sequences])

    return loss


def _declared(signature: inspect.Signature, label: str, has_reference: bool) -> list[str]:
    """Returns the names of the tensors that a loss takes."""
    offered = [name for name in _TENSORS if has_reference or name != "reference_logprobs"]
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    names = [name for name in offered if takes_all or name in signature.parameters]
    try:
        signature.bind(**dict.fromkeys(names))
    except TypeError as error:
        hint = "" if has_reference else ", and reference_logprobs if algorithm.kl is set"
        raise InputError(f"{label} cannot be called ({error}); it can take {', '.join(offered)}{hint}") from None
    if "logprobs" not in names:
        raise InputError(f"{label} does not take logprobs, so it would have no gradient")
    return names


def _called(function: Callable[..., Any], label: str, *arguments: Any, **named: Any) -> Any:
    try:
        return function(*arguments, **named)
    except Exception as error:
        raise InputError(f"{label} raised {described(error, function)}") from None
