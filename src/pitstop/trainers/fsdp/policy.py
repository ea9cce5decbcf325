"""Logprobs from any transformers causal model, without ever holding the logits of a whole micro-batch."""

import dataclasses
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from pitstop.errors import InputError

CHUNK_LOGITS = 1 << 27  # 512 MiB in float32


class Policy(nn.Module):
    """Runs the decoder once, and the head only on positions that predict a sampled token, a chunk at a time.

    Models cap or scale their logits each in its own way, inside `forward`. So the head is run by calling the model
    again with its decoder standing aside, and needs no table of architectures.
    """

    def __init__(self, model: Any, temperature: float, chunk_logits: int = CHUNK_LOGITS) -> None:
        super().__init__()
        if model.get_decoder() is model:
            raise InputError(f"cannot tell the decoder of {type(model).__name__} from its head")
        self.model = model
        self._temperature = temperature
        self._chunk = max(1, chunk_logits // model.config.get_text_config().vocab_size)

    def forward(self, inputs: torch.Tensor, predicts: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """The logprob, after temperature, of each target. Shapes are as in MicroBatch."""
        decoded = self._decode(inputs)
        hidden = decoded.last_hidden_state[predicts]
        if len(targets) <= self._chunk:
            return self._logprobs(decoded, hidden, targets)
        chunks = zip(hidden.split(self._chunk), targets.split(self._chunk), strict=True)
        return torch.cat([checkpoint(self._logprobs, decoded, *chunk, use_reentrant=False) for chunk in chunks])

    def _decode(self, inputs: torch.Tensor) -> Any:
        captured = []

        def capture(_module: nn.Module, _arguments: Any, output: Any) -> Any:
            captured.append(output)
            return dataclasses.replace(output, last_hidden_state=output.last_hidden_state[:, :0])

        with self.model.get_decoder().register_forward_hook(capture):
            self.model(inputs, use_cache=False)
        return captured[0]

    def _logprobs(self, decoded: Any, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        decoder = self.model.get_decoder()
        decoder.forward = lambda *_, **__: dataclasses.replace(decoded, last_hidden_state=hidden[None])
        try:
            logits = self.model(targets.new_zeros(1, 1), use_cache=False).logits[0]
        finally:
            del decoder.forward
        return -nn.functional.cross_entropy(logits.float() / self._temperature, targets, reduction="none")
