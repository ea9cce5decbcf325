"""Workers listen on loopback by themselves, on a host whose name and default route lead elsewhere.

conftest.py names the interface for every other test. This one goes without that, in a network namespace of its own.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from benchmarks.chaos import UNSHARE
from tests.support.cluster import PYTHONS, ROOT, Cluster
from tests.support.rig import Source, start_trainer
from tests.support.warm import fork_servers

INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "UCX_NET_DEVICES", "SGLANG_HOST_IP", "VLLM_HOST_IP")
# Both ends of the link are in the namespace, so nothing leaves it.
NETWORK = """
ip link set lo up
ip link add eth0 up type veth peer name end0
ip link set end0 up
ip address add 10.0.0.1/24 dev eth0
ip route add default dev eth0
hostname node
mount --bind "$0" /etc/hosts
exec "$@"
"""
ENGINES = {"builtin": 1, "sglang": 2, "vllm": 2, "megatron": 2}


@pytest.mark.slow
def test_trainers_and_engines_listen_only_on_loopback(model_folder, tmp_path):
    (tmp_path / "hosts").write_text("127.0.0.1 localhost\n10.0.0.1 node\n")
    inside = [*UNSHARE, "--uts", "sh", "-ec", NETWORK, tmp_path / "hosts"]
    if subprocess.run([*inside, "true"]).returncode:
        pytest.skip("needs user namespaces and iproute2")
    env = {name: value for name, value in os.environ.items() if name not in INTERFACE_VARIABLES}
    env["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # or each of its processes would import it again
    script = [sys.executable, "-m", "tests.end_to_end.test_loopback", model_folder(), tmp_path]
    result = subprocess.run([*inside, *script], cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    listening = json.loads((tmp_path / "listening.json").read_text())
    assert listening == {backend: ["127.0.0.1"] for backend in ENGINES}


def listen(model, folder):
    """Notes every address that listens in the namespace, while each engine follows a trainer of two ranks."""
    listening = {}
    with fork_servers({"pitstop": sys.executable} | PYTHONS), Cluster(folder) as cluster:
        trainer = start_trainer(cluster, Source("fsdp", "nixl", "ranks=2"), model, folder)
        version, _ = trainer.publish()
        for backend, tp in ENGINES.items():
            replica = cluster.run(cluster.replica(backend, model, PYTHONS.get(backend), tp=tp))
            cluster.run(replica.attach(cluster.run(trainer.ranks.address())))
            cluster.run(replica.refit(version))
            sockets = psutil.net_connections("tcp")
            listening[backend] = sorted({each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN})
            cluster.run(replica.process.stop())
    (folder / "listening.json").write_text(json.dumps(listening))


if __name__ == "__main__":
    listen(sys.argv[1], Path(sys.argv[2]))
