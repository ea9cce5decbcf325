"""Loads an unquantised checkpoint into vLLM's block-FP8 layers."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from vllm.config import replace
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from pitstop.engines.common.quantization import quantised


class QuantisingLoader(DefaultModelLoader):
    """Quantises each tensor as it is read. vLLM's own quantising would give other bits than a refit does."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(replace(load_config, load_format="auto"))
        self.enable_weights_track = True  # a layer in FP8 that gets no scales is then an error

    def get_all_weights(self, model_config: Any, model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
        stored, device = super().get_all_weights(model_config, model), next(model.parameters()).device
        return quantised(stored, model_config.model, model_config.dtype, device)
