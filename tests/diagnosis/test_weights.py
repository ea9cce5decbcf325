"""The comparison of weights, in one process: a rank's reading against what a checkpoint says that it should hold."""

import math

import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from torch import nn

from pitstop.diagnosis.checkpoint import Expected
from pitstop.diagnosis.findings import Outcome
from pitstop.diagnosis.weights import WeightComparison
from pitstop.engines.common.inspector import Inspector, RecentPrompts
from pitstop.inspection import probe_start
from pitstop.refit.receiver.worker import RefitWorker
from tests.support.fp8 import quantised_checkpoint
from tests.support.planted import nudge

PROJECTION = "model.layers.0.mlp.up_proj.weight"


def compared(stored, held, loader=None, spare=(), rounding=None, doubt=None):
    expected, inspector = Expected(stored, set(spare), rounding), Inspector(RefitWorker(), held, loader, doubt=doubt)
    comparison = WeightComparison(expected, [inspector.read(expected.request)])
    finding = comparison.finding([inspector.read(replace(expected.request, suspects=comparison.suspects()))])
    return finding.outcome, " ".join([finding.text, *finding.details])


@given(
    st.lists(st.integers(1, 5), max_size=3), st.sampled_from([torch.bfloat16, torch.float32]), st.booleans(), st.data()
)
def test_one_bit_is_found_at_its_place_in_any_shape_dtype_and_layout(shape, dtype, transposed, data):
    stored = {"a": torch.ones(3), "b": torch.randn(shape, generator=torch.Generator().manual_seed(0))}
    held = {name: tensor.to(dtype, copy=True) for name, tensor in stored.items()}
    if transposed and len(shape) > 1:
        held["b"] = held["b"].mT.contiguous().mT
    assert compared(stored, held)[0] is Outcome.SAME
    index = [data.draw(st.integers(0, length - 1)) for length in shape]
    nudge(held["b"], *index)
    outcome, words = compared(stored, held)
    assert outcome is Outcome.DIFFERS and f"b: one weight differs: {str(index).replace(' ', '')} is" in words


def test_a_pattern_and_a_size_say_what_kind_of_difference_it_is():
    stored = {f"layers.{n}.{kind}": torch.randn(32, 8) for n in range(12) for kind in ("attention", "mlp", "norm")}
    stepped = {name: tensor if "norm" in name else tensor * 1.001 for name, tensor in stored.items()}
    _, words = compared(stored, stepped)
    assert "24 of 36 tensors differ layers.0.attention: 32 of 32 rows differ, by about 0.1%" in words
    assert "another step" in words and "layers.*.mlp (12 of 12)" in words and "do not: layers.*.norm" in words
    assert "another model" in compared(stored, {name: torch.randn(32, 8) for name in stored})[1]


def test_a_tensor_without_a_place_is_a_difference_unless_text_does_not_need_it():
    held = {"a": torch.ones(2)}
    assert compared(held | {"tower": torch.ones(1)}, held)[0] is Outcome.DIFFERS
    outcome, words = compared(held | {"tower": torch.ones(1)}, held, spare=["tower"])
    assert outcome is Outcome.SAME and "not needed to generate text: tower" in words


def test_what_a_loader_transforms_or_an_engine_repacks_is_neither_passed_nor_blamed():
    layer, stored = nn.Linear(2, 2), {"weight": torch.ones(2, 2), "bias": torch.ones(2)}

    def load(tensors):
        for name, tensor in tensors:
            getattr(layer, name).data.copy_(tensor.exp() if name == "bias" else tensor)

    load(stored.items())
    outcome, words = compared(stored, layer, load)
    assert outcome is Outcome.UNKNOWN and "transforms them: bias" in words
    assert layer.bias.tolist() == torch.full([2], math.e).tolist()
    for value in (0.0, 1.0):
        assert compared({"a": torch.ones(2)}, {"a": torch.full([2], value)}, doubt="it repacks")[0] is Outcome.UNKNOWN


def test_a_server_in_fp8_holds_the_quantised_checkpoint():
    stored = {PROJECTION: torch.randn(256, 200), "model.norm.weight": torch.randn(8)}
    held = quantised_checkpoint(stored)
    assert compared(stored, held, rounding=torch.bfloat16)[0] is Outcome.SAME
    assert compared(quantised_checkpoint(stored), held, rounding=torch.bfloat16)[0] is Outcome.SAME
    held[f"{PROJECTION}_scale_inv"][1, 0] *= 2
    assert f"{PROJECTION}_scale_inv: one weight differs: [1,0]" in compared(stored, held, rounding=torch.bfloat16)[1]


def test_a_server_remembers_a_bounded_spread_of_prompts_and_no_probe():
    recent = RecentPrompts()
    for number in range(1000):
        recent.add([number] * 2 + [999] * 1000)
        recent.add([*probe_start(number, 5), 1])
    prompts = recent.some()
    assert [prompts[0][0], prompts[-1][0], len(prompts)] == [744, 999, 8] and set(map(len, prompts)) == {256}
