"""Compares a server's logprobs with the checkpoint's own, computed here on the CPU. It is the weakest comparison."""

import functools
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from pitstop.diagnosis.checkpoint import Checkpoint
from pitstop.diagnosis.findings import Finding, Outcome
from pitstop.models.huggingface import context_of, load_model

_TOKENS = 256
_FLOAT32_LIMIT = 1e-3
_TIMES_ROUNDING = 3
_PASSAGE = (
    "The harbour pilot checked the tide table twice before the ferry left at 6:45. By noon the wind had turned, and "
    "the crew argued about whether to wait.\n\nQuestion: A tank holds 240 litres and loses 15 litres an hour. When is "
    "it a quarter full?\nAnswer: A quarter is 60 litres, so it must lose 180, which takes 180 / 15 = 12 hours.\n\n"
    "def median(values):\n    ordered = sorted(values)\n    middle = len(ordered) // 2\n    return ordered[middle]\n\n"
    "Le train de nuit arrive à Vienne vers huit heures. Photosynthesis turns light, water and carbon dioxide into "
    "sugar, and gives off oxygen. Dear Ms Okafor, thank you for your letter of 3 March; I am sorry to say that the "
    "parcel has still not arrived, and I would be grateful if you could ask the depot to look for it again."
)


class Reference(NamedTuple):
    """Holds a sequence, the checkpoint's logprobs of it in float32, and how far bfloat16 moves them on average."""

    tokens: list[int]
    logprobs: np.ndarray
    rounding: float

    def limit(self, dtype: str | None) -> float:
        """Returns the largest mean gap that rounding in a server of that dtype explains."""
        return _FLOAT32_LIMIT if dtype == "float32" else max(_FLOAT32_LIMIT, _TIMES_ROUNDING * self.rounding)


def sample_tokens(checkpoint: Checkpoint, context: int | None = None) -> list[int]:
    """Returns a passage of mixed text, or random tokens if the checkpoint has no tokenizer."""
    if checkpoint.tokenizer:
        tokens = [token for token in checkpoint.tokenizer.encode(_PASSAGE) if token < checkpoint.vocabulary]
    else:
        tokens = random.Random(0).choices(range(min(checkpoint.vocabulary, 30_000)), k=_TOKENS)
    return tokens[: min(_TOKENS, *(each - 1 for each in (context, context_of(checkpoint.config), 1 << 30) if each))]


@functools.lru_cache(1)
def reference_of(checkpoint: Checkpoint, tokens: tuple[int, ...]) -> Reference:
    """Runs the checkpoint twice. Its weights stay mapped from their files, and one layer at a time is cast."""
    model = load_model(str(checkpoint.folder), "auto").requires_grad_(False)
    exact, rounded = (_logprobs(model, tokens, dtype) for dtype in (torch.float32, torch.bfloat16))
    return Reference(list(tokens), exact, float(np.abs(exact - rounded).mean()))


def compare_logprobs(reference: Reference, served: np.ndarray, dtype: str | None) -> Finding:
    gap, limit = float(np.abs(served - reference.logprobs).mean()), reference.limit(dtype)
    measured = f"over {len(served)} tokens they are {gap:.2g} on average from the checkpoint's"
    if gap <= limit:
        return Finding(
            "logprobs",
            Outcome.SAME,
            f"{measured}, and rounding explains up to {limit:.2g}. That rules out another model, but not a few changed "
            "weights, a small change of the config, or another step of the same training",
        )
    return Finding(
        "logprobs",
        Outcome.DIFFERS,
        f"{measured}, and rounding explains only {limit:.2g}. It has other weights or another config, is quantised, or "
        "computes this model wrongly",
    )


def _logprobs(model: Any, tokens: tuple[int, ...], dtype: torch.dtype) -> np.ndarray:
    layers = list(_layers(model))
    in_layers = {parameter for layer in layers for parameter in layer.parameters()}
    stored = {parameter: parameter.data for parameter in model.parameters() if parameter.is_floating_point()}

    def cast(parameters: Any, to: torch.dtype | None) -> None:
        for parameter in stored.keys() & set(parameters):
            parameter.data = stored[parameter].to(to or stored[parameter].dtype)

    hooks = [layer.register_forward_pre_hook(lambda each, _: cast(each.parameters(), dtype)) for layer in layers]
    hooks += [layer.register_forward_hook(lambda each, *_: cast(each.parameters(), None)) for layer in layers]
    cast(stored.keys() - in_layers, dtype)
    with torch.no_grad():
        logits = model(torch.tensor([tokens]), use_cache=False).logits[0, :-1]
    cast(stored, None)
    for hook in hooks:
        hook.remove()
    return logits.float().log_softmax(-1).gather(-1, torch.tensor(tokens[1:])[:, None])[:, 0].numpy()


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else _layers(child)
