"""Trains LoRA adapters in a frozen model through peft, and merges them into its weights for those who need that."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import peft
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from transformers.pytorch_utils import Conv1D

from pitstop.config.schema import Config
from pitstop.models.experts import add_factors, experts_of
from pitstop.models.huggingface import without_parameters
from pitstop.models.lora import adapted_linear, factor_names
from pitstop.refit.model.inventory import local_box, local_tensor
from pitstop.trainers.lora import publishes_merged, ready_to_merge, starting_down, write_adapter
from pitstop.trainers.lora_targets import spec_for

_ADAPTER = "default"  # peft's name for a model's first


class FsdpLora:
    """Puts adapters into a model on `meta`. Shard and fill the model next, and then call `follow_shards`.

    `plain` has the names and the class that the model had, and shares its frozen tensors. If refits send merged
    weights, it holds those in place of the adapted ones.
    """

    def __init__(self, model: Any, config: Config) -> None:
        self._model, self.plain = model, without_parameters(model)
        self._config, self._keeps_merged = config, publishes_merged(config)
        self._spec = spec = spec_for(model, config.trainer)
        self._transposed = any(isinstance(model.get_submodule(name), Conv1D) for name in spec.layers)
        model.requires_grad_(False)
        if spec.layers:
            self._adapt_layers(list(spec.layers))
        self._layers = {name: model.get_submodule(name) for name in spec.layers}
        self._experts = {name: experts_of(model, name) for name in spec.experts}
        for experts, weight in self._experts.values():
            add_factors(experts, weight, spec.rank, spec.scale)
        self._keys = {name: f"{name}.weight" for name in spec.layers} | {name: name for name in spec.experts}

    def _adapt_layers(self, names: list[str]) -> None:
        settings = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=self._spec.rank,
            lora_alpha=self._config.trainer.lora_alpha,
            target_modules=names,
            fan_in_fan_out=self._transposed,
        )
        layers = [self._model.get_submodule(name) for name in names]
        # Each rank keeps its own rows of the same adapters.
        with torch.random.fork_rng(devices=[]), _seemingly_on_the_host(layers):
            torch.default_generator.manual_seed(self._config.seed)
            peft.get_peft_model(self._model, settings).eval()
        for name in names:
            self._model.get_submodule(name).__class__ = _Linear

    def follow_shards(self) -> None:
        """Gives `plain` the model's sharded parameters, and memory of its own for any merged rows of this rank."""
        for name, module in self.plain.named_modules():
            original = self._layers[name].base_layer if name in self._layers else self._model.get_submodule(name)
            module._parameters |= original._parameters
        self._bases = {name: self.plain.get_parameter(key) for name, key in self._keys.items()}
        for name, key in self._keys.items() if self._keeps_merged else ():
            path, _, weight = key.rpartition(".")
            merged = nn.Parameter(self._bases[name].detach().clone(), requires_grad=False)
            self.plain.get_submodule(path).register_parameter(weight, merged)
        self._factors = {
            name: (layer.lora_A[_ADAPTER].weight, layer.lora_B[_ADAPTER].weight) for name, layer in self._layers.items()
        }
        for name, (experts, weight) in self._experts.items():
            self._factors[name] = experts.lora_A[weight], experts.lora_B[weight]
            _initialise(name, *self._factors[name], self._config.seed)

    def published(self) -> nn.Module | dict[str, torch.Tensor]:
        return self.plain if self._keeps_merged else self._named_factors()

    def merged_copies(self) -> dict[str, torch.Tensor]:
        """Returns the weights of `plain` that have memory of their own, by their layer."""
        return {name: self.plain.get_parameter(key) for name, key in self._keys.items() if self._keeps_merged}

    def follow_update(self) -> None:
        """Recomputes the merged copies. It is a collective."""
        for name, weight in self.merged_copies().items():
            self._merge(name, into=weight)

    def unmerged(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Merges and yields, one at a time, the weights that `plain` has without their adapter. It is a collective."""
        for name, key in () if self._keeps_merged else self._keys.items():
            yield key, self._merge(name, into=torch.empty_like(self._bases[name]))

    @torch.no_grad()
    def _merge(self, name: str, into: torch.Tensor) -> torch.Tensor:
        """Adds an adapter to this rank's part of its weight. Only a linear layer's adapter is gathered."""
        box = local_box(name, base := self._bases[name])
        precise = ready_to_merge(name, box, local_tensor(base))
        if name in self._experts:
            down, up = map(local_tensor, self._factors[name])
            left, right = (down.mT, up.mT) if self._experts[name][0].is_transposed else (up, down)
            precise.baddbmm_(left, right, alpha=self._spec.scale)
        else:
            down, up = (_whole(factor) for factor in self._factors[name])  # [rank, in], [out, rank]
            left, right = (down.T, up.T) if self._layers[name].fan_in_fan_out else (up, down)
            precise += left[box.start[0] : box.stop[0]] @ right * self._spec.scale
        local_tensor(into).copy_(precise)
        return into

    def _named_factors(self) -> dict[str, torch.Tensor]:
        pairs = (zip(factor_names(name), factors, strict=True) for name, factors in self._factors.items())
        return {name: factor for pair in pairs for name, factor in pair}

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        """Scales the adapters to zero. peft's switch would freeze them, and FSDP notes only once which ones train."""
        self._scale_by(0)
        try:
            yield
        finally:
            self._scale_by(1)

    def _scale_by(self, factor: int) -> None:
        for layer in self._layers.values():
            layer.set_scale(_ADAPTER, factor)
        for experts, _ in self._experts.values():
            experts.lora_scale = factor * self._spec.scale

    def writer(self) -> Callable[[Path], None]:
        """Returns what writes the adapters as they are now, if the first rank calls it. It is a collective."""
        gathered = {}
        for name, factor in self._named_factors().items():
            whole = _whole(factor.detach())
            if dist.get_rank() == 0:
                gathered[name] = whole.to("cpu", copy=True)
        return lambda folder: write_adapter(folder, self._config, self._spec, gathered, self._transposed)


class _Linear(peft.tuners.lora.Linear):
    """Is peft's layer, computed as the engines compute theirs."""

    def forward(self, x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        layer: Any = self
        base, down, up = layer.base_layer, layer.lora_A[_ADAPTER].weight, layer.lora_B[_ADAPTER].weight
        weight = base.weight.T if layer.fan_in_fan_out else base.weight
        return adapted_linear(x, weight, base.bias, down, up, layer.scaling[_ADAPTER])


@contextmanager
def _seemingly_on_the_host(layers: Sequence[Any]) -> Iterator[None]:
    """Gives the layers weights that take no memory. peft would move their adapters to `meta`, and lose the values."""
    weights = [layer.weight for layer in layers]
    for layer in layers:
        layer.weight = nn.Parameter(torch.zeros((), dtype=layer.weight.dtype).expand(layer.weight.shape))
    yield
    for layer, weight in zip(layers, weights, strict=True):
        layer.weight = weight.requires_grad_(False)


@torch.no_grad()
def _initialise(name: str, down: torch.Tensor, up: torch.Tensor, seed: int) -> None:
    """Starts the factors of this rank's experts. peft lays them out as matrices, which ranks cannot share by expert."""
    for expert, factor in enumerate(local_tensor(down), local_box(name, down).start[0]):
        factor.copy_(starting_down(seed, name, expert, *factor.shape))
    local_tensor(up).zero_()


def _whole(factor: torch.Tensor) -> torch.Tensor:
    assert isinstance(factor, DTensor)
    return factor.full_tensor()
