"""Computes logprobs and values with any transformers causal model, never holding all logits in float32."""

import dataclasses
import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from pitstop.errors import InputError
from pitstop.trainers.compiled import CHUNK_LOGITS, FUSED_CHUNK_LOGITS, compiled
from pitstop.trainers.fsdp.images import ImageReader
from pitstop.trainers.fsdp.prefix_sharing import arguments_for
from pitstop.trainers.micro_batch import MicroBatch
from pitstop.trainers.softmax import entropy_parts, masked_parts, softmax_parts


class Policy(nn.Module):
    """Runs the decoder once, and the head only on positions that predict a sampled token, a chunk at a time.

    Models cap or scale their logits each in its own way, inside `forward`. So the head is run by calling the model
    again with its decoder standing aside, and needs no table of architectures.
    """

    def __init__(
        self,
        model: Any,
        chunk_logits: int = CHUNK_LOGITS,
        fused_logits: int = FUSED_CHUNK_LOGITS,
        images: ImageReader | None = None,
    ) -> None:
        super().__init__()
        if model.get_decoder() is model:
            raise InputError(f"cannot tell the decoder of {type(model).__name__} from its head")
        self.model, self._images = model, images
        vocabulary = model.config.get_text_config().vocab_size
        self._chunk, self._fused_chunk = (max(1, logits // vocabulary) for logits in (chunk_logits, fused_logits))

    def forward(self, batch: MicroBatch, fused: bool = False) -> torch.Tensor:
        """Returns the logprob, after temperature, of each target, and beside it any entropy that the batch asks for."""
        if fused and len(batch.targets) > 1:
            return self._fused(batch)
        # Samples that start alike are predicted from the same places. Finding those waits for the device, which has
        # nothing to do yet.
        distinct = [predictors.unique(return_inverse=True) for predictors in batch.predictors.split(self._chunk)]
        decoded = self._decode(batch)
        states = decoded.last_hidden_state.flatten(0, 1)[torch.cat([places for places, _ in distinct])]

        def outputs(hidden: torch.Tensor, rows: torch.Tensor, targets: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
            logits = self._logits(decoded, hidden)
            if ids.numel():
                logprobs = torch.sub(*masked_parts(logits, targets, ids, batch.temperature, rows))
            else:
                logprobs = _TargetLogprobs.apply(logits, rows, targets, batch.temperature)
            if batch.entropy == "off":
                return logprobs
            _, entropies = entropy_parts(logits, batch)
            return torch.stack([logprobs, entropies[rows]], -1)

        hidden = states.split([len(places) for places, _ in distinct])
        of_targets = (each.split(self._chunk) for each in (batch.targets, batch.sampling_mask))
        *others, last = zip(hidden, [rows for _, rows in distinct], *of_targets, strict=True)
        # The backward pass starts with the last chunk, so that one's logits are kept.
        return torch.cat([*(checkpoint(outputs, *chunk, use_reentrant=False) for chunk in others), outputs(*last)])

    def _fused(self, batch: MicroBatch) -> torch.Tensor:
        """Does as `forward` does with a compiled softmax, and keeps the logits unless layers are recomputed too."""
        decoded, chunks = self._decode(batch), math.ceil(len(batch.targets) / self._fused_chunk)
        hidden = decoded.last_hidden_state.flatten(0, 1)[batch.predictors]

        def outputs(hidden: torch.Tensor, targets: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
            logits = self._logits(decoded, hidden)
            picked, sums, entropies = self._softmax_parts(logits, targets, batch.temperature, None, batch.entropy)
            if ids.numel():
                picked, sums = masked_parts(logits, targets, ids, batch.temperature)
            return picked - sums if entropies is None else torch.stack([picked - sums, entropies], -1)

        split = (each.tensor_split(chunks) for each in (hidden, batch.targets, batch.sampling_mask))
        *others, last = zip(*split, strict=True)
        run = partial(checkpoint, outputs, use_reentrant=False) if batch.recompute else outputs
        return torch.cat([*(run(*chunk) for chunk in others), outputs(*last)])

    @cached_property
    def _softmax_parts(self) -> Callable[..., tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]]:
        return compiled(softmax_parts)

    def _decode(self, batch: MicroBatch) -> Any:
        captured = []

        def capture(_module: nn.Module, _arguments: Any, output: Any) -> Any:
            captured.append(output)
            return dataclasses.replace(output, last_hidden_state=output.last_hidden_state[:, :0])

        with self.model.get_decoder().register_forward_hook(capture):
            _run(self.model, batch, self._images)
        return captured[0]

    def _logits(self, decoded: Any, hidden: torch.Tensor) -> torch.Tensor:
        decoder = self.model.get_decoder()
        decoder.forward = lambda *_, **__: dataclasses.replace(decoded, last_hidden_state=hidden[None])
        try:
            return self.model(hidden.new_zeros(1, 1, dtype=torch.long), use_cache=False).logits.squeeze(0)
        finally:
            del decoder.forward


class Critic(nn.Module):
    """Predicts values with the model's decoder, its tower if it reads images, and a new head, which starts at zero."""

    def __init__(self, model: Any, images: ImageReader | None = None) -> None:
        super().__init__()
        self.decoder, self._images = model.base_model if images else model.get_decoder(), images
        self.head = nn.Parameter(torch.zeros(model.get_output_embeddings().weight.shape[1]))

    def forward(self, batch: MicroBatch, fused: bool = False) -> torch.Tensor:
        """Returns the value before each target. Its head has nothing to fuse."""
        hidden = _run(self.decoder, batch, self._images).last_hidden_state.flatten(0, 1)[batch.predictors]
        return hidden.float() @ self.head.float()


class _TargetLogprobs(torch.autograd.Function):
    """Computes `log_softmax(logits / temperature)[rows, targets]`.

    Its gradient is made in the memory of the log-softmax. Autograd would fill three more tensors of that size.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        logits, rows, targets, ctx.temperature = arguments
        tempered = logits if ctx.temperature == 1 else logits.float() / ctx.temperature
        logprobs = tempered.log_softmax(-1, dtype=torch.float32)
        ctx.save_for_backward(logprobs, rows, targets)
        return logprobs[rows, targets]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        logprobs, rows, targets = ctx.saved_tensors
        gradient = gradient / ctx.temperature
        grad_rows = gradient.new_zeros(len(logprobs)).index_put_((rows,), gradient, accumulate=True)
        grad_logits = logprobs.exp_().mul_(-grad_rows[:, None]).index_put_((rows, targets), gradient, accumulate=True)
        return grad_logits, None, None, None


def _run(model: nn.Module, batch: MicroBatch, images: ImageReader | None) -> Any:
    arguments = (arguments_for(batch.layout) if batch.layout else {"input_ids": batch.inputs}) | {"use_cache": False}
    return images.run(model, batch, arguments) if images else model(**arguments)
