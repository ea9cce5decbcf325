"""A receiver stages on its GPU where there is room, and else in pinned host memory, before it would stream."""

from types import SimpleNamespace

import pytest
import torch

from pitstop.refit import Publisher, Receiver, RefitError, TornError, transports
from pitstop.refit.layout.buckets import Bucket
from pitstop.refit.ops import memory
from pitstop.refit.receiver.staging_buffer import StagingBuffer
from pitstop.refit.transports import nixl
from tests.refit.test_refit import refit, weights
from tests.support.tensors import assert_same_bits, nudge


@pytest.mark.parametrize(
    ("transport", "options", "gpu_free", "host_free", "place"),
    [
        ("nixl", {}, 200, 0, "cuda:1"),
        ("nixl", {}, 100, 400, "cpu"),
        ("nixl", {}, 100, 200, None),  # the other GPU's rank may want as much
        ("nixl", {"may_stream": False}, 100, 0, "cpu"),
        ("nixl", {"stage_on_host": True}, 200, 400, "cpu"),
        ("collective", {"stage_on_host": True}, 200, 400, "cuda:1"),
        ("collective", {}, 100, 400, None),
    ],
)
def test_where_a_rank_stages_100_bytes(transport, options, gpu_free, host_free, place, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: gpu_free if device.type == "cuda" else host_free)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    offer = SimpleNamespace(**{"delta": "off", "may_stream": True, "stage_on_host": False} | options)
    client = SimpleNamespace(address=None, senders=[SimpleNamespace(buckets=[Bucket(0, 100, [])])])
    backend = transports.find(transport)(transports.Settings("127.0.0.1"))
    buffer = StagingBuffer(client, backend, None, offer, torch.device("cuda:1"))
    assert buffer.room_for([SimpleNamespace(on_gpu=True)]) == (place and torch.device(place))


@pytest.mark.gpu
@pytest.mark.parametrize("delta", ["off", "on"])
def test_versions_that_are_staged_on_the_host_arrive_relay_and_are_read_back(delta):
    def made():
        return {name: tensor.bfloat16() for name, tensor in weights("cuda", big=(8192, 4096), odd=(7,)).items()}

    source, targets = made(), [made(), made()]
    targets[1]["big"] = targets[1]["big"].float()
    with (
        Publisher(source, "nixl", stage_on_host=True, delta=delta) as publisher,
        Receiver(targets[0], publisher.address) as first,
        Receiver(targets[1], publisher.address) as second,
    ):
        for _ in range(3):
            nudge(source, 0.01)
            report = refit(publisher, first)
            second.stage()
            assert second.commit().relayed
            first.verify()
            second.verify()
            assert_same_bits(targets[0], source)
            assert torch.equal(targets[1]["big"], source["big"].float())
        assert report.mode == "staged" and (report.bytes < source["big"].nbytes // 10) == (delta == "on")
        assert first._staged_refit._buffer._data.region.data.is_pinned()
        targets[0]["big"][5, 5] += 1
        with pytest.raises(TornError, match="big"):
            first.verify()


def test_both_sides_take_the_nixl_plugin_that_the_publisher_names(monkeypatch):
    with pytest.raises(RefitError, match=r"NIXL has no plugin 'efa'; it has .*UCX"):
        Publisher(weights("cpu"), "nixl", nixl_plugin="efa")
    monkeypatch.setattr(nixl, "_check_plugin", lambda name: None)
    with Publisher(weights("cpu"), "nixl", nixl_plugin="efa") as publisher:
        with Receiver(weights("cpu"), publisher.address) as receiver:
            assert receiver._transport.settings.nixl_plugin == "efa"
        with pytest.raises(RefitError, match=r"NIXL could not offer .* through efa"):
            publisher.publish()
