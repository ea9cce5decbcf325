"""verl's NIXL checkpoint engine on a CPU, as a peer to time beside ours.

    make .engines/verl/ready

Give each side a process of its own: making one patches torch and replaces modules for the rest of that process.
verl allocates its buckets, connects and disconnects around every refit. Here that happens once, in its favour.
"""

import asyncio
import os
import sys
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock, patch

import torch

SITE = Path(__file__).resolve().parents[2] / ".engines" / "verl"

# Importing the engine imports these, for verl's trainer and servers. A refit runs none of them.
UNUSED = (
    "fastapi",
    "omegaconf",
    "uvicorn",
    "verl.protocol",
    "verl.single_controller.base",
    "verl.single_controller.base.decorator",
    "verl.single_controller.ray",
    "verl.workers.config",
    "verl.workers.config.rollout",
    "verl.workers.rollout.base",
    "verl.workers.rollout.hf_rollout",
    "verl.workers.rollout.naive",
    "verl.workers.rollout.replica",
)


def _engine_class():
    if not (SITE / "verl").is_dir():
        raise ModuleNotFoundError(f"verl is not in {SITE}: run `make .engines/verl/ready`")
    # Last, so that the packages of this environment come before the versions that verl's trainer needs.
    sys.path.append(str(SITE))
    sys.modules.update({name: MagicMock() for name in UNUSED})
    # Ray would find the node's address by probing an outside one.
    sys.modules["ray"] = MagicMock(**{"util.get_node_ip_address.return_value": "127.0.0.1"})
    # cupy only allocates buckets on a GPU.
    sys.modules["cupy"] = ModuleType("cupy")
    # verl calls this for every bucket, and it raises without a GPU.
    torch.cuda.synchronize = lambda: None
    # UCX listens on every interface unless its environment says otherwise.
    os.environ["UCX_NET_DEVICES"] = "lo"
    os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")

    from verl.checkpoint_engine.nixl_checkpoint_engine import NIXLCheckpointEngine

    return NIXLCheckpointEngine


def _sleeping_progress_thread():
    """NIXL's Python API fixes the delay at 0, so it is changed on the way to the bindings."""
    from nixl import _bindings

    make_agent = _bindings.nixlAgent

    def make_calm_agent(name, config):
        config.pthrDelay = 100_000
        return make_agent(name, config)

    return patch.object(_bindings, "nixlAgent", make_calm_agent)


def _unpinned_zeros():
    """verl pins its buckets in host memory, which needs a GPU."""
    zeros = torch.zeros
    return patch.object(torch, "zeros", lambda *size, pin_memory=False, **options: zeros(*size, **options))


class _Side:
    def __init__(self, weights: dict[str, torch.Tensor], bucket_mb: int, calm: bool):
        self.weights = weights
        engine_class = _engine_class()
        with _sleeping_progress_thread() if calm else nullcontext():
            self._engine = engine_class(bucket_size=bucket_mb << 20, device="cpu")
        with _unpinned_zeros():
            self._card = self._engine.prepare()
        # One loop for every refit, as in a Ray actor.
        self._loop = asyncio.new_event_loop()
        self._connected = False

    def card(self):
        return self._card

    def close(self):
        if self._connected:
            self._connected = False
            self._engine.finalize()
        self._loop.close()

    def _join(self, rank, cards):
        columns = self._engine.build_topology(1, 1, cards)[rank]
        # For a single receiver, verl lists three next agents in place of one. The last of them, None, is right.
        self._engine.init_process_group(**{key: column[-1] for key, column in columns.items() if key != "method"})
        self._connected = True


class Sender(_Side):
    def connect(self, other_card):
        self._join(0, [self._card, other_card])

    def refit(self):
        self._loop.run_until_complete(self._engine.send_weights(self.weights.items()))


class Receiver(_Side):
    def connect(self, other_card):
        self._join(1, [other_card, self._card])

    def refit(self):
        with torch.no_grad():
            self._loop.run_until_complete(self._load())

    async def _load(self):
        async for name, tensor in self._engine.receive_weights():
            self.weights[name].copy_(tensor)
