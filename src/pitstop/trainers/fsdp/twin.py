"""A model's structure apart from its weights."""

import copy
from typing import Any

import torch
from torch import nn


def without_parameters(model: Any, dtype: torch.dtype | None = None) -> Any:
    """A copy with the same buffers. Sharing the parameters too would keep them whole after they have been sharded."""
    stand_ins = {id(parameter): nn.Parameter(parameter.detach().to("meta", dtype)) for parameter in model.parameters()}
    return copy.deepcopy(model, stand_ins | {id(buffer): buffer for buffer in model.buffers()})
