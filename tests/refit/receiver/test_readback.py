"""After a commit, `verify` finds every way in which the model can differ from the version."""

import functools
from contextlib import contextmanager

import pytest
import torch

from pitstop.refit import Publisher, Receiver, RefitError, TornError
from pitstop.refit.ops.copies import Copies
from pitstop.refit.publisher import snapshots, store
from pitstop.refit.receiver import readback
from pitstop.refit.receiver.target import Target
from tests.refit.model.test_trace import Engine, checkpoint
from tests.refit.test_refit import refit, weights
from tests.support.tensors import scramble

MODES = ["staged", "streamed"]


def tensors(device, dtype=torch.bfloat16):
    """Some are of odd sizes, one is cut between buckets, and one is not dense."""
    shapes = {"odd": (3, 5), "large": (96, 64), "scalar": ()}
    made = {name: torch.randn(shape, device=device).to(dtype) for name, shape in shapes.items()}
    return made | {"transposed": torch.randn(8, 16, device=device).to(dtype).T}


@contextmanager
def refitted(source, target, transport="shm", loader=None, **options):
    with (
        Publisher(source, transport, bucket_mb=0.004, **options) as publisher,
        Receiver(target, publisher.address, loader=loader) as receiver,
    ):

        def stage():
            scramble(source)
            receiver.stage(publisher.publish())

        stage()
        receiver.commit()
        receiver.verify()
        yield stage, receiver


def flip_a_bit(tensor):
    tensor[(-1,) * tensor.ndim].view(torch.int16 if tensor.itemsize == 2 else torch.int32).bitwise_xor_(1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("mode", MODES)
def test_one_wrong_bit_is_found_in_any_tensor_and_the_next_refit_mends_it(via, mode, dtype):
    if (via.transport, mode) == ("disk", "streamed"):
        pytest.skip("disk does not stream")
    source, target = tensors(via.device, dtype), tensors(via.device)
    with refitted(source, target, via.transport, mode=mode) as (stage, receiver):
        for name, tensor in target.items():
            stage()
            version = receiver.commit().version
            receiver.verify()
            flip_a_bit(tensor)
            with pytest.raises(TornError, match=f"differ from version {version} in {name}$"):
                receiver.verify()
            assert receiver.version is None


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("silent", [(Target, "write"), (Receiver, "write")], ids=["target", "receiver"])
def test_a_commit_that_writes_nothing_is_found(mode, silent, monkeypatch):
    with refitted(tensors("cpu"), tensors("cpu"), mode=mode) as (stage, receiver):
        stage()
        monkeypatch.setattr(*silent, lambda *_: None)
        receiver.commit()
        with pytest.raises(TornError, match="odd, large, scalar, transposed"):
            receiver.verify()


def test_it_does_not_rely_on_the_copies_that_wrote_the_model(monkeypatch):
    with refitted(tensors("cpu"), tensors("cpu")) as (stage, receiver):
        stage()
        monkeypatch.setattr(Copies, "run", lambda _: None)
        receiver.commit()
        with pytest.raises(TornError, match="odd, large, scalar, transposed"):
            receiver.verify()


def test_bytes_that_are_damaged_between_staging_and_the_commit_are_found():
    with refitted(tensors("cpu"), tensors("cpu"), "nixl") as (stage, receiver):
        stage()
        flip_a_bit(receiver._staged_refit._replay.sources["large"][0].data)
        receiver.commit()
        with pytest.raises(TornError, match=r"in large$"):
            receiver.verify()
        stage()
        receiver.commit()
        receiver.verify()


def test_a_commit_into_memory_that_the_model_no_longer_uses_is_found(monkeypatch):
    engine = Engine()
    with refitted(checkpoint(), engine, loader=engine.load_weights) as (stage, receiver):
        engine.o.data = engine.o.data.clone()
        monkeypatch.setattr(Target, "track_changes", lambda _: None)
        stage()
        receiver.commit()
        with pytest.raises(TornError, match=r"in o$"):
            receiver.verify()


@pytest.mark.parametrize("transport", ["shm", "nixl"])
def test_a_model_that_has_changed_its_dtype_since_staging_passes(transport):
    engine = Engine()
    with refitted(checkpoint(), engine, transport, engine.load_weights) as (stage, receiver):
        stage()
        engine.bfloat16()
        receiver.commit()
        receiver.verify()
        flip_a_bit(engine.qk.data)
        with pytest.raises(TornError, match=r"in k$"):
            receiver.verify()


def test_a_loader_that_skips_a_tensor_which_it_transforms_tears_the_commit():
    engine = Engine(o=lambda engine, tensor: Engine.load_o(engine, tensor * 2))
    with refitted(checkpoint(), engine, loader=engine.load_weights) as (stage, receiver):
        engine.handlers["o"] = lambda *_: None
        stage()
        with pytest.raises(TornError, match="loader did not write o"):
            receiver.commit()


def test_a_loader_that_was_never_called_is_found(monkeypatch):
    engine = Engine(o=lambda engine, tensor: Engine.load_o(engine, tensor * 2))
    with refitted(checkpoint(), engine, loader=engine.load_weights) as (stage, receiver):
        monkeypatch.setattr(Target, "_load", lambda *_: None)
        stage()
        receiver.commit()
        with pytest.raises(TornError, match=r"in o$"):
            receiver.verify()


def test_there_is_nothing_to_verify_before_a_version_is_staged():
    with (
        Publisher(tensors("cpu")) as publisher,
        Receiver(tensors("cpu"), publisher.address) as receiver,
        pytest.raises(RefitError, match="nothing to verify"),
    ):
        receiver.verify()


@pytest.mark.parametrize(("dtype", "passes"), [(torch.float32, 0), (torch.bfloat16, 1)])
def test_a_mapped_snapshot_is_read_once_unless_it_is_cast_and_damage_is_found_either_way(dtype, passes, monkeypatch):
    device, transport = ("cuda", "cuda_ipc") if torch.cuda.is_available() else ("cpu", "shm")
    for module in (readback, store):  # as on a GPU
        monkeypatch.setattr(module, "method_for", lambda _: "mix")
    monkeypatch.setattr(snapshots, "digest", functools.partial(snapshots.digest, method="mix"))
    source = weights(device, big=(300, 1000), odd=(7,), small=(12,))
    target = {name: torch.zeros_like(tensor, dtype=dtype) for name, tensor in source.items()}
    with Publisher(source, transport, bucket_mb=0.5) as publisher, Receiver(target, publisher.address) as receiver:
        verify, calls = receiver._client.verify, []
        monkeypatch.setattr(receiver._client, "verify", lambda *arguments: calls.append(verify(*arguments)))
        refit(publisher, receiver)
        receiver.verify()
        assert len(calls) == passes
        publisher.publish()
        publisher._store._newest.shards[-1].data.view(torch.int32)[3] ^= 1
        with pytest.raises(RefitError, match=r"wrong digest: .* small"):
            receiver.stage()
