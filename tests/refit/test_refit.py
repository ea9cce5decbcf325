"""The contract of Publisher and Receiver, over every transport."""

import logging
import os
import threading
import time
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

from pitstop.refit import Publisher, Receiver, RefitError, TornError
from pitstop.refit.receiver.target import Target
from tests.support.models import FAMILIES, random_model
from tests.support.tensors import assert_same_bits, copy_of, scramble


def weights(device, **shapes):
    return {name: torch.randn(shape, device=device) for name, shape in (shapes or {"a": (40, 30), "b": (7,)}).items()}


def refit(publisher, receiver):
    version = publisher.publish()
    assert receiver.stage() == version
    report = receiver.commit()
    assert report.version == receiver.version == version
    return report


def assert_three_refits(source, target, transport, **options):
    with Publisher(source, transport, **options) as publisher, Receiver(target, publisher.address) as receiver:
        for _ in range(3):
            scramble(source)
            report = refit(publisher, receiver)
            assert_same_bits(target, source)
    return report


def test_a_tensor_larger_than_a_bucket_is_split(via):
    source, target = (weights(via.device, embedding=(24576, 576), wide=(2, 400_000)) for _ in range(2))
    assert source["embedding"].nbytes == 54 << 20
    report = assert_three_refits(source, target, via.transport, bucket_mb=1)
    assert report.bytes == sum(tensor.nbytes for tensor in source.values())


@pytest.mark.parametrize("bucket_mb", [1e-5, 1e-4, 256])
def test_mixed_dtypes_and_odd_shapes_arrive_exactly(via, bucket_mb):
    def odd():
        kinds = [
            (torch.bfloat16, (3,)),
            (torch.float32, (5,)),
            (torch.float32, (0, 4)),
            (torch.float64, ()),
            (torch.bool, (3,)),
            (torch.int64, (2, 1, 3)),
            (torch.float8_e4m3fn, (5,)),
            (torch.float16, (1,)),
        ]
        tensors = {
            f"t{i}": torch.empty(shape, dtype=dtype, device=via.device) for i, (dtype, shape) in enumerate(kinds)
        }
        return scramble(tensors | {"transposed": torch.empty(3, 5, device=via.device).T})

    assert_three_refits(odd(), dict(reversed(odd().items())), via.transport, bucket_mb=bucket_mb)


def test_parameters_are_cast_on_publish_and_buffers_are_not(via):
    source, target = nn.BatchNorm1d(64).to(via.device), nn.BatchNorm1d(64).to(via.device)
    scramble(source.state_dict())
    with (
        Publisher(source, via.transport, dtype=torch.bfloat16) as publisher,
        Receiver(target, publisher.address) as receiver,
    ):
        assert refit(publisher, receiver).bytes == 2 * 64 * 2 + 2 * 64 * 4 + 16
    assert torch.equal(target.weight, source.weight.bfloat16().float())
    assert torch.equal(target.running_mean, source.running_mean)


def test_tied_embeddings_travel_once_and_stay_tied(via):
    source, target = (random_model("llama", seed).to(via.device) for seed in (0, 1))
    with Publisher(source, via.transport) as publisher, Receiver(target, publisher.address) as receiver:
        for _ in range(3):
            scramble(source.state_dict())
            assert refit(publisher, receiver).bytes == sum(parameter.nbytes for parameter in source.parameters())
            assert_same_bits(target.state_dict(), source.state_dict())
    assert target.lm_head.weight is target.model.embed_tokens.weight


def test_a_tied_tensor_fills_both_places_in_an_untied_model():
    source, target = random_model("llama"), random_model("llama", 1, tie_word_embeddings=False)
    assert_three_refits(source.state_dict(), target.state_dict(), "shm")


def test_untied_tensors_are_refused_by_a_tied_model():
    source, target = random_model("llama", tie_word_embeddings=False), random_model("llama")
    with (
        Publisher(source) as publisher,
        pytest.raises(RefitError, match=r"lm_head\.weight and model\.embed.* are tied"),
    ):
        Receiver(target, publisher.address)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_is_published_as_its_checkpoint(family, tmp_path):
    from safetensors.torch import load_file

    model = random_model(family)
    model.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    target, twin = scramble(copy_of(saved)), random_model(family, 1)
    with Publisher(model) as publisher:
        for destination in (target, twin):
            with Receiver(destination, publisher.address) as receiver:
                refit(publisher, receiver)
    assert_same_bits(target, saved)
    assert_same_bits(twin.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("theirs", "message"),
    [
        ({"a": (4,), "b": (4,), "c": (4,)}, "the publisher has no c"),
        ({"a": (4,)}, "no place for the publisher's b"),
        ({"a": (4,), "b": (5,)}, r"another shape for b \(\[4\] there, \[5\] here\)"),
    ],
)
def test_tensors_that_do_not_match_are_named_at_attach(theirs, message):
    with Publisher(weights("cpu", a=(4,), b=(4,))) as publisher, pytest.raises(RefitError, match=message):
        Receiver(weights("cpu", **theirs), publisher.address)


def test_a_destination_that_a_copy_would_not_fill_is_refused():
    copying = nn.Linear(2, 2)
    copying.register_state_dict_post_hook(lambda _, state, *__: state.update(bias=state["bias"].clone()))
    integers = {name: tensor.to(torch.int8) for name, tensor in copying.state_dict().items()}
    with Publisher(nn.Linear(2, 2)) as publisher:
        for target, message in ((copying, "does not give the memory of bias"), (integers, "are integers here")):
            with pytest.raises(RefitError, match=message):
                Receiver(target, publisher.address)


def test_a_compiled_model_goes_by_its_own_names():
    source, target = nn.Linear(2, 2), nn.Linear(2, 2)
    with (
        Publisher(torch.compile(source, backend="eager")) as publisher,
        Receiver(target, publisher.address) as receiver,
    ):
        refit(publisher, receiver)
    assert_same_bits(target.state_dict(), source.state_dict())


def test_a_partial_receiver_that_joins_late_gets_only_its_part_of_the_published_version(via):
    source, whole, part = weights(via.device), weights(via.device), weights(via.device, b=(7,))
    with Publisher(source, via.transport) as publisher, Receiver(whole, publisher.address) as first:
        publisher.publish()
        first.stage()
        published = copy_of(source)
        scramble(source)
        with Receiver(part, publisher.address, partial=True) as second:
            second.stage()
            assert second.commit().bytes == 32
            first.commit()
            assert_same_bits(whole, published)
            assert torch.equal(part["b"], published["b"])
            refit(publisher, first)
            second.stage()
            second.commit()
    assert_same_bits(whole, source)
    assert torch.equal(part["b"], source["b"])


def test_staging_changes_no_weight_and_outlasts_later_publishes(via):
    source, target = weights(via.device), weights(via.device)
    before, first = copy_of(target), copy_of(source)
    with Publisher(source, via.transport) as publisher, Receiver(target, publisher.address) as receiver:
        publisher.publish()
        receiver.stage()
        for _ in range(3):
            scramble(source)
            publisher.publish()
        assert_same_bits(target, before)
        assert receiver.commit().version == 1
        assert_same_bits(target, first)
        assert receiver.stage() == 4


def test_a_staged_version_can_be_committed_after_the_publisher_has_closed(via):
    source, target = weights(via.device), weights(via.device)
    with Publisher(source, via.transport) as publisher:
        receiver = Receiver(target, publisher.address)
        publisher.publish()
        receiver.stage()
    with receiver:
        receiver.commit()
    assert_same_bits(target, source)


def test_stage_waits_for_a_version_and_gives_up_at_its_deadline(via):
    source = weights(via.device)
    with Publisher(source, via.transport) as publisher:
        with Receiver(weights(via.device), publisher.address, timeout_s=0.3) as receiver:
            with pytest.raises(RefitError, match=r"publisher rank 0 at 127\.0\.0\.1"):
                receiver.stage()
            with pytest.raises(RefitError, match="nothing is staged"):
                receiver.commit()
        with Receiver(weights(via.device), publisher.address) as receiver:
            threading.Timer(0.1, publisher.publish, [7]).start()
            assert receiver.stage(7) == 7
            publisher.publish()
            with pytest.raises(RefitError, match="version 7 is gone"):
                receiver.stage(7)


def damage(region):
    region.data[-20] ^= 1
    if region.data.is_cuda:
        torch.cuda.synchronize()
    if region.handle.endswith(b".safetensors"):
        with Path(os.fsdecode(region.handle)).open("r+b") as file:
            file.seek(-20, os.SEEK_END)
            file.write(region.data[-20:].numpy())


def test_a_damaged_snapshot_is_refused_and_the_next_version_is_taken(via):
    source, target = weights(via.device), weights(via.device)
    before = copy_of(target)
    with (
        Publisher(source, via.transport, bucket_mb=1e-3) as publisher,
        Receiver(target, publisher.address) as receiver,
    ):
        publisher.publish()
        damage(publisher._store._newest.region)
        with pytest.raises(RefitError, match=r"wrong digest.* b$"):
            receiver.stage()
        with pytest.raises(RefitError, match="nothing is staged"):
            receiver.commit()
        assert_same_bits(target, before)
        refit(publisher, receiver)
    assert_same_bits(target, source)


def test_an_expired_lease_is_overwritten_and_its_commit_refused():
    source, target = weights("cpu"), weights("cpu")
    before = copy_of(target)
    with Publisher(source, "shm") as publisher, Receiver(target, publisher.address, timeout_s=0.5) as receiver:
        publisher.publish()
        receiver.stage()
        time.sleep(0.6)
        scramble(source)
        publisher.publish()
        with pytest.raises(RefitError, match="lease ran out"):
            receiver.commit()
        assert_same_bits(target, before)


def test_a_snapshot_overwritten_during_the_write_is_reported_as_torn(monkeypatch):
    source, target = weights("cpu"), weights("cpu")
    with Publisher(source, "shm") as publisher, Receiver(target, publisher.address, timeout_s=0.5) as receiver:
        with monkeypatch.context() as patch:
            patch.setattr(Target, "write", lambda *_: (time.sleep(0.6), publisher.publish()))
            with pytest.raises(TornError):
                refit(publisher, receiver)
        assert receiver.version is None
        refit(publisher, receiver)


def test_tensors_that_are_replaced_on_either_side_are_followed(via):
    source, target = nn.Linear(8, 8, device=via.device), nn.Linear(8, 8, device=via.device)
    with Publisher(source, via.transport) as publisher, Receiver(target, publisher.address) as receiver:
        for _ in range(3):
            source.weight = nn.Parameter(torch.randn_like(source.weight))
            target.weight.data = torch.randn_like(target.weight)
            refit(publisher, receiver)
            assert_same_bits(target.state_dict(), source.state_dict())
        source.bias = nn.Parameter(torch.zeros(9))
        with pytest.raises(RefitError, match="of bias has changed"):
            publisher.publish()


def test_a_version_staged_while_the_memory_is_released_is_written_where_it_comes_back(via):
    source, target = weights(via.device), weights(via.device)
    with Publisher(source, via.transport) as publisher, Receiver(target, publisher.address) as receiver:
        for _ in range(3):
            for tensor in target.values():
                tensor.untyped_storage().resize_(0)
            scramble(source)
            receiver.stage(publisher.publish())
            for tensor in target.values():
                tensor.untyped_storage().resize_(tensor.nbytes)
            receiver.commit()
            assert_same_bits(target, source)


def test_a_publisher_keeps_alive_neither_the_models_old_tensors_nor_a_snapshot_that_it_has_recut():
    source = weights("cpu")
    with Publisher(source, "nixl") as publisher:
        publisher.publish()
        old = [weakref.ref(data.untyped_storage()) for data in (source["a"], publisher._store._newest.region.data)]
        source["a"] = source["a"].clone()
        with Receiver({"b": torch.zeros(7)}, publisher.address, partial=True) as receiver:
            receiver.stage()
            assert [storage() for storage in old] == [None, None]


def test_a_model_that_computes_its_state_afresh_is_published_afresh():
    source, target = nn.Linear(8, 8), nn.Linear(8, 8)
    source.register_state_dict_post_hook(lambda _, state, *__: state.update(weight=2 * state["weight"]))
    with Publisher(source) as publisher, Receiver(target, publisher.address) as receiver:
        for _ in range(3):
            scramble(dict(source.named_parameters()))
            refit(publisher, receiver)
            assert torch.equal(target.weight, 2 * source.weight)


def test_snapshots_and_descriptors_do_not_pile_up(via):
    import psutil

    source, target = weights(via.device), weights(via.device)
    with Publisher(source, via.transport) as publisher, Receiver(target, publisher.address) as receiver:
        opened = []
        for _ in range(60):
            publisher.publish()
            receiver.stage()
            publisher.publish()
            receiver.commit()
            opened.append(psutil.Process().num_fds())
        assert len(publisher._store._snapshots.all) <= 3
    assert opened[-1] <= opened[29] + 4


@pytest.mark.parametrize(
    ("device", "chosen"), [("cpu", "shm"), pytest.param("cuda", "cuda_ipc", marks=pytest.mark.gpu)]
)
def test_auto_says_what_it_chose(device, chosen, caplog):
    with caplog.at_level(logging.INFO, "pitstop.refit"), Publisher(weights(device)) as publisher:
        assert publisher.transport == chosen and chosen in caplog.text
        with Receiver(weights(device), publisher.address) as receiver:
            assert refit(publisher, receiver).transport == chosen


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transport": "pigeon"}, "choose from auto, collective, cuda_ipc, disk, nixl, shm"),
        ({"transport": "os:getcwd"}, "not a subclass"),
        ({"transport": "disk", "mode": "streamed"}, "cannot stream; use shm"),
        ({"transport": "cuda_ipc"}, "needs the weights on a GPU; use shm"),
        ({"bucket_mb": 0}, "bucket_mb"),
        ({"delta": True}, "delta must be 'auto', 'on' or 'off'"),
        ({"delta": "on", "mode": "streamed"}, "the streamed mode takes none"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(RefitError, match=message):
        Publisher(weights("cpu"), **options)


def test_versions_must_rise():
    with Publisher(weights("cpu")) as publisher:
        assert [publisher.publish(0), publisher.publish(), publisher.publish(5)] == [0, 1, 5]
        with pytest.raises(RefitError, match="5 cannot follow 5"):
            publisher.publish(5)
