"""Computes the routed experts of any MoE model whose weights transformers stacks, with LoRA adapters if they have any.

transformers describes such a module by a few attributes, so no family has code here.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from pitstop.models.lora import aligned_factors

Run = Callable[[Any, torch.Tensor, torch.Tensor], torch.Tensor]  # as `run_experts`


def stacked_experts(model: nn.Module) -> dict[str, Any]:
    """Returns, by name, the modules that hold a layer's experts in tensors whose first dimension is the expert."""
    return {
        name: module
        for name, module in model.named_modules()
        if hasattr(module, "_apply_gate") and not getattr(module, "has_post_expert_norm", False)
    }


def experts_of(model: nn.Module, name: str) -> tuple[Any, str]:
    """Returns the module that has a stacked weight, and what it calls that weight."""
    path, _, weight = name.rpartition(".")
    return model.get_submodule(path), weight


def projections(experts: Any) -> dict[str, tuple[int, int, int]]:
    """Returns the experts, outputs and inputs of each of the module's two weights, by name."""
    names = "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"
    weights = {name: getattr(experts, name) for name in names}
    return {name: tuple((weight.mT if experts.is_transposed else weight).shape) for name, weight in weights.items()}


def add_factors(experts: Any, name: str, rank: int, scale: float) -> tuple[nn.Parameter, nn.Parameter]:
    """Gives a weight an adapter with no values yet: [experts, rank, inputs] and [experts, outputs, rank]."""
    if not hasattr(experts, "lora_A"):
        experts.lora_A, experts.lora_B, experts.lora_scale = nn.ParameterDict(), nn.ParameterDict(), scale
    weight, (count, outputs, inputs) = getattr(experts, name), projections(experts)[name]
    experts.lora_A[name] = nn.Parameter(weight.new_zeros(count, rank, inputs))
    experts.lora_B[name] = nn.Parameter(weight.new_zeros(count, outputs, rank))
    return experts.lora_A[name], experts.lora_B[name]


def run_experts(experts: Any, rows: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """Returns each row's output from the expert that `ids` names among this rank's own. `ids` are sorted."""
    count = len(_own(experts.down_proj))
    ends = torch.searchsorted(ids, torch.arange(count, device=ids.device), right=True, out_int32=True)
    if experts.has_gate:
        inner = experts._apply_gate(_project(experts, "gate_up_proj", rows, ids, ends))
    else:
        inner = experts.act_fn(_project(experts, "up_proj", rows, ids, ends))
    return _project(experts, "down_proj", inner, ids, ends)


def take_over(experts: Any, run: Run = run_experts) -> None:
    """Makes the module compute with `run`. It is still called as transformers calls it."""
    # All layers' functions have the same code. With a `partial` for each, torch would compile each layer anew.
    experts.forward = lambda *arguments, **options: _forward(experts, run, *arguments, **options)


def _forward(
    experts: Any, run: Run, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    ids, order = top_k_index.flatten().sort(stable=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    rows = _Gather.apply(hidden_states, order // top_k_index.shape[-1], places.view(top_k_index.shape))
    outputs = _Gather.apply(run(experts, rows, ids), places, order[:, None]).unflatten(0, top_k_index.shape)
    return (outputs * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


class _Gather(torch.autograd.Function):
    """Computes `rows[sources]`, given the `places` to which each row goes.

    So its gradient is gathered too. Autograd would scatter it, by slow atomic additions in half precision.
    """

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, sources: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(places)
        return rows[sources]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return gradient[ctx.saved_tensors[0]].sum(1), None, None


def _project(experts: Any, name: str, rows: torch.Tensor, ids: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Multiplies each expert's rows by its weight. `ends` says where they end.

    With an adapter the result is in float32, since rounding the sum would undo a small change (see `lora.py`).
    """
    from transformers.integrations.moe import _grouped_mm  # it falls back to a loop where torch has no kernel

    weight = _own(getattr(experts, name))
    outputs = _grouped_mm(rows, weight if experts.is_transposed else weight.mT, ends)
    if experts.has_bias:
        outputs = outputs + _own(getattr(experts, f"{name}_bias"))[ids]
    if not getattr(experts, "lora_scale", 0) or name not in experts.lora_A:
        return outputs
    down, up = aligned_factors(_own(experts.lora_A[name]), _own(experts.lora_B[name]))
    change = _grouped_mm(_grouped_mm(rows, down.mT, ends), up.mT, ends)
    return outputs.float().add(change, alpha=experts.lora_scale)


def _own(weight: Any) -> torch.Tensor:
    """Returns this rank's experts of a weight, which is a DTensor where ranks share them."""
    return weight.to_local() if hasattr(weight, "to_local") else weight
