"""Starts the Megatron engine. This process is rank 0: it starts the other ranks, and serves."""

import asyncio
import logging
import os
import subprocess
import sys
import tempfile
import threading
from typing import IO

from pitstop.front.args import Args
from pitstop.front.server import Server
from pitstop.protocols import EngineInfo, EngineSpec

log = logging.getLogger("pitstop")


def _start_rank(spec: EngineSpec, index: int, rendezvous: str) -> IO[bytes]:
    """Returns the rank's pipe for orders. It ends when that closes, and this process ends when it does."""
    module = "pitstop.engines.megatron.rank"
    argv = [sys.executable, "-P", "-m", module, spec.model_dump_json(), str(index), rendezvous]
    process = subprocess.Popen(argv, stdin=subprocess.PIPE)

    def watch() -> None:
        log.error("rank %d exited with code %d", index, process.wait())
        os._exit(1)  # the engine's thread may be waiting for it in a collective

    threading.Thread(target=watch, daemon=True).start()
    assert process.stdin is not None
    return process.stdin


def main() -> None:
    logging.basicConfig(level=logging.INFO)
    spec = EngineSpec.model_validate_json(sys.argv[1])
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # a replica's ranks are on one host
        os.environ[variable] = "lo"
    with tempfile.TemporaryDirectory(prefix="pitstop-") as scratch:
        rendezvous = f"file://{scratch}/rendezvous"
        others = [_start_rank(spec, index, rendezvous) for index in range(1, spec.tp)]
        # Only now, so that all ranks sit through Megatron's slow import at the same time.
        from pitstop.engines.megatron.rank import Rank
        from pitstop.engines.megatron.replica import Replica

        replica = Replica(Rank(spec, 0, rendezvous), others)
        server = Server(replica, replica, EngineInfo(spec.tp, spec.dtype), Args.model_validate(spec.args))
        asyncio.run(server.run(spec.host, spec.port))


if __name__ == "__main__":
    main()
