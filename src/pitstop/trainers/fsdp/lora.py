"""Trains LoRA adapters in a frozen model through peft, and merges them into its weights for those who need that."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import peft
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.distributed.tensor import DTensor
from transformers.pytorch_utils import Conv1D

from pitstop.config.schema import Config
from pitstop.models.huggingface import without_parameters
from pitstop.models.lora import adapted_linear, factor_names
from pitstop.refit.layout.shards import Shard
from pitstop.refit.model.inventory import local_box, local_tensor
from pitstop.trainers.dither import dither
from pitstop.trainers.lora_targets import find_targets

_ADAPTER = "default"  # peft's name for a model's first


class Lora:
    """Puts adapters into a model on `meta`. Shard and fill the model next, and then call `follow_shards`.

    `plain` has the names and the class that the model had, and shares its frozen tensors. If refits send merged
    weights, it holds those in place of the adapted ones.
    """

    def __init__(self, model: Any, config: Config) -> None:
        self._model, self.plain = model, without_parameters(model)
        self._keeps_merged = config.generates and config.refit.lora != "adapter"
        names = find_targets(model, config.trainer.lora_targets)
        settings = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=config.trainer.lora_rank,
            lora_alpha=config.trainer.lora_alpha,
            target_modules=names,
            fan_in_fan_out=isinstance(model.get_submodule(names[0]), Conv1D),
        )
        # Each rank keeps its own rows of the same adapters.
        with torch.random.fork_rng(devices=[]), _seemingly_on_the_host([model.get_submodule(name) for name in names]):
            torch.default_generator.manual_seed(config.seed)
            peft.get_peft_model(model, settings).eval()
        # peft shortens the names, and on loading would take the short ones to mean MoE experts too.
        self._settings = dataclasses.replace(
            settings, target_modules=names, inference_mode=True, base_model_name_or_path=config.model
        )
        self._layers = {name: model.get_submodule(name) for name in names}
        for layer in self._layers.values():
            layer.__class__ = _Linear

    def follow_shards(self) -> None:
        """Gives `plain` the model's sharded parameters, and memory of its own for any merged rows of this rank."""
        for name, module in self.plain.named_modules():
            original = self._layers[name].base_layer if name in self._layers else self._model.get_submodule(name)
            module._parameters |= original._parameters
            if name in self._layers and self._keeps_merged:
                module.weight = nn.Parameter(original.weight.detach().clone(), requires_grad=False)
        self._bases = {name: layer.base_layer.weight for name, layer in self._layers.items()}
        self._factors = {
            name: (layer.lora_A[_ADAPTER].weight, layer.lora_B[_ADAPTER].weight) for name, layer in self._layers.items()
        }

    def published(self) -> nn.Module | dict[str, torch.Tensor]:
        return self.plain if self._keeps_merged else self._named_factors()

    def merged_copies(self) -> dict[str, torch.Tensor]:
        """Returns the weights of `plain` that have memory of their own, by their layer."""
        return {name: self.plain.get_submodule(name).weight for name in self._layers if self._keeps_merged}

    def follow_update(self) -> None:
        """Recomputes the merged copies. It is a collective."""
        for name, weight in self.merged_copies().items():
            self._merge(name, into=weight)

    def unmerged(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Merges and yields, one at a time, the weights that `plain` has without their adapter. It is a collective."""
        for name in () if self._keeps_merged else self._layers:
            yield f"{name}.weight", self._merge(name, into=torch.empty_like(self._bases[name]))

    @torch.no_grad()
    def _merge(self, name: str, into: torch.Tensor) -> torch.Tensor:
        """Adds a layer's adapter to this rank's rows of its weight. Only the adapter is gathered."""
        layer, base = self._layers[name], self._bases[name]
        down, up = (_whole(factor) for factor in self._factors[name])  # [rank, in], [out, rank]
        left, right = (down.T, up.T) if layer.fan_in_fan_out else (up, down)
        rows = local_box(name, base)
        change = left[rows.start[0] : rows.stop[0]] @ right * layer.scaling[_ADAPTER]
        precise = local_tensor(base).float()
        dither([Shard(name, rows, precise)], base.dtype)  # or rounding the sum would undo most of a small change
        local_tensor(into).copy_(change.add_(precise))
        return into

    def _named_factors(self) -> dict[str, torch.Tensor]:
        pairs = (zip(factor_names(name), factors, strict=True) for name, factors in self._factors.items())
        return {name: factor for pair in pairs for name, factor in pair}

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        """Scales the adapters to zero. peft's switch would freeze them, and FSDP notes only once which ones train."""
        for layer in self._layers.values():
            layer.set_scale(_ADAPTER, 0)
        try:
            yield
        finally:
            for layer in self._layers.values():
                layer.set_scale(_ADAPTER, 1)

    def writer(self) -> Callable[[Path], None]:
        """Returns what writes the adapters as they are now, if the first rank calls it. It is a collective."""
        gathered = {}
        for name, factor in self._named_factors().items():
            whole = _whole(factor.detach())
            if dist.get_rank() == 0:
                gathered[f"base_model.model.{name}"] = whole.to("cpu", copy=True)

        def write(folder: Path) -> None:
            self._settings.save_pretrained(str(folder))
            save_file(gathered, folder / peft.utils.SAFETENSORS_WEIGHTS_NAME, {"format": "pt"})

        return write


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


def _whole(factor: torch.Tensor) -> torch.Tensor:
    assert isinstance(factor, DTensor)
    return factor.full_tensor()
