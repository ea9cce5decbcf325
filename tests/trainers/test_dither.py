import pytest
import torch

from pitstop.refit.layout.boxes import Box
from pitstop.refit.layout.shards import Shard
from pitstop.trainers import dither as module
from pitstop.trainers.dither import dither
from tests.support.tensors import bits

HALVES = [torch.bfloat16, torch.float16]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def dithered(weights, dtype, name="weight"):
    masters = weights.to(torch.float32, copy=True)
    dither([Shard(name, Box.whole(masters.shape), masters)], dtype)
    return masters


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", HALVES)
def test_every_finite_value_still_rounds_to_itself_and_only_zero_stays(dtype, device):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    weights = values[values.isfinite()].expand(32, -1).contiguous()
    masters = dithered(weights, dtype)
    assert torch.equal(bits(masters.to(dtype)), bits(weights))
    assert torch.equal(masters.view(torch.int32) == weights.float().view(torch.int32), weights == 0)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("value", [1.0, -0.25, 0.171875])  # below a power of two, values are twice as dense
@pytest.mark.parametrize("direction", [1, -1])
def test_the_rounded_weights_follow_on_average_an_update_that_is_too_small_to_round(dtype, value, direction):
    weights = torch.full((1000, 1000), value, dtype=dtype)
    update = direction * abs(value) * torch.finfo(dtype).eps / 50
    assert torch.equal((weights.float() + update).to(dtype), weights)
    moved = (dithered(weights, dtype) + update).to(dtype).double() - value
    assert moved.mean().item() == pytest.approx(update, rel=0.03)
    assert moved.count_nonzero(0).min() > 0 and moved.count_nonzero(1).min() > 0


@pytest.mark.parametrize("device", DEVICES)
def test_the_outcome_depends_on_the_name_and_not_on_the_shards_or_the_device(device, monkeypatch):
    weights = torch.randn(5, 40, 30).bfloat16()
    expected, masters, whole = dithered(weights, torch.bfloat16), weights.float().to(device), Box.whole(weights.shape)
    inner = Box((1, 7, 3), (4, 20, 29))
    boxes = [inner, *whole.without(inner), Box((5, 0, 0), (5, 40, 30))]
    monkeypatch.setattr(module, "_CHUNK", 700)
    dither([Shard("weight", box, masters[box.within(whole)]) for box in boxes], torch.bfloat16)
    assert torch.equal(masters.cpu(), expected)
    assert (dithered(weights, torch.bfloat16, "other") == expected).float().mean() < 0.01


def test_weights_that_have_more_precision_than_the_run_and_those_of_a_float32_run_are_kept():
    precise = torch.linspace(0.1, 0.2, 100)[1:-1]
    assert torch.equal(dithered(precise, torch.bfloat16), precise)
    assert torch.equal(dithered(precise.bfloat16(), torch.float32), precise.bfloat16().float())
