"""Real Ray nodes on one machine, each in a network namespace.

Left to itself, Ray reports usage, asks cloud metadata addresses where it runs, and looks up the route to a public name
server. All of that is switched off here, and the nodes' network leads nowhere.
"""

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
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # it reports even that reports are off
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(16),
    "UCX_TLS": "tcp,self",  # or NIXL would notice that the nodes can share memory
}
_NOT_INHERITED = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "UCX_NET_DEVICES", "CUDA_VISIBLE_DEVICES")
# `ip netns exec` gives each command mounts of its own.
_ENTER = 'mount --bind "$HOME/resolv.conf" /etc/resolv.conf && cd "$1" && shift && exec "$@"'
_HIDE = 'mount -t tmpfs none "$1" && shift && exec "$@"'


@dataclass(frozen=True)
class RayNode:
    """Is one running node, on which a test can run commands or cut the power."""

    host: Host
    init: subprocess.Popen
    env: dict[str, str]

    def enter(self, folder):
        """What to put before a command, to run it on this node."""
        return _enter(self.host, folder)

    def path(self, inside):
        return Path(f"/proc/{self.init.pid}/root{inside}")

    def processes(self):
        return psutil.Process(self.init.pid).children(recursive=True) if self.init.poll() is None else []

    def lose_power(self):
        """The link goes first, so that the other nodes hear no connection close."""
        self.host.unplug()
        self.init.communicate()


def _enter(host, folder):
    return ["ip", "netns", "exec", host.namespace, "sh", "-c", _ENTER, "enter", folder]


def node_environment(home):
    """Returns the variables of a node's processes, and writes the files that they need into the folder `home`."""
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # without it, Ray queries cloud metadata
    Path(home, "resolv.conf").write_text("nameserver 127.0.0.1\n")
    env = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    env = {name: value for name, value in env.items() if not name.lower().endswith("_proxy")}
    return env | _SETTINGS | {"HOME": home, "TMPDIR": home}


@contextmanager
def ray_node(host, cpus, gpus=0, head=None, unshared=None):
    """`unshared` is a folder that is empty on this node. Ray only counts GPUs, so there need not be any."""
    with tempfile.TemporaryDirectory(prefix="node-") as home:
        env = node_environment(home) | WARM | {"RAY_ADDRESS": head.env["RAY_ADDRESS"] if head else ""}
        hidden = ["/dev/shm", *filter(None, [unshared])]  # SGLang takes ranks that share memory to be on one node
        hide = [word for folder in hidden for word in ("sh", "-c", _HIDE, "hide", folder)]
        node = [sys.executable, "-m", "tests.support.ray_node", host.address, str(cpus), str(gpus)]
        command = [*_enter(host, _ROOT), *hide, *node]
        # In a group of its own, it outlives a Ctrl-C for long enough to end the others.
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "process_group": 0}
        with subprocess.Popen(command, env=env, **options) as init:
            address = init.stdout.readline().strip()
            assert address, "the node did not start"
            yield RayNode(host, init, env | {"RAY_ADDRESS": address})
