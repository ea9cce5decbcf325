"""Stacked experts with adapters, in half precision."""

import copy

import torch

from benchmarks.lora_update import Share
from pitstop.models.experts import add_factors, projections, stacked_experts, take_over
from tests.support.models import random_model


@torch.no_grad()
def test_a_change_far_below_the_spacing_of_bfloat16_reaches_the_output():
    plain = next(iter(stacked_experts(random_model("qwen3_moe").bfloat16().float()).values()))
    merged, ours = copy.deepcopy(plain), copy.deepcopy(plain).bfloat16()
    take_over(ours)
    hidden, (weights, ids) = torch.randn(4096, 64).bfloat16(), torch.randn(4096, 4).softmax(-1).bfloat16().topk(2)
    factors = {name: add_factors(ours, name, rank=3, scale=2.0) for name in projections(ours)}
    before = ours(hidden, ids, weights).float()
    for name, (down, up) in factors.items():
        getattr(merged, name).add_(2 * up.normal_(0, 3e-5).float() @ down.normal_(0, 0.1).float())
    exact = merged(hidden.float(), ids, weights.float()) - plain(hidden.float(), ids, weights.float())
    assert 0.9 < Share.of([ours(hidden, ids, weights).float() - before], [exact]).held < 1.1
