"""Starts, merges and saves LoRA adapters, in the same way for both trainers."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file

from pitstop.config.schema import Config
from pitstop.messages import LoraSpec
from pitstop.models.lora import factor_names
from pitstop.refit.layout.boxes import Box
from pitstop.refit.layout.shards import Shard
from pitstop.trainers.dither import dither


def publishes_merged(config: Config) -> bool:
    return config.generates and config.refit.lora != "adapter"


def starting_down(seed: int, name: str, expert: int, rank: int, inputs: int) -> torch.Tensor:
    """Returns a whole `lora_A`, drawn as peft draws a linear layer's. It does not depend on the layout."""
    generator, bound = torch.Generator().manual_seed(zlib.crc32(f"{seed}/{name}/{expert}".encode())), inputs**-0.5
    return torch.empty(rank, inputs).uniform_(-bound, bound, generator=generator)


def ready_to_merge(name: str, box: Box, weight: torch.Tensor) -> torch.Tensor:
    """Returns a float32 copy of a box of a weight. It is dithered, or rounding would undo most of a small change."""
    precise = weight.to(torch.float32, copy=True)
    dither([Shard(name, box, precise)], weight.dtype)
    return precise


def write_adapter(
    folder: Path, config: Config, spec: LoraSpec, factors: Mapping[str, torch.Tensor], transposed: bool = False
) -> None:
    """Writes whole factors, which have their published names, as peft would. `transposed` is for GPT-2's layers."""
    tensors: dict[str, torch.Tensor] = {}
    for name in [*spec.layers, *spec.experts]:
        layer, (down, up) = name, (factors[key] for key in factor_names(name))
        if name in spec.experts:
            # peft wraps the module once for each adapted weight, and the last wrapper has the module's name.
            path = name.rpartition(".")[0]
            is_last = name == [each for each in spec.experts if each.startswith(f"{path}.")][-1]
            layer = path if is_last else f"{path}.base_layer"
            down, up = down.flatten(0, 1), up.permute(1, 2, 0).flatten(1)
        tensors |= zip(factor_names(f"base_model.model.{layer}"), (down.contiguous(), up.contiguous()), strict=True)
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": config.model,
        "inference_mode": True,
        "r": spec.rank,
        "lora_alpha": config.trainer.lora_alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": transposed,
        "target_modules": list(spec.layers),  # whole names, since short ones would mean other layers too
        "target_parameters": list(spec.experts) or None,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2) + "\n")
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
