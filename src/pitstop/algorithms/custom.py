"""Wraps a user's own advantage or loss function, so that it stands where a built-in one does."""

import inspect
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from pitstop.algorithms.losses import Tokens
from pitstop.algorithms.registry import Advantage, Loss, algorithm_of
from pitstop.config.schema import Config
from pitstop.errors import InputError
from pitstop.user_code import described, load_function

_TENSORS = ("logprobs", "old_logprobs", "sampling_logprobs", "reference_logprobs", "advantages")


def try_custom_functions(config: Config) -> None:
    """Calls the user's advantage and loss once each, so that a mistake shows before any process starts."""
    if config.algorithm.advantage:
        custom_advantage(config.algorithm.advantage)([float(sample % 2) for sample in range(config.rollout.samples)])
    if config.algorithm.loss:
        logprobs = torch.tensor([-0.5, -1.0, -2.0])
        tokens = Tokens(logprobs.clone().requires_grad_(), logprobs, logprobs, logprobs, torch.ones(3), [3])
        custom_loss(config.algorithm.loss, config)(tokens, 0, 0)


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


def custom_loss(spec: str, config: Config) -> Loss:
    """Loads the user's loss. It is called on one sequence at a time, so it cannot depend on how a batch is cut."""
    function, label = load_function(spec, "loss"), f"the loss {Path(spec).name}"
    has_reference = config.algorithm.kl > 0 or algorithm_of(config).teacher
    offered = [name for name in _TENSORS if has_reference or name != "reference_logprobs"]
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    names = [name for name in offered if takes_all or name in parameters]
    try:
        inspect.signature(function).bind(**dict.fromkeys(names))
    except TypeError as error:
        hint = "" if has_reference else ", and reference_logprobs if algorithm.kl is set"
        raise InputError(f"{label} cannot be called ({error}); it can take {', '.join(offered)}{hint}") from None

    def of_sequence(*tensors: torch.Tensor) -> torch.Tensor:
        result = _called(function, label, **dict(zip(names, tensors, strict=True)))
        if not (torch.is_tensor(result) and result.shape == tensors[0].shape and result.requires_grad):
            raise InputError(
                f"{label} returned {result!r:.80}; it must return a tensor that is computed from logprobs, "
                "with a value for each token"
            )
        return result

    def loss(tokens: Tokens, low: float, high: float) -> torch.Tensor:
        return torch.cat(list(map(of_sequence, *(getattr(tokens, name).split(tokens.lengths) for name in names))))

    if "logprobs" not in names:
        raise InputError(f"{label} does not take logprobs, so it would have no gradient")
    return loss


def _called(function: Callable[..., Any], label: str, *arguments: Any, **named: Any) -> Any:
    try:
        return function(*arguments, **named)
    except Exception as error:
        raise InputError(f"{label} raised {described(error, function)}") from None
