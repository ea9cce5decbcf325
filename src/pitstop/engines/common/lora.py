"""Gives an engine's linear layers a LoRA adapter, which refits then write in place of the model's weights.

Where a rank holds a box of an adapted weight, it takes the same rows of the weight's `lora_B` and the same columns of
its `lora_A`. So fused layers and tensor parallelism need no code of their own.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from pitstop.engines.common.translate import Args, value_of
from pitstop.errors import InputError
from pitstop.messages import LoraSpec
from pitstop.models.lora import adapted_linear, factor_names
from pitstop.refit import RefitError
from pitstop.refit.layout.boxes import Box
from pitstop.refit.layout.shards import Shard
from pitstop.refit.model.inventory import Inventory
from pitstop.refit.model.load_plan import Catalog
from pitstop.refit.model.trace import Loader, traced_copies

_ALIGNMENT = 8  # elements, which the fast matrix products need of a row
# In these families, vLLM and SGLang use a projection's weight only through its layer. With MLA, say, they do not.
_TRACED_FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")


class Adapter:
    """Holds one rank's part of an adapter, at first all zeros, and lists it for a receiver.

    Each module of `layers` gets the buffers `lora_down` and `lora_up`, with the factors of the weights that it fuses
    side by side. The engine must make those modules call `multiply`, before it compiles them or records a graph.
    """

    def __init__(self, spec: LoraSpec, model: nn.Module, weights: Iterable[Shard]) -> None:
        """`weights` are the rank's boxes of the model, as views of its modules' `weight`.

        A rank may have none of some weight. A refit is refused if no rank has any.
        """
        self._spec, self._inventory = spec, Inventory()
        self._whole: dict[str, torch.Tensor] = {}
        named = [shard._replace(name=shard.name.removesuffix(".weight")) for shard in weights]
        by_layer = _by_module(model, (shard for shard in named if shard.name in spec.layers))
        self.layers: list[Any] = list(by_layer)
        for layer, shards in by_layer.items():
            self._add_factors(layer, shards)

    @property
    def scale(self) -> float:
        return self._spec.scale

    def inventory(self) -> Inventory:
        return self._inventory

    def tensors(self) -> dict[str, torch.Tensor]:
        factors = (factor for layer in self.layers for factor in (layer.lora_down, layer.lora_up))
        return {str(index): factor for index, factor in enumerate(factors)} | self._whole

    def add_whole(self, name: str, factor: torch.Tensor) -> None:
        """Lists a factor that the engine has made itself, and holds as it is published."""
        self._whole[name], self._inventory.shapes[name] = factor, tuple(factor.shape)
        self._inventory.shards.append(Shard(name, Box.whole(factor.shape), factor))

    def _add_factors(self, layer: Any, shards: Sequence[Shard]) -> None:
        rank, weight = self._spec.rank, layer.weight
        outputs, inputs = weight.shape if shards[0].data.stride() == weight.stride() else weight.T.shape
        columns = {shard.name: (shard.box.start[1], shard.box.stop[1]) for shard in shards}
        width = -(-rank * len(columns) // _ALIGNMENT) * _ALIGNMENT
        layer.register_buffer("lora_down", weight.new_zeros(width, inputs), persistent=False)
        layer.register_buffer("lora_up", weight.new_zeros(outputs, width), persistent=False)
        layer.lora_scale = self._spec.scale
        for index, (name, (left, right)) in enumerate(columns.items()):
            own, (down, up) = slice(index * rank, (index + 1) * rank), factor_names(name)
            whole_outputs, whole_inputs = self._spec.layers[name]
            self._inventory.shapes |= {down: (rank, whole_inputs), up: (whole_outputs, rank)}
            self._inventory.shards.append(Shard(down, Box((0, left), (rank, right)), layer.lora_down[own]))
            for _, box, data in (shard for shard in shards if shard.name == name):
                first = (data.storage_offset() - weight.storage_offset()) // weight.stride(0)
                rows = layer.lora_up[first : first + box.shape[0], own]
                self._inventory.shards.append(Shard(up, box.along(1, 0, rank), rows))


def multiply(layer: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return adapted_linear(inputs, weight, bias, layer.lora_down, layer.lora_up, layer.lora_scale)


class AdaptedMethod:
    """Takes the place of a layer's `quant_method`, by which vLLM's and SGLang's linear layers multiply.

    It is none of their classes, so the shortcuts that they take for a plain weight leave the layer alone.
    """

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return multiply(layer, x, layer.weight, bias)


def why_not_by_tracing(args: Args, model_config: Any) -> str:
    """Returns why vLLM or SGLang cannot serve an adapter for this model with these arguments, or nothing."""
    if model_config.model_type not in _TRACED_FAMILIES:
        return f"this engine takes an adapter only for {', '.join(_TRACED_FAMILIES)}"
    for flag in ("--load-format", "--quantization"):
        if value_of(args, flag):
            return f"with {flag} the engine need not start with the trainer's weights"
    return ""


def adapt_by_tracing(spec: LoraSpec, model: nn.Module, loader: Loader, dtype: torch.dtype) -> Adapter:
    """Adapts a model of vLLM or SGLang, whose own loader shows where each adapted weight lies."""
    shapes = {f"{name}.weight": shape for name, shape in spec.layers.items()}
    try:
        weights = traced_copies(model, loader, Catalog(shapes, dict.fromkeys(shapes, dtype), {}))
    except RefitError as error:
        raise InputError(f'{error}, so it cannot take an adapter; set refit.lora = "merged"') from error
    adapter = Adapter(spec, model, weights)
    for layer in adapter.layers:
        layer.quant_method = AdaptedMethod()
    return adapter


def _by_module(model: nn.Module, shards: Iterable[Shard]) -> dict[nn.Module, list[Shard]]:
    """Groups shards by the module in whose `weight` they lie."""
    owners: dict[int, nn.Module] = {
        weight.data_ptr(): module
        for module in model.modules()
        if isinstance(weight := getattr(module, "weight", None), torch.Tensor)
    }
    starts, found = sorted(owners), defaultdict(list)
    for shard in shards:
        found[owners[starts[bisect.bisect_right(starts, shard.data.data_ptr()) - 1]]].append(shard)
    return found
