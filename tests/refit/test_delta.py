"""The delta codec, and refits that use it."""

import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pitstop.refit import Publisher, Receiver, RefitError
from pitstop.refit.ops import delta
from pitstop.refit.receiver import staging_buffer
from tests.refit.test_refit import refit
from tests.support.tensors import assert_same_bits, copy_of, nudge, scramble


def weights(device="cpu", rows=256):
    shapes = {"a": (rows, 1024), "b": (rows, 512), "norm": (100,)}
    return {name: torch.randn(shape, device=device).bfloat16() for name, shape in shapes.items()}


def size(tensors):
    return sum(tensor.nbytes for tensor in tensors.values())


@given(
    words=st.integers(1, 400).map(lambda n: 8 * n),
    share=st.sampled_from([0, 0.001, 0.05, 0.5, 0.97, 1]),
    reach=st.sampled_from([2, 300, 2**15]),
    stretch=st.sampled_from([64, 1024, 2**21]),
    seed=st.integers(0, 2**31),
)
def test_a_patch_gives_the_new_bytes_exactly_or_is_no_smaller_than_them(words, share, reach, stretch, seed):
    torch.manual_seed(seed)
    old = torch.randint(-(2**15), 2**15, (words,), dtype=torch.int16)
    new = old + torch.randint(-reach, reach, (words,), dtype=torch.int16) * (torch.rand(words) < share)
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(delta, "stretch_bytes", lambda _: stretch)
        patch = delta.encode(old.view(torch.uint8), new.view(torch.uint8))
    if patch is None:
        assert (new != old).any()
    else:
        delta.apply(patch, old.view(torch.uint8))
        assert len(patch) < new.nbytes and torch.equal(old, new)


@given(place=st.integers(0, 10**6), value=st.integers(1, 255), cut=st.booleans())
def test_a_damaged_patch_is_refused_or_stays_inside_its_bucket(place, value, cut):
    torch.manual_seed(0)
    memory = torch.zeros(3, 4096, dtype=torch.uint8)
    patch = bytearray(delta.encode(memory[1], (torch.rand(4096) < 0.02).to(torch.uint8)))
    patch[place % len(patch)] ^= value
    try:
        delta.apply(bytes(patch[: place % len(patch)] if cut else patch), memory[1])
    except RefitError as error:
        assert "cannot apply a delta" in str(error)
    assert not memory[0].any() and not memory[2].any()


def test_one_weight_in_a_hundred_moved_by_its_last_bit_travels_eighty_times_smaller(via):
    source, target = weights(via.device), weights(via.device)
    with (
        Publisher(source, via.transport, delta="on", bucket_mb=0.25) as publisher,
        Receiver(target, publisher.address) as receiver,
    ):
        dense = refit(publisher, receiver).bytes
        for _ in range(3):
            nudge(source, 0.01)
            assert 0 < refit(publisher, receiver).bytes < dense / 80
            assert_same_bits(target, source)
        assert refit(publisher, receiver).bytes == 0


@pytest.mark.parametrize("transport", ["nixl", "collective", "disk"])
def test_after_a_hundred_deltas_the_weights_are_the_trainers_after_the_cast(transport):
    master = {name: torch.randn(tensor.shape) for name, tensor in weights(rows=16).items()}
    target = weights(rows=16)
    with (
        Publisher(master, transport, delta="on", dtype=torch.bfloat16) as publisher,
        Receiver(target, publisher.address) as receiver,
    ):
        refit(publisher, receiver)
        for _ in range(100):
            for tensor in master.values():  # every master weight moves, and few move far enough to round differently
                tensor.mul_(1 + 2e-4 * torch.randn_like(tensor))
            assert 0 < refit(publisher, receiver).bytes < size(target) / 10
        assert len(publisher._store._snapshots.all) == 2
    assert_same_bits(target, {name: tensor.bfloat16() for name, tensor in master.items()})


def test_bits_are_compared_and_not_values():
    source = {"a": torch.zeros(4096), "flags": torch.zeros(33, dtype=torch.bool), "count": torch.tensor(0)}
    target = scramble(copy_of(source))
    with Publisher(source, "nixl", delta="on") as publisher, Receiver(target, publisher.address) as receiver:
        refit(publisher, receiver)
        for value in (-0.0, torch.nan, -torch.nan, torch.inf, 1e-45):
            source["a"][7], source["flags"][32], source["count"][()] = value, value > 0, 2**40
            assert 0 < refit(publisher, receiver).bytes < 256
            assert_same_bits(target, source)


@pytest.mark.parametrize("bucket_mb", [0.1, 256])
def test_a_tensor_that_has_wholly_changed_costs_its_own_size_and_no_more(bucket_mb):
    source, target = weights(), weights()
    with (
        Publisher(source, "nixl", delta="on", bucket_mb=bucket_mb) as publisher,
        Receiver(target, publisher.address) as receiver,
    ):
        dense = refit(publisher, receiver).bytes
        nudge(source, 0.01)["b"].view(torch.int16).random_()
        assert refit(publisher, receiver).bytes < 1.03 * source["b"].nbytes
        assert_same_bits(target, source)
        for tensor in source.values():
            tensor.view(torch.int16).random_()
        assert refit(publisher, receiver).bytes <= dense
        assert_same_bits(target, source)


def test_a_receiver_on_another_base_gets_a_full_refit_and_then_deltas_again():
    source, steady, lagging = weights(), weights(), weights()
    with (
        Publisher(source, "nixl", delta="on", relay=False) as publisher,
        Receiver(steady, publisher.address) as first,
        Receiver(lagging, publisher.address) as second,
    ):
        dense, sent = refit(publisher, first).bytes, []
        for takes_part in (True, False, True, True):
            nudge(source, 0.01)
            publisher.publish()  # a version that nobody takes is no base
            nudge(source, 0.01)
            assert refit(publisher, first).bytes < dense / 40
            if takes_part:
                second.stage()
                sent.append(second.commit().bytes)
                assert_same_bits(lagging, source)
    assert sent[:2] == [dense, dense] and sent[2] < dense / 40


def test_a_delta_is_absolute_once_staged_so_it_can_be_staged_and_committed_again():
    source, target = weights(), weights()
    with Publisher(source, "nixl", delta="on") as publisher, Receiver(target, publisher.address) as receiver:
        refit(publisher, receiver)
        nudge(source, 0.01)
        receiver.stage(publisher.publish())
        for _ in range(2):
            scramble(target)  # as when an engine has released its memory
            receiver.stage()
            assert receiver.commit().bytes == 0
            assert_same_bits(target, source)


@pytest.mark.parametrize("where", ["base at the publisher", "base at the receiver", "patch"])
def test_damage_anywhere_in_a_delta_costs_only_whole_buckets(where, monkeypatch):
    source, target = weights(), weights()
    with (
        Publisher(source, "nixl", delta="on", bucket_mb=0.125) as publisher,
        Receiver(target, publisher.address) as receiver,
    ):
        dense = refit(publisher, receiver).bytes
        patches = publisher._store._deltas
        write = patches._write_region
        match where:
            case "base at the publisher":
                publisher._store._newest.region.data[1000] ^= 1
            case "base at the receiver":
                receiver._staged_refit._buffer._data.region.data[1000] ^= 1
            case "patch":
                monkeypatch.setattr(patches, "_write_region", lambda packed: write(packed.flip(0)))
        nudge(source, 0.01)
        assert 2**17 < refit(publisher, receiver).bytes <= (dense if where == "patch" else dense / 4)
    assert_same_bits(target, source)


@pytest.mark.parametrize("transport", ["nixl", "collective", "disk"])
def test_patches_that_a_later_version_replaces_cost_only_whole_buckets(transport, monkeypatch):
    source, slow = weights(), weights()
    with (
        Publisher(source, transport, delta="on", relay=False) as publisher,
        Receiver(weights(), publisher.address) as first,
        Receiver(slow, publisher.address) as second,
    ):
        refit(publisher, first)
        second.stage()
        nudge(source, 0.001)
        refit(publisher, first)
        expected, copy = copy_of(source), second._client.reader.copy

        def overtaken(*arguments):
            monkeypatch.undo()
            nudge(source, 0.1)
            refit(publisher, first)
            copy(*arguments)

        monkeypatch.setattr(second._client.reader, "copy", overtaken)
        assert second.stage() == 2 and second.commit().bytes >= size(source)
    assert_same_bits(slow, expected)


def test_deltas_leave_whole_versions_on_disk_and_nothing_else(tmp_path):
    source, target = weights(), weights()
    with (
        Publisher(source, "disk", delta="on", folder=tmp_path) as publisher,
        Receiver(target, publisher.address) as receiver,
    ):
        for _ in range(4):
            nudge(source, 0.01)
            sent = refit(publisher, receiver).bytes
        [deltas] = tmp_path.glob("deltas-*")
        assert deltas.stat().st_size == pytest.approx(sent, abs=64)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["version-000003", "version-000004"]
    assert_same_bits(target, source)


def test_auto_takes_deltas_only_on_a_slow_link_and_only_while_they_are_small(monkeypatch):
    source, target = weights(), weights()
    with Publisher(source, "nixl") as publisher, Receiver(target, publisher.address) as receiver:

        def sent_after(share):
            nudge(source, share)
            sent = refit(publisher, receiver).bytes
            assert_same_bits(target, source)
            return sent

        with monkeypatch.context() as patch:
            patch.setattr(staging_buffer, "_FAST_LINK", 1)  # whatever this machine is busy with
            dense = sent_after(0.01)
            assert sent_after(0.01) == dense and len(publisher._store._snapshots.all) == 1

        copy = receiver._client.reader.copy

        def slowly(reads, *rest):
            time.sleep(sum(span.nbytes for read in reads for span in read.spans) / 1e6)
            copy(reads, *rest)

        monkeypatch.setattr(receiver._client.reader, "copy", slowly)
        assert sent_after(0.01) == dense  # by which it learns of the link
        assert sent_after(0.01) < dense / 80
        for tensor in source.values():
            tensor.view(torch.int16).random_()
        monkeypatch.setattr(
            publisher._store._deltas, "_make", lambda *_: pytest.fail("the sample should have sufficed")
        )
        assert sent_after(0) == dense
