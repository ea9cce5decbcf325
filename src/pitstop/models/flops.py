"""Counts the floating-point operations (FLOPs) of a model's passes, and knows how many a GPU can do in a second.

A forward pass takes 2 FLOPs for each matrix weight and token, plus causal attention. The backward pass takes twice as
many, but only as many for a frozen weight. Work that is done again to save memory does not count, and nor does padding.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from pitstop.messages import LoraSpec
from pitstop.models.huggingface import (
    ACTIVE_EXPERTS,
    ALL_EXPERTS,
    first_count,
    head_size,
    in_experts,
    layer_configs,
    meta_model,
)

# Dense bfloat16 TFLOP/s with float32 accumulation, from NVIDIA's data sheets. The first name that matches counts.
_PEAK_TFLOPS = {
    "GB200": 2500,
    "B200": 2250,
    "GH200": 989,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "H800 PCIe": 756,
    "H800": 989,
    "H20": 148,
    "A100": 312,
    "A800": 312,
    "A40": 150,
    "A30": 165,
    "A10": 125,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "RTX A6000": 155,
    "RTX 5090": 210,
    "RTX 4090": 165,
    "RTX 3090": 71,
}
_PARTIAL_GPUS = re.compile(r"\b(MIG|GRID|Laptop)\b|\d [DT]")  # slices, and variants such as the 4090 D and the 3090 Ti
_ATTENTION_LAYERS = ("full_attention", "sliding_attention", "chunked_attention", "attention", "hybrid")


def peak_flops(device_name: str) -> float | None:
    """Returns the dense bfloat16 FLOPs a second of the GPU that CUDA gives this name, or None if they are not known."""
    if _PARTIAL_GPUS.search(device_name):
        return None
    return next((peak * 1e12 for name, peak in _PEAK_TFLOPS.items() if re.search(rf"\b{name}\b", device_name)), None)


@dataclass(frozen=True)
class ModelFlops:
    """Counts the FLOPs of one model on sequences of any length."""

    decoder: float  # matrix weights that each token meets; of an MoE, those of its active experts
    head: int
    adapters: int  # LoRA's weights; with any, all others are frozen
    attention: dict[int | None, int]  # by window: the forward FLOPs, over its layers, of one query with one key

    @classmethod
    def of(cls, config: Any, adapter: LoraSpec | None = None) -> Self:
        """Reads the shapes of a transformers config's model, which it builds without weights."""
        import torch

        model, text = meta_model(config), config.get_text_config()
        decoder, adapters = 0.0, 0
        if adapter:
            adapters = adapter.parameters - round(adapter.of_experts * (1 - _active_share(text)))
        for path, module in model.get_decoder().named_modules():
            if isinstance(module, torch.nn.Embedding):
                continue
            for name, weight in module.named_parameters(recurse=False):
                if weight.ndim > 1 and "bias" not in name:
                    decoder += weight.numel() * (_active_share(text) if in_experts(path) else 1)
        attention: Counter[int | None] = Counter()
        for window, flops in _attention_layers(text):
            attention[window] += flops
        return cls(decoder, model.get_output_embeddings().weight.numel(), adapters, dict(attention))

    def forward(self, lengths: Sequence[int], shared: Sequence[int] = (), targets: int | None = None) -> float:
        """Returns the FLOPs of a forward pass.

        Args:
            lengths: The tokens of each sequence.
            shared: For each sequence, how many of its leading tokens are not computed, because another has them.
            targets: How many tokens go through the head. By default, all that are computed do.
        """
        weights, adapters, attention = self._parts(lengths, shared, targets)
        return weights + adapters + attention

    def training(self, lengths: Sequence[int], shared: Sequence[int] = (), targets: int | None = None) -> float:
        """Returns the FLOPs of a forward and a backward pass. Its arguments are those of `forward`."""
        weights, adapters, attention = self._parts(lengths, shared, targets)
        return (2 if self.adapters else 3) * weights + 3 * (adapters + attention)

    def _parts(self, lengths: Sequence[int], shared: Sequence[int], targets: int | None) -> tuple[float, float, float]:
        tokens = sum(lengths) - sum(shared)
        attention = sum(
            flops * (_pairs(lengths, window) - _pairs(shared, window)) for window, flops in self.attention.items()
        )
        weights = self.decoder * tokens + self.head * (tokens if targets is None else targets)
        return 2.0 * weights, 2.0 * self.adapters * tokens, float(attention)


def _pairs(lengths: Sequence[int], window: int | None) -> int:
    """Returns how many pairs of a query and a key the sequences have. A token attends to itself too."""
    pairs = 0
    for length in lengths:
        keys = length if window is None else min(length, window)
        pairs += keys * (keys + 1) // 2 + (length - keys) * keys
    return pairs


def _active_share(config: Any) -> float:
    active, total = first_count(config, ACTIVE_EXPERTS), first_count(config, ALL_EXPERTS)
    return active / total if active and total else 1.0


def _attention_layers(config: Any) -> Iterator[tuple[int | None, int]]:
    """Yields each attention layer's window, and its forward FLOPs for a query and a key. Recurrent layers have none."""
    layers = layer_configs(config)
    usual = "sliding_attention" if getattr(layers[0], "sliding_window", None) else "full_attention"
    for index, kind in enumerate(getattr(config, "layer_types", None) or [usual] * config.num_hidden_layers):
        layer = layers[index % len(layers)]
        heads = getattr(layer, "num_attention_heads", None)
        if kind in _ATTENTION_LAYERS and heads:
            key_size = head_size(layer)
            value_size = getattr(layer, "v_head_dim", None) or key_size
            window = layer.sliding_window if kind == "sliding_attention" else None
            if kind == "chunked_attention":  # a token sees half a chunk on average
                window = layer.attention_chunk_size // 2
            yield window, 2 * heads * (key_size + value_size)
