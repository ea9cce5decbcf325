"""Trains LoRA adapters in a frozen model through peft, and keeps a plain copy of the model with them merged in."""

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
from pitstop.refit.layout.shards import Shard
from pitstop.refit.model.inventory import local_box, local_tensor
from pitstop.trainers.dither import dither
from pitstop.trainers.fsdp.lora_targets import find_targets

_ADAPTER = "default"  # peft's name for a model's first


class Lora:
    """Puts adapters into a model on `meta`. Shard and fill the model next, and then call `follow_shards`.

    `merged` has the names and the class that the model had. It shares every tensor with the model but the adapted
    weights.
    """

    def __init__(self, model: Any, config: Config) -> None:
        self._model, self.merged = model, without_parameters(model)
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
        self.fixed = self.merged.state_dict().keys() - {f"{name}.weight" for name in names}

    def follow_shards(self) -> None:
        """Gives `merged` the model's sharded parameters, and memory of its own for this rank's adapted rows."""
        for name, module in self.merged.named_modules():
            original = self._layers[name].base_layer if name in self._layers else self._model.get_submodule(name)
            module._parameters |= original._parameters
            if name in self._layers:
                module.weight = nn.Parameter(original.weight.detach().clone(), requires_grad=False)
        self._bases = {name: layer.base_layer.weight for name, layer in self._layers.items()}
        self._factors = {
            name: (layer.lora_A[_ADAPTER].weight, layer.lora_B[_ADAPTER].weight) for name, layer in self._layers.items()
        }

    @torch.no_grad()
    def merge(self) -> None:
        """Recomputes the adapted weights of `merged`. It is a collective, which gathers only the adapters."""
        for name, layer in self._layers.items():
            down, up = (_whole(factor) for factor in self._factors[name])  # [rank, in], [out, rank]
            left, right = (down.T, up.T) if layer.fan_in_fan_out else (up, down)
            base = self._bases[name]
            rows = local_box(name, base)
            change = left[rows.start[0] : rows.stop[0]] @ right * layer.scaling[_ADAPTER]
            precise = local_tensor(base).float()
            dither([Shard(name, rows, precise)], base.dtype)  # or rounding the sum would undo most of a small change
            local_tensor(self.merged.get_submodule(name).weight).copy_(change.add_(precise))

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
        for name, factors in self._factors.items():
            for side, factor in zip("AB", factors, strict=True):
                whole = _whole(factor.detach())
                if dist.get_rank() == 0:
                    gathered[f"base_model.model.{name}.lora_{side}.weight"] = whole.to("cpu", copy=True)

        def write(folder: Path) -> None:
            self._settings.save_pretrained(str(folder))
            save_file(gathered, folder / peft.utils.SAFETENSORS_WEIGHTS_NAME, {"format": "pt"})

        return write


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
