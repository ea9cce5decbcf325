"""Tensors that never change travel once, unless a receiver may have lost them."""

import asyncio
from contextlib import contextmanager

import pytest
import torch
from torch import nn

from pitstop.refit import Publisher, Receiver, TornError, load_published
from pitstop.refit.model.inventory import StateDictView
from pitstop.refit.publisher.server import stage_replica
from pitstop.refit.receiver import staging_buffer
from pitstop.refit.receiver.target import Target
from pitstop.refit.receiver.worker import RefitWorker
from tests.support.tensors import assert_same_bits, copy_of, nudge, scramble

SHAPES = {"embedding": (96, 80), "q": (32, 80), "k": (16, 80), "norm": (80,), "scale": ()}
Q_BYTES, ALL_BYTES = 2 * 32 * 80, 2 * 145 * 80 + 16
MODES = [
    pytest.param({"transport": "shm"}, id="mapped"),
    pytest.param({"transport": "disk"}, id="copied"),
    pytest.param({"transport": "shm", "mode": "streamed"}, id="streamed"),
]


def weights(device="cpu"):
    return {name: torch.randn(shape, device=device).bfloat16() for name, shape in SHAPES.items()}


def publishing(source, **options):
    """Only `q` changes."""
    return Publisher(StateDictView(source, fixed=SHAPES.keys() - {"q"}), **options)


def refit(publisher, receiver, source):
    nudge({"q": source["q"]}, 0.02)
    receiver.stage(publisher.publish())
    report = receiver.commit()
    receiver.verify()
    return report.bytes


@contextmanager
def settled(options, device="cpu"):
    source, target = weights(device), weights(device)
    with publishing(source, **options) as publisher, Receiver(target, publisher.address) as receiver:
        assert [refit(publisher, receiver, source) for _ in range(2)] == [ALL_BYTES, Q_BYTES]
        yield source, target, publisher, receiver


@pytest.mark.parametrize(
    "options", [{"delta": "off"}, {"delta": "auto"}, {"delta": "on"}, {"mode": "streamed"}], ids=str
)
def test_they_are_sent_and_written_once(via, options, monkeypatch):
    # Otherwise, on a busy machine, `auto` would take the link for a slow one.
    monkeypatch.setattr(staging_buffer, "_SHORT_S", 1e9)
    if (via.transport, options) == ("disk", {"mode": "streamed"}):
        pytest.skip("disk cannot stream")
    source, target = weights(via.device), weights(via.device)
    with (
        publishing(source, transport=via.transport, bucket_mb=0.004, **options) as publisher,
        Receiver(target, publisher.address) as receiver,
    ):
        assert refit(publisher, receiver, source) == ALL_BYTES
        for _ in range(2):  # deltas take turns between two snapshots
            sent = refit(publisher, receiver, source)
            assert 0 < sent < Q_BYTES / 2 if options.get("delta") == "on" else sent == Q_BYTES
            assert_same_bits(target, source)

        target["k"][-1] = 7
        with pytest.raises(TornError, match=r"in k$"):
            refit(publisher, receiver, source)
        assert torch.equal(target["q"], source["q"]) and (target["k"][-1] == 7).all()
        refit(publisher, receiver, source)
        assert_same_bits(target, source)
        if "mode" not in options:
            with Receiver(late := weights(via.device), publisher.address) as newcomer:
                newcomer.stage()
                assert newcomer.commit().bytes == ALL_BYTES
            assert_same_bits(late, source)


def test_a_snapshot_takes_them_once(via):
    source, target = weights(via.device), weights(via.device)
    with publishing(source, transport=via.transport) as publisher:
        publisher.publish()
        first = copy_of(source)
        for _ in range(2):
            scramble(source)
            publisher.publish()
        with Receiver(target, publisher.address) as receiver:
            receiver.stage()
            receiver.commit()
    assert_same_bits(target, first | {"q": source["q"]})


def replaced(target, receiver):
    target["k"] = torch.cat([target["k"][:1], torch.zeros_like(target["k"][1:])])


def reloaded(target, receiver):
    scramble({"embedding": target["embedding"]})


def distrusted(target, receiver):
    target["k"][-1] = torch.nan
    receiver.distrust_model()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("options", MODES)
@pytest.mark.parametrize("lose", [replaced, reloaded, distrusted])
def test_a_model_that_lost_them_before_or_after_staging_gets_them_again(options, lose, device):
    with settled(options, device) as (source, target, publisher, receiver):
        lose(target, receiver)
        refit(publisher, receiver, source)
        assert_same_bits(target, source)

        scramble({"q": source["q"]})
        receiver.stage(publisher.publish())
        lose(target, receiver)
        assert receiver.commit().bytes == (Q_BYTES if options["transport"] == "disk" else ALL_BYTES)
        assert_same_bits(target, source)

        assert refit(publisher, receiver, source) == Q_BYTES
        assert_same_bits(target, source)


def test_an_engine_that_gave_up_its_memory_gets_them_again():
    source, target, worker = weights(), weights(), RefitWorker()
    with publishing(source) as publisher:
        worker.attach(target, None, publisher.address, "engine", 30)
        for _ in range(3):
            worker.discard()
            target["k"][-1] = torch.nan
            asyncio.run(stage_replica(publisher.address, "engine", 1, version := publisher.publish(), 30))
            worker.commit(version)
            assert_same_bits(target, source)


@pytest.mark.parametrize("options", MODES)
def test_a_torn_model_gets_them_again(options, monkeypatch):
    with settled(options) as (source, target, publisher, receiver):
        with monkeypatch.context() as patch, pytest.raises(TornError):
            patch.setattr(Target, "write", lambda *_: (target["k"][-1].zero_(), 1 / 0))
            refit(publisher, receiver, source)
        assert refit(publisher, receiver, source) == ALL_BYTES
        assert_same_bits(target, source)


class Fused(nn.Module):
    """Holds q and k as one parameter, and doubles the tensors in `computed`, which a replay cannot do."""

    def __init__(self, computed):
        super().__init__()
        self.qk, self.embedding = nn.Parameter(torch.randn(48, 80)), nn.Parameter(torch.randn(96, 80))
        self.computed = computed

    @property
    def places(self):
        return {"q": self.qk.data[:32], "k": self.qk.data[32:], "embedding": self.embedding.data}

    def load(self, tensors):
        for name, tensor in tensors:
            if name in self.places:
                self.places[name].copy_(tensor * 2 if name in self.computed else tensor)


@pytest.mark.parametrize("options", MODES)
@pytest.mark.parametrize("computed", [[], ["embedding"], ["q"], ["q", "k"]], ids=str)
def test_a_fused_parameter_is_right_whichever_of_its_parts_go_through_the_loader(options, computed):
    source, engine, expected = weights(), Fused(computed), Fused(computed)
    with (
        publishing(source, **options) as publisher,
        Receiver(engine, publisher.address, loader=engine.load, partial=True) as receiver,
    ):
        for _ in range(3):
            sent = refit(publisher, receiver, source)
            expected.load(source.items())
            assert_same_bits(engine.places, expected.places)
    loader_needs_k = computed == ["q", "k"] and options["transport"] != "disk"  # which has it in its staging buffer
    assert sent > Q_BYTES if loader_needs_k else sent == Q_BYTES


def test_another_kind_of_receiver_joins_and_every_stored_version_is_whole(tmp_path):
    with settled({"transport": "disk", "folder": tmp_path}) as (source, target, publisher, receiver):
        part = {name: torch.zeros_like(source[name]) for name in ("q", "norm")}
        with Receiver(part, publisher.address, partial=True) as other:
            for _ in range(3):
                other.stage()
                other.commit()
                assert_same_bits(part, {name: source[name] for name in part})
                sent = refit(publisher, receiver, source)
                assert_same_bits(target, source)
                assert_same_bits(load_published(tmp_path / f"version-{publisher.version:06}"), source)
        assert sent == Q_BYTES


def test_a_newcomer_gets_them_from_a_receiver_that_took_them_long_ago():
    with settled({"transport": "collective"}) as (source, _, publisher, receiver):
        refit(publisher, receiver, source)
        with Receiver(late := weights(), publisher.address) as newcomer:
            newcomer.stage()
            assert newcomer.commit().relayed == ALL_BYTES
        assert_same_bits(late, source)
