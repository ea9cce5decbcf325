"""Starts the Megatron engine. This process is rank 0: it starts the other ranks, and serves."""

import asyncio
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
from typing import IO

from pitstop.announcement import announce_failure, announcing_failure
from pitstop.engines.common.served_model import served_config
from pitstop.engines.serving.server import EngineServer
from pitstop.messages import EngineInfo, EngineSpec

log = logging.getLogger("pitstop")


def _start_rank(spec: EngineSpec, index: int, rendezvous: str) -> IO[bytes]:
    """Returns the rank's pipe for commands. It ends when that closes, and this process ends when it does."""
    module = "pitstop.engines.megatron.rank"
    argv = [sys.executable, "-P", "-m", module, spec.model_dump_json(), str(index), rendezvous]
    process = subprocess.Popen(argv, stdin=subprocess.PIPE)

    def watch() -> None:
        code = process.wait()
        ending = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        announce_failure(f"rank {index} {ending}")
        log.error("rank %d %s", index, ending)
        os._exit(1)  # the engine's thread may be waiting for it in a collective

    threading.Thread(target=watch, daemon=True).start()
    assert process.stdin is not None
    return process.stdin


@announcing_failure()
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
        from pitstop.engines.megatron.runner import MegatronRunner
        from pitstop.engines.serving.device import sized_args

        runner = MegatronRunner(Rank(spec, 0, rendezvous), others)
        info = EngineInfo(spec.tp, spec.dtype, config=served_config(spec.model))
        server = EngineServer(runner, runner, info, sized_args(spec, runner), spec.model)
        asyncio.run(server.run(spec))


if __name__ == "__main__":
    main()
