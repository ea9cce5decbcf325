"""Says which checkpoint tensors are quantised to FP8, and in which blocks. Publishers and engines both follow it.

The format is that of DeepSeek's and Qwen's FP8 releases: `X.weight` is in e4m3, and `X.weight_scale_inv` has a float32
for each block of 128 x 128 weights, by which they are multiplied.
"""

import re
from collections.abc import Sequence

from pitstop.refit.layout.boxes import Box

BLOCK = 128
SCALE_SUFFIX = "_scale_inv"

# The projections of attention, of MLPs and of experts, by how tensor parallelism divides them.
SPLIT_BY_ROWS = (
    *("q_proj", "k_proj", "v_proj", "qkv_proj", "q_b_proj", "kv_b_proj"),
    *("gate_proj", "up_proj", "gate_up_proj", "w1", "w3"),
)
SPLIT_BY_COLUMNS = ("o_proj", "down_proj", "w2")
_NOT_SPLIT = ("q_a_proj", "kv_a_proj_with_mqa")
_PROJECTION = re.compile(
    rf"(^|\.)layers\.\d+\..*\b({'|'.join(SPLIT_BY_ROWS + SPLIT_BY_COLUMNS + _NOT_SPLIT)})\.weight$"
)
_TOWER = re.compile(r"vision|visual|audio|projector")


def is_projection(name: str, shape: Sequence[int]) -> bool:
    """Says whether a tensor is a matrix of the decoder's attention or MLPs. Those are the ones that are quantised."""
    return len(shape) == 2 and all(shape) and bool(_PROJECTION.search(name)) and not _TOWER.search(name)


def blocks_touching(box: Box) -> Box:
    """Returns the blocks that hold any element of `box`, as a box of the tensor's scales."""
    return Box(tuple(start // BLOCK for start in box.start), _rounded_up(box.stop))


def blocks_starting_in(box: Box) -> Box:
    """Returns the blocks whose first element is in `box`. Boxes that tile a tensor give ones that tile its scales."""
    return Box(_rounded_up(box.start), _rounded_up(box.stop))


def scales_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return _rounded_up(shape)


def splits_a_block(box: Box, shape: Sequence[int]) -> bool:
    """Says whether a box of a tensor of this shape holds only a part of some block."""
    edges = zip(box.start, box.stop, shape, strict=True)
    return any(start % BLOCK or (stop % BLOCK and stop < length) for start, stop, length in edges)


def stranded_scales(unused: Sequence[str]) -> list[str]:
    """Returns the scales among a receiver's unused tensors whose weights it takes, and so would misread."""
    names = set(unused)
    return [name for name in unused if name.removesuffix(SCALE_SUFFIX) not in names]


def _rounded_up(indices: Sequence[int]) -> tuple[int, ...]:
    return tuple(-(-index // BLOCK) for index in indices)
