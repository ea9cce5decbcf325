"""A publisher's FP8 weights and scales travel as any other tensors do."""

import pytest
import torch

from pitstop.refit import Publisher, Receiver, RefitError, load_published
from tests.refit.test_refit import refit
from tests.support.fp8 import blank_like, quantised_checkpoint
from tests.support.tensors import assert_same_bits, scramble

UP, DOWN = "model.layers.0.mlp.up_proj.weight", "model.layers.0.mlp.down_proj.weight"
ODD = {UP: (259, 131), DOWN: (256, 384), "model.layers.0.mlp.gate.weight": (3, 131), "model.norm.weight": (131,)}
FP8 = {"dtype": torch.bfloat16, "quantization": "fp8"}


def weights(device="cpu", shapes=ODD):
    return {name: torch.randn(shape, device=device) * 0.02 for name, shape in shapes.items()}


@pytest.mark.parametrize("options", [{"delta": "off"}, {"delta": "on"}, {"mode": "streamed"}], ids=str)
def test_a_receiver_gets_the_quantised_checkpoint(via, options):
    if via.transport == "disk" and "mode" in options:
        pytest.skip("disk cannot stream")
    source = weights(via.device)
    target = blank_like(quantised_checkpoint(source), via.device)
    with Publisher(source, via.transport, bucket_mb=0.02, **FP8, **options) as publisher:
        publisher.publish()  # so that the receiver makes it cut a snapshot again
        with Receiver(target, publisher.address) as receiver:
            for change in (lambda: None, lambda: source[UP][::7].mul_(1.5), lambda: source[DOWN].div_(64)):
                change()
                refit(publisher, receiver)
                receiver.verify()
                assert_same_bits(target, quantised_checkpoint(source))


def test_weights_that_have_moved_are_followed(via):
    source = weights(via.device)
    target = blank_like(quantised_checkpoint(source), via.device)
    with Publisher(source, via.transport, **FP8) as publisher, Receiver(target, publisher.address) as receiver:
        for device in (via.device, "cpu", via.device):  # as a trainer that offloads moves them
            source |= scramble(weights(device))
            refit(publisher, receiver)
            assert_same_bits(target, quantised_checkpoint(source))


def test_a_step_of_rl_makes_a_smaller_delta_than_in_bfloat16():
    torch.manual_seed(0)
    source, sent = weights(shapes={UP: (1024, 1024)}), {}
    for quantization, target in (("fp8", quantised_checkpoint(source)), (None, {UP: source[UP].bfloat16()})):
        with (
            Publisher(source, "nixl", dtype=torch.bfloat16, quantization=quantization, delta="on") as publisher,
            Receiver(target, publisher.address) as receiver,
        ):
            dense = refit(publisher, receiver).bytes
            source[UP] += 1e-6 * torch.randn(1024, 1024).sign()
            sent[quantization] = dense, refit(publisher, receiver).bytes
    assert sent["fp8"][0] < 0.501 * sent[None][0] and 0 < sent["fp8"][1] < 0.25 * sent[None][1]


def test_float32_weights_give_the_bits_of_their_bfloat16_copy_even_without_a_dtype():
    source = weights(shapes={UP: (256, 256)})
    target = blank_like(quantised_checkpoint(source))
    with Publisher(source, quantization="fp8") as publisher, Receiver(target, publisher.address) as receiver:
        refit(publisher, receiver)
    assert_same_bits(target, quantised_checkpoint(source))


def test_a_version_on_disk_is_the_quantised_checkpoint(tmp_path):
    source = weights()
    with Publisher(source, "disk", folder=tmp_path, **FP8) as publisher:
        assert_same_bits(load_published(tmp_path / f"version-{publisher.publish():06}"), quantised_checkpoint(source))


@pytest.mark.parametrize("quantization", ["fp8", None])
def test_a_checkpoint_that_is_already_quantised_travels_as_it_is(quantization):
    source = quantised_checkpoint(weights())
    source[f"{UP}_scale_inv"] *= 1.2345
    target = blank_like(source)
    with (
        Publisher(source, dtype=torch.bfloat16, quantization=quantization) as publisher,
        Receiver(target, publisher.address) as receiver,
    ):
        refit(publisher, receiver)
    assert_same_bits(target, source)


@pytest.mark.parametrize("partial", [False, True])
def test_a_model_without_scales_is_refused(partial):
    with Publisher(weights(), **FP8) as publisher, pytest.raises(RefitError, match=r"no place for .*weight_scale_inv"):
        Receiver(weights(), publisher.address, partial=partial)


def test_what_cannot_be_quantised_is_refused():
    with pytest.raises(RefitError, match=r"this model has none; it has h.0.attn.c_attn.weight"):
        Publisher({"h.0.attn.c_attn.weight": torch.ones(128, 128)}, **FP8)
    with pytest.raises(RefitError, match="must be 'fp8' or None"):
        Publisher(weights(), quantization="int4")
