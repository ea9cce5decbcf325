"""Supplies the router and the grouped experts of Megatron's MoE layer, which moves the tokens between them."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from torch import nn

from pitstop.models.megatron.architecture import Experts
from pitstop.models.megatron.replicated import replicated

_ALIGNMENT = 16  # bytes, which a grouped matrix product needs of a row


class Router(nn.Module):
    """Chooses each token's experts as transformers does.

    Megatron's own router scores a group of experts differently, and moves the bias while it trains.
    """

    score_bias: torch.Tensor | None

    def __init__(self, experts: Experts, *, config: Any, **_: Any) -> None:
        super().__init__()
        self._experts = experts
        self.weight = replicated(experts.count, config.hidden_size, config=config)
        self.register_buffer("score_bias", torch.zeros(experts.count) if experts.routing == "deepseek_v3" else None)

    def set_layer_number(self, layer_number: int) -> None:
        self.layer_number = layer_number  # in the whole model, from 1

    def forward(self, hidden: torch.Tensor, _padding: None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns each expert's weight for each token, and whether it was chosen. Both are [tokens, experts]."""
        experts = self._experts
        dtype = hidden.dtype if experts.routing == "qwen" else torch.float32
        logits = F.linear(hidden.flatten(0, 1).to(dtype), self.weight.to(dtype))
        scores = logits.sigmoid() if experts.routing == "deepseek_v3" else logits.softmax(-1, dtype=torch.float32)
        ids = self.choose(scores.detach())
        weights = scores.gather(1, ids)
        if experts.normalised:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        chosen = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, ids, True)
        return torch.zeros_like(logits).scatter(1, ids, (weights * experts.scale).to(dtype)), chosen

    def choose(self, scores: torch.Tensor) -> torch.Tensor:
        """Returns the ids of each token's experts, as [tokens, experts for each]."""
        experts = self._experts
        if self.score_bias is not None:
            scores = scores + self.score_bias
        if experts.groups_per_token < experts.groups:
            groups = scores.unflatten(1, (experts.groups, -1))
            merits = groups.topk(2 if experts.routing == "deepseek_v3" else 1).values.sum(-1)
            shut = merits.topk(experts.groups - experts.groups_per_token, largest=False).indices
            scores = (groups + torch.zeros_like(merits).scatter_(1, shut, -torch.inf)[..., None]).flatten(1)
        return scores.topk(experts.per_token).indices


class GroupedExperts(nn.Module):
    """Runs all of a rank's experts with two grouped matrix products."""

    def __init__(self, count: int, config: Any, **_: Any) -> None:
        super().__init__()
        width = config.moe_ffn_hidden_size // config.expert_tensor_parallel_size
        self.linear_fc1 = GroupedLinear(count, config.hidden_size, 2 * width, config, split=0)
        self.linear_fc2 = GroupedLinear(count, width, config.hidden_size, config, split=1)

    def forward(self, rows: torch.Tensor, counts: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, None]:
        """Takes each expert's rows in turn, with their `counts` in host memory, and each row's routing weight."""
        ends = counts.cumsum(0, dtype=torch.int32).to(rows.device, non_blocking=True)
        gate, up = self.linear_fc1(rows, ends).chunk(2, -1)
        return self.linear_fc2(F.silu(gate) * up, ends, weights).to(rows.dtype), None


class GroupedLinear(nn.Module):
    """Holds one matrix of each of a rank's experts, one below the other. LoRA replaces its `multiply`."""

    def __init__(self, count: int, inputs: int, outputs: int, config: Any, split: int) -> None:
        super().__init__()
        empty = torch.empty(count * outputs, inputs, dtype=config.params_dtype, device=torch.cuda.current_device())
        self.weight = nn.Parameter(empty)
        vars(self.weight)["allreduce"] = config.expert_model_parallel_size == 1  # over all data-parallel ranks
        set_tensor_model_parallel_attributes(self.weight, True, split, 1)

    def forward(self, rows: torch.Tensor, ends: torch.Tensor, weights: torch.Tensor | None = None) -> torch.Tensor:
        return self.multiply(rows, self.weight.unflatten(0, (len(ends), -1)), ends, weights)

    def multiply(
        self, rows: torch.Tensor, matrices: torch.Tensor, ends: torch.Tensor, weights: torch.Tensor | None
    ) -> torch.Tensor:
        return grouped_linear(rows if weights is None else (rows * weights[:, None]).to(rows.dtype), matrices, ends)


def grouped_linear(rows: torch.Tensor, matrices: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Multiplies each expert's rows, which stop at its entry of `ends`, by its matrix of [outputs, inputs]."""
    if len(rows) and not any(size * matrices.itemsize % _ALIGNMENT for size in matrices.shape[1:]):
        return F.grouped_mm(rows, matrices.mT, offs=ends)
    return torch.cat(list(map(F.linear, rows.tensor_split(ends[:-1].tolist()), matrices)))
