"""Computes logprobs and values from the last hidden states, never holding all logits in float32."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from torch.utils.checkpoint import checkpoint

from pitstop.trainers.compiled import CHUNK_LOGITS, FUSED_CHUNK_LOGITS, compiled
from pitstop.trainers.micro_batch import MicroBatch
from pitstop.trainers.softmax import entropy_parts, masked_parts, pooled_entropy, softmax_parts


class LogprobHead:
    """Runs the vocabulary-parallel head only where a sampled token is predicted, as GPTModel's `output_processor`."""

    def __init__(self, vocabulary: int, chunk_logits: int = CHUNK_LOGITS) -> None:
        self._vocabulary, self._chunk_logits = vocabulary, chunk_logits

    def __call__(
        self,
        *,
        hidden_states: torch.Tensor,  # [width / tp, rows, hidden]
        output_layer: Any,
        output_weight: torch.Tensor | None,
        context: MicroBatch,
        fused: bool = False,
        **_: Any,
    ) -> torch.Tensor:
        """Returns the logprob, after temperature, of each target, and beside it any entropy that the batch asks for.

        A `fused` softmax keeps the logits for the backward pass, unless layers are recomputed too.
        """
        width = output_layer.output_size_per_partition
        first = parallel_state.get_tensor_model_parallel_rank() * width
        columns = self._vocabulary - first

        def outputs(hidden: torch.Tensor, targets: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
            logits = output_layer(hidden[:, None], weight=output_weight)[0].squeeze(1)
            temperature, entropy = context.temperature, context.entropy
            if fused:
                picked, sums, entropies = self._softmax_parts(logits, targets - first, temperature, columns, entropy)
            if ids.numel():
                logprobs = _pooled_logprobs(*masked_parts(logits, targets - first, ids - first, temperature))
            elif fused:
                logprobs = _pooled_logprobs(picked, sums)
            else:
                padding = torch.arange(width, device=hidden.device) >= columns
                tempered = (logits.float() / temperature).masked_fill_(padding, -torch.inf)
                logprobs = -tensor_parallel.vocab_parallel_cross_entropy(tempered[:, None], targets[:, None])[:, 0]
            if entropy == "off":
                return logprobs
            if not fused:
                sums, entropies = entropy_parts(logits, context, columns)
            pooled = pooled_entropy(_by_rank(sums), _by_rank(entropies))
            return torch.stack([logprobs, pooled if entropy == "trained" else pooled.detach()], -1)

        hidden, fused = _predictors(hidden_states, context), fused and len(context.targets) > 1
        rows = max(1, (FUSED_CHUNK_LOGITS if fused else self._chunk_logits) // width)
        count = max(1, math.ceil(len(hidden) / rows))
        split = (each.tensor_split(count) for each in (hidden, context.targets, context.sampling_mask))
        *others, last = zip(*split, strict=True)
        keeps = fused and not context.recompute
        run = outputs if keeps else functools.partial(checkpoint, outputs, use_reentrant=False)
        return torch.cat([*(run(*chunk) for chunk in others), outputs(*last)])

    @functools.cached_property
    def _softmax_parts(self) -> Callable[..., Any]:
        return compiled(softmax_parts)


class ValueHead(torch.nn.Module):
    """Predicts values, as the `output_processor`. It starts at zero, and is the same on every tensor-parallel rank."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(hidden))

    def forward(self, *, hidden_states: torch.Tensor, context: MicroBatch, **_: Any) -> torch.Tensor:
        """Returns the value before each of the micro-batch's targets."""
        return _predictors(hidden_states, context).float() @ self.weight.float()


def _pooled_logprobs(picked: torch.Tensor, sums: torch.Tensor) -> torch.Tensor:
    return tensor_parallel.reduce_from_tensor_model_parallel_region(picked.clone()) - _by_rank(sums).logsumexp(-1)


def _by_rank(values: torch.Tensor) -> torch.Tensor:
    """Returns every tensor-parallel rank's values, as [rows, ranks]."""
    return tensor_parallel.gather_from_tensor_model_parallel_region(values[:, None])


def _predictors(hidden_states: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
    """Gathers the rows, of which sequence parallelism leaves each rank a stretch, and picks from them."""
    rows = tensor_parallel.gather_from_sequence_parallel_region(hidden_states, tensor_parallel_output_grad=False)
    return rows[: batch.inputs.shape[1]].transpose(0, 1).flatten(0, 1)[batch.predictors]
