"""Real Ray nodes on one machine. Each has its own network, process ids, host name and shared memory.

Left to itself, Ray reports usage, asks cloud metadata addresses where it runs, and looks up the route to a public name
server. All of that is switched off here, and the nodes' network leads nowhere.
"""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.refits.network import Host
from tests.support.warm import WARM

_ROOT = Path(__file__).parents[2]
_RAYS_TOKEN = secrets.token_hex(16)
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # it reports even that reports are off
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
_LOOPBACK_ONLY = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "UCX_NET_DEVICES")
_UNSHARE = ["unshare", "--pid", "--ipc", "--uts", "--mount-proc", "--fork", "--kill-child"]
_BOOT = """set -e
hostname node
mount --bind "$HOME/hosts" /etc/hosts
mount --bind "$HOME/resolv.conf" /etc/resolv.conf
mount -t tmpfs none /dev/shm
mount -t tmpfs none "$1"
shift
exec "$@"
"""


@dataclass(frozen=True)
class RayNode:
    host: Host
    init: psutil.Process  # killing it is a loss of power
    env: dict[str, str]

    def enter(self, folder):
        """What to put before a command, to run it on this node."""
        return ["nsenter", f"--target={self.init.pid}", "--all", f"--wdns={folder}"]

    def path(self, inside):
        return Path(f"/proc/{self.init.pid}/root{inside}")


def why_no_namespaces():
    try:
        subprocess.run(["ip", "-V"], check=True, capture_output=True)
        subprocess.run([*_UNSHARE, "--net", "ip", "link", "add", "type", "veth"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        return f"needs root, iproute2 and util-linux to make namespaces: {error}"
    return None


@contextmanager
def ray_node(host, cpus, gpus=0, head=None, unshared=None):
    """`unshared` is a folder that is empty on this node. Ray only counts GPUs, so there need not be any."""
    with tempfile.TemporaryDirectory(prefix="node-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # without it, Ray queries cloud metadata
        Path(home, "hosts").write_text(f"127.0.0.1 localhost\n{host.address} node\n")
        Path(home, "resolv.conf").write_text("nameserver 127.0.0.1\n")
        env = {name: value for name, value in (os.environ | WARM).items() if name not in _LOOPBACK_ONLY}
        env = {name: value for name, value in env.items() if not name.lower().endswith("_proxy")}
        env |= _QUIET | {"HOME": home, "TMPDIR": home, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _RAYS_TOKEN}
        env["RAY_ADDRESS"] = head.env["RAY_ADDRESS"] if head else ""
        env.pop("CUDA_VISIBLE_DEVICES", None)
        boot = ["sh", "-c", _BOOT, "boot", unshared or tempfile.mkdtemp(dir=home)]
        node = [sys.executable, "-m", "tests.support.ray_node", host.address, str(cpus), str(gpus)]
        command = ["ip", "netns", "exec", host.namespace, *_UNSHARE, *boot, *node]
        with subprocess.Popen(command, cwd=_ROOT, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            inside = json.loads(process.stdout.readline())
            yield RayNode(host, psutil.Process(process.pid).children()[0], inside)
