"""Computes logprobs and values from the last hidden states, never holding all logits in float32."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from torch.utils.checkpoint import checkpoint

from pitstop.trainers.compiled import CHUNK_LOGITS, FUSED_CHUNK_LOGITS, compiled, softmax_parts
from pitstop.trainers.micro_batch import MicroBatch


class LogprobHead:
    """Runs the vocabulary-parallel head only where a sampled token is predicted, as GPTModel's `output_processor`."""

    def __init__(self, vocabulary: int, chunk_logits: int = CHUNK_LOGITS) -> None:
        self._vocabulary, self._chunk_logits = vocabulary, chunk_logits

    def __call__(
        self,
        *,
        hidden_states: torch.Tensor,  # [width, rows, hidden]
        output_layer: Any,
        output_weight: torch.Tensor | None,
        context: MicroBatch,
        fused: bool = False,
        **_: Any,
    ) -> torch.Tensor:
        """Returns the logprob, after temperature, of each of the micro-batch's targets.

        A `fused` softmax keeps the logits for the backward pass, unless layers are recomputed too.
        """
        width = output_layer.output_size_per_partition
        first = parallel_state.get_tensor_model_parallel_rank() * width
        columns = self._vocabulary - first

        def logprobs(hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            logits, _ = output_layer(hidden[:, None], weight=output_weight)
            if fused:
                picked, sums = self._softmax_parts(logits.squeeze(1), targets - first, context.temperature, columns)
                sums = tensor_parallel.gather_from_tensor_model_parallel_region(sums[:, None])
                return tensor_parallel.reduce_from_tensor_model_parallel_region(picked.clone()) - sums.logsumexp(-1)
            padding = torch.arange(width, device=hidden.device) >= columns
            tempered = (logits.float() / context.temperature).masked_fill_(padding, -torch.inf)
            return -tensor_parallel.vocab_parallel_cross_entropy(tempered, targets[:, None])[:, 0]

        hidden, fused = _predictors(hidden_states, context), fused and len(context.targets) > 1
        rows = max(1, (FUSED_CHUNK_LOGITS if fused else self._chunk_logits) // width)
        count = max(1, math.ceil(len(hidden) / rows))
        *others, last = zip(hidden.tensor_split(count), context.targets.tensor_split(count), strict=True)
        keeps = fused and not context.recompute
        run = logprobs if keeps else functools.partial(checkpoint, logprobs, use_reentrant=False)
        return torch.cat([*(run(*chunk) for chunk in others), logprobs(*last)])

    @functools.cached_property
    def _softmax_parts(self) -> Callable[..., tuple[torch.Tensor, torch.Tensor]]:
        return compiled(softmax_parts)


class ValueHead(torch.nn.Module):
    """Predicts values, as the `output_processor`. It starts at zero, and is the same on every tensor-parallel rank."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(hidden))

    def forward(self, *, hidden_states: torch.Tensor, context: MicroBatch, **_: Any) -> torch.Tensor:
        """Returns the value before each of the micro-batch's targets."""
        return _predictors(hidden_states, context).float() @ self.weight.float()


def _predictors(hidden_states: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
    return hidden_states.transpose(0, 1).flatten(0, 1)[batch.predictors]
