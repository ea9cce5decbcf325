"""Makes hosts out of network namespaces, joined by a bridge that leads nowhere else. It needs root and iproute2."""

import json
import secrets
import subprocess
from contextlib import ExitStack, contextmanager
from typing import NamedTuple


def _run(command):
    return subprocess.run(command.split(), check=True, capture_output=True, text=True).stdout


class Host(NamedTuple):
    """Controls the network interface of one namespace."""

    namespace: str
    address: str
    interface: str = "eth0"

    def limit(self, mbit):
        """Limits the rate at which it sends, in Mbit/s."""
        burst = max(64, mbit // 2)
        _run(f"tc -n {self.namespace} qdisc replace dev eth0 root tbf rate {mbit}mbit burst {burst}kb latency 20ms")

    def unplug(self):
        _run(f"ip -n {self.namespace} link set eth0 down")

    def sent(self):
        """Returns the bytes that it has put on the wire."""
        return json.loads(_run(f"ip -n {self.namespace} -json -stats link show eth0"))[0]["stats64"]["tx"]["bytes"]


@contextmanager
def hosts(count, mbit=None):
    switch = f"pitstop-{secrets.token_hex(3)}"
    made = [Host(f"{switch}-{index}", f"10.0.0.{index + 1}") for index in range(count)]
    with ExitStack() as stack:
        for namespace in (switch, *(host.namespace for host in made)):
            _run(f"ip netns add {namespace}")
            stack.callback(_run, f"ip netns delete {namespace}")
        _run(f"ip -n {switch} link add bridge0 up type bridge")
        for index, host in enumerate(made):
            _run(f"ip -n {switch} link add port{index} type veth peer name eth0 netns {host.namespace}")
            _run(f"ip -n {switch} link set port{index} master bridge0 up")
            _run(f"ip -n {host.namespace} address add {host.address}/24 dev eth0")
            for interface in ("lo", "eth0"):
                _run(f"ip -n {host.namespace} link set {interface} up")
            if mbit:
                host.limit(mbit)
        yield made
