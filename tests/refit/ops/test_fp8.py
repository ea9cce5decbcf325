"""The arithmetic of FP8 gives the same bits however a tensor is cut, on every device."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pitstop.refit.layout.blocks import blocks_starting_in, is_projection, scales_shape, splits_a_block
from pitstop.refit.layout.boxes import Box
from pitstop.refit.layout.shards import Shard
from pitstop.refit.ops import fp8
from tests.support.fp8 import quantised
from tests.support.tensors import assert_same_bits

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def in_pieces(weight, sources, targets, dtype, device):
    """Quantises from one set of boxes into another, each with memory of its own."""
    whole, scales = Box.whole(weight.shape), torch.zeros(scales_shape(weight.shape), device=device)
    held = [Shard("w", box, weight[box.within(whole)].to(device).contiguous()) for box in sources]
    made = [Shard("w", box, torch.ones(box.shape, device=device).to(fp8.E4M3)) for box in targets]
    fp8.BlockPeaks(fp8.BlockSpan(box, data, scales) for _, box, data in held).run()
    fp8.peaks_to_scales(scales, dtype)
    of_scales = [Shard("w_scale_inv", Box.whole(scales.shape), scales)]
    fp8.QuantisingCopies(made, {"w": held, "w_scale_inv": of_scales}, dtype).run()
    codes = torch.empty(weight.shape, dtype=fp8.E4M3)
    for _, box, data in made:
        codes[box.within(whole)] = data.cpu()
    return codes, scales


def assert_as_stated(actual, weight):
    assert_same_bits(dict(enumerate(actual)), dict(enumerate(quantised(weight))))


@st.composite
def layouts(draw):
    """Gives a shape, and two grids of it. Edges at multiples of 16 are those that a GPU's kernel takes."""
    unit = draw(st.sampled_from([1, 16, 16, 128]))
    shape = draw(st.integers(1, 400)), unit * draw(st.integers(1, 400 // unit))

    def grid():
        inner = [st.integers(0, shape[0]), st.integers(0, shape[1] // unit).map(lambda n: n * unit)]
        edges = [sorted({0, n} | draw(st.sets(cuts, max_size=2))) for n, cuts in zip(shape, inner, strict=True)]
        return [Box(*zip(*cell, strict=True)) for cell in itertools.product(*map(itertools.pairwise, edges))]

    return shape, grid(), grid()


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=80)
@given(layouts(), st.sampled_from(DTYPES), st.sampled_from(DTYPES[1:]), st.integers(0, 2**31))
def test_the_bits_do_not_depend_on_how_sources_and_targets_are_cut(device, layout, held_as, dtype, seed):
    shape, sources, targets = layout
    torch.manual_seed(seed)
    weight = (torch.randn(shape) * torch.randn(shape).mul(2).exp() * 0.01).to(held_as)
    assert_as_stated(in_pieces(weight, sources, targets, dtype, device), weight.to(dtype))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_every_half_precision_value_is_quantised_as_stated(device, dtype):
    """Beside its neighbours, which gives every scale, and then beside 448, which gives every rounding."""
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    by_exponent = values.view(-1, 128).repeat(1, 2).view(2, -1, 256)[:, ::3].transpose(0, 1).reshape(2, -1)
    within_range = torch.where(values.abs() <= 448, values, 0).view(-1, 128)
    beside_448 = torch.cat([within_range, within_range.roll(1, 0)], 1)
    beside_448[::128, ::128] = 448
    for weight in (values.view(1, -1), by_exponent, beside_448):
        whole = [Box.whole(weight.shape)]
        assert_as_stated(in_pieces(weight, whole, whole, dtype, device), weight)
        assert_as_stated(fp8.quantise(weight.to(device)), weight)


@pytest.mark.parametrize("device", DEVICES)
def test_a_block_that_is_not_finite_says_so_and_spoils_no_other(device):
    weight = torch.randn(128, 640)
    weight[3, 5], weight[127, 255], weight[0, 256], weight[:, 384:512] = torch.nan, -torch.inf, 1e5, 0
    whole = [Box.whole(weight.shape)]
    codes, scales = in_pieces(weight, whole, whole, torch.float16, device)
    assert scales[0].isnan().tolist() == [True, True, True, False, False] and scales[0, 3] == 2**-60
    assert_as_stated((codes, scales), weight.half())


def test_a_power_of_two_is_as_precise_as_the_usual_scale():
    torch.manual_seed(0)
    weight = torch.randn(128, 128).bfloat16().float() * 0.02
    codes, scales = fp8.quantise(weight)
    usual = weight.abs().max() / 448
    errors = [(codes.float() * scales - weight).norm(), ((weight / usual).to(fp8.E4M3).float() * usual - weight).norm()]
    assert errors[0] < 1.03 * errors[1] < 0.03 * weight.norm()


@given(layouts())
def test_each_scale_has_one_publisher_and_a_shared_block_is_noticed(layout):
    shape, boxes, _ = layout
    publishers, whole = torch.zeros(scales_shape(shape)), Box.whole(shape)
    for box in boxes:
        publishers[blocks_starting_in(box).within(Box.whole(publishers.shape))] += 1
        corners = itertools.product(*(range(0, length, 128) for length in shape))
        blocks = [Box.at(corner, (128, 128)) & whole for corner in corners]
        assert splits_a_block(box, shape) == any((block & box) not in (None, block) for block in blocks)
    assert (publishers == 1).all()


def test_only_the_decoders_projections_are_quantised():
    layer = "model.layers.3."
    chosen = ["self_attn.kv_a_proj_with_mqa", "mlp.experts.7.down_proj", "block_sparse_moe.experts.0.w1"]
    assert all(is_projection(f"{layer}{name}.weight", (256, 128)) for name in chosen)
    others = ["lm_head", "model.embed_tokens", "vision_tower.encoder.layers.0.self_attn.q_proj"]
    others += [layer + name for name in ("mlp.gate", "mlp.shared_expert_gate", "linear_attn.in_proj_qkv", "x_up_proj")]
    assert not any(is_projection(f"{name}.weight", (256, 128)) for name in others)
    assert not is_projection(f"{layer}self_attn.q_proj.bias", (256,))
