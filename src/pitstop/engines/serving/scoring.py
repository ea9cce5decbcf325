"""Computes the logprobs of given continuations. Distillation asks a teacher for them."""

from collections.abc import Callable

import numpy as np
import torch

from pitstop.engines.serving.model import Runner, check_tokens
from pitstop.engines.serving.sampling import not_finite
from pitstop.images import keyed
from pitstop.messages import ScoreRequest

CHUNK_LOGITS = 1 << 26  # 256 MiB in float32


@torch.inference_mode()
def score(
    runner: Runner, request: ScoreRequest, max_tokens: int, on_pass: Callable[[], object] = lambda: None
) -> list[np.ndarray]:
    """Returns each continuation's logprobs. It takes as many at a time as fit `max_tokens`, and at least one.

    A request shares its passes with no other, so its answer does not depend on what else the server is doing.
    `on_pass` is called after each pass.
    """
    prompt, continuations = request.prompt.tolist(), [tokens.tolist() for tokens in request.continuations]
    max_logits = max(1, CHUNK_LOGITS // runner.vocabulary)
    longest = len(prompt) + max(map(len, continuations))
    check_tokens(runner, max(map(max, [prompt, *continuations])), longest, "a continuation")
    count = max(1, min(max_logits, max_tokens // longest))
    batches = (continuations[start : start + count] for start in range(0, len(continuations), count))
    return [scores for batch in batches for scores in _score(runner, request, batch, max_logits // len(batch), on_pass)]


def _score(
    runner: Runner, request: ScoreRequest, continuations: list[list[int]], chunk: int, on_pass: Callable[[], object]
) -> list[np.ndarray]:
    width = max(map(len, continuations))
    rows = [tokens + [0] * (width - len(tokens)) for tokens in continuations]  # no token sees the padding after it
    targets, parts = torch.tensor(rows, device=runner.device), []
    contexts, first = [keyed(np.append(request.prompt, row), request.images) for row in rows], len(request.prompt)
    prompt, inputs = contexts[0][:first].tolist(), [context[first:].tolist() for context in contexts]
    for logits in runner.continuation_logits(prompt, inputs, chunk):
        parts.append(logits.float().log_softmax(-1).gather(-1, targets[:, : logits.shape[1], None])[..., 0])
        targets = targets[:, logits.shape[1] :]
        on_pass()
    scores = [row[: len(tokens)] for row, tokens in zip(torch.cat(parts, 1).cpu(), continuations, strict=True)]
    if not all(row.isfinite().all() for row in scores):
        raise not_finite(logits.dtype)
    return [row.numpy() for row in scores]
