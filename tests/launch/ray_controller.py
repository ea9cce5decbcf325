"""A controller with no model: it starts a stubborn command on each claim, prints what they announce, and waits."""

import asyncio
import json
import os
import sys
import time
from pathlib import Path

from pitstop.launch.ray.launcher import RayLauncher
from pitstop.protocols import Claim, Command

STUBBORN = """
import json, os, signal, tempfile, time
from multiprocessing.shared_memory import SharedMemory

signal.signal(signal.SIGTERM, signal.SIG_IGN)
memory = SharedMemory(create=True, size=1)
if not os.fork():
    seen = [os.environ[name] for name in ("CUDA_VISIBLE_DEVICES", "GLOO_SOCKET_IFNAME", "PATH", "NCCL_DEBUG", "OWN")]
    with open(os.environ["PITSTOP_ANNOUNCEMENTS"], "a") as file:
        url = ";".join([*seen, "/dev/shm/" + memory.name, tempfile.mkdtemp(), file.name])
        print(json.dumps({"url": url}), file=file)
time.sleep(600)
"""


async def main(logs, claims):
    RayLauncher.nodes()
    async with RayLauncher(logs) as launcher:
        await launcher.reserve(claims, patience_s=10)
        os.environ["NCCL_DEBUG"] = "WARN"  # which no node has
        argv = [sys.executable, "-c", STUBBORN]
        commands = [Command(claim.node, argv, {"OWN": "own"}, claim.node) for claim in claims]
        urls = [(await launcher.start(command, 60)).url for command in commands]
        if not os.fork():  # as a reward's pool of processes would
            time.sleep(600)
            os._exit(0)
        print(json.dumps([url.split(";") for url in urls]), flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), [Claim(*claim) for claim in json.loads(sys.argv[2])]))
