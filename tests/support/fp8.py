"""A plain statement of FP8 by block, which shares no code with the publisher's."""

import itertools
import math
import re

import torch

# Sizes that engines can hold in FP8, and that two or three trainer ranks cut inside a block.
ALIGNED = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "head_dim": 64}
ALIGNED_EXPERTS = ALIGNED | {"moe_intermediate_size": 128}


def quantised(weight):
    weight = weight.detach().cpu()
    codes = torch.zeros(weight.shape, dtype=torch.float8_e4m3fn)
    scales = torch.full([math.ceil(length / 128) for length in weight.shape], torch.nan)
    for row, column in itertools.product(*map(range, scales.shape)):
        where = slice(128 * row, 128 * row + 128), slice(128 * column, 128 * column + 128)
        if (block := weight[where].double()).isfinite().all():
            peak = block.abs().max().item()
            scales[row, column] = scale = next(2.0**power for power in range(-60, 128) if peak <= 448 * 2.0**power)
            codes[where] = (block / scale).float().to(codes.dtype)
    return codes, scales


def quantised_checkpoint(tensors, dtype=torch.bfloat16):
    """Returns what a publisher should make of a decoder's tensors."""
    found = {name: tensor.detach().cpu().to(dtype) for name, tensor in tensors.items()}
    for name in [name for name in found if re.search(r"_proj\.weight$", name)]:
        found[name], found[f"{name}_scale_inv"] = quantised(found[name])
    return found


def blank_like(tensors, device="cpu"):
    return {name: torch.ones(tensor.shape, device=device).to(tensor.dtype) for name, tensor in tensors.items()}
