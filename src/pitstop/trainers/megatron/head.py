"""Computes logprobs and values from the last hidden states, never holding a whole micro-batch's logits."""

from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from torch.utils.checkpoint import checkpoint

from pitstop.trainers.micro_batch import MicroBatch

CHUNK_LOGITS = 1 << 27  # 512 MiB in float32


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
        **_: Any,
    ) -> torch.Tensor:
        """Returns the logprob, after temperature, of each of the micro-batch's targets."""
        width = output_layer.output_size_per_partition
        first = parallel_state.get_tensor_model_parallel_rank() * width
        padding = torch.arange(first, first + width, device=hidden_states.device) >= self._vocabulary

        def logprobs(hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            logits, _ = output_layer(hidden[:, None], weight=output_weight)
            tempered = (logits.float() / context.temperature).masked_fill_(padding, -torch.inf)
            return -tensor_parallel.vocab_parallel_cross_entropy(tempered, targets[:, None])[:, 0]

        hidden, chunk = _predictors(hidden_states, context), max(1, self._chunk_logits // width)
        if len(hidden) <= chunk:
            return logprobs(hidden, context.targets)
        chunks = zip(hidden.split(chunk), context.targets.split(chunk), strict=True)
        return torch.cat([checkpoint(logprobs, *parts, use_reentrant=False) for parts in chunks])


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
