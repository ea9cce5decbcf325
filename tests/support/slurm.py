"""A real Slurm cluster of two nodes on one machine, each in a network namespace whose network leads nowhere.

It runs Debian 12's packages from a folder in which they are unpacked. Run as a module, this is a node's first process.
Ray is kept from every outside address as in ray_cluster.py.
"""

import ctypes
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.refits.network import hosts
from tests.support.ray_cluster import node_environment

_ROOT = Path(__file__).parents[2]
_PR_SET_CHILD_SUBREAPER = 36
# With linuxproc, a job's signal goes to all its processes, which is the harder case.
_CONFIG = """
ClusterName=test
SlurmctldHost=node0({addresses[0]})
AuthType=auth/none
CredType=cred/none
PluginDir={plugins}
MailProg=/bin/true
StateSaveLocation={home}
SlurmctldPidFile={home}/slurmctld.pid
SlurmctldLogFile={home}/slurmctld.log
SlurmdSpoolDir={home}/spool-%n
SlurmdPidFile={home}/%n.pid
SlurmdLogFile={home}/%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=60
AuthInfo=cred_expire=10
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName=node0 NodeAddr={addresses[0]} CPUs=2
NodeName=node1 NodeAddr={addresses[1]} CPUs=2
PartitionName=patient Nodes=ALL GraceTime=120 Default=YES
PartitionName=abrupt Nodes=ALL
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
_ENTER = (
    'hostname "$0" && mount --bind "$HOME/hosts" /etc/hosts && mount --bind "$HOME/resolv.conf" /etc/resolv.conf '
    '&& mount -t tmpfs none /dev/shm && exec "$@"'
)


@dataclass(frozen=True)
class Slurm:
    """Runs commands on the first node."""

    nodes: list[subprocess.Popen]
    env: dict[str, str]

    def __call__(self, *command, cwd=_ROOT):
        entered = ["nsenter", f"--target={self.nodes[0].pid}", "--net", "--uts", "--mount", f"--wdns={cwd}", *command]
        result = subprocess.run(entered, env=self.env, capture_output=True, text=True, timeout=120)
        assert not result.returncode, result.stderr
        return result.stdout.strip()


def configure_ray(settings, head):
    """Is the hook of `ray start`, which joins a cluster only with its probe of an outside address switched on."""
    from ray._private import ray_constants, services

    services.node_ip_address_from_perspective = lambda *_: settings.node_ip_address
    ray_constants.ENABLE_RAY_CLUSTER = True
    settings.update(num_cpus=1, object_store_memory=80 << 20, no_monitor=True, include_log_monitor=False)


@contextmanager
def slurm_cluster(packages):
    with tempfile.TemporaryDirectory(prefix="slurm-") as home, hosts(2) as pair, ExitStack() as stack:
        [plugins] = packages.glob("usr/lib/*/slurm-wlm")
        addresses = [host.address for host in pair]
        Path(home, "slurm.conf").write_text(_CONFIG.format(home=home, plugins=plugins, addresses=addresses))
        Path(home, "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # which does nothing until a plugin uses it
        Path(home, "hosts").write_text("127.0.0.1 localhost\n{} node0\n{} node1\n".format(*addresses))
        env = node_environment(home) | {
            "PATH": f"{Path(sys.executable).parent}:{packages}/usr/bin:{os.environ['PATH']}",
            "PYTHONPATH": f"{_ROOT}:{os.environ['PYTHONPATH']}",
            "LD_LIBRARY_PATH": f"{plugins}:{plugins.parent}",
            "SLURM_CONF": f"{home}/slurm.conf",
            "RAY_TMPDIR": home,
            "RAY_START_HOOK": f"{__name__}.{configure_ray.__name__}",
        }
        nodes = []
        for index, host in enumerate(pair):
            command = ["ip", "netns", "exec", host.namespace, "unshare", "--uts", "sh", "-c", _ENTER, f"node{index}"]
            command += [sys.executable, "-m", __name__, packages / "usr/sbin"]
            options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "process_group": 0}
            nodes.append(stack.enter_context(subprocess.Popen(command, env=env, **options)))
            assert nodes[-1].stdout.readline(), "the node did not start"
        yield Slurm(nodes, env)


def _run_node(programs):
    """Runs Slurm's daemons. When standard input closes, it kills them and all that they have started."""
    from tests.support.ray_node import kill_descendants

    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    try:
        if socket.gethostname() == "node0":
            subprocess.Popen([programs / "slurmctld-wlm", "-D"], **quiet)
        subprocess.Popen([programs / "slurmd-wlm", "-D", "-d", programs / "slurmstepd-wlm"], **quiet)
        print("started", flush=True)
        sys.stdin.read()
    finally:
        kill_descendants()


if __name__ == "__main__":
    _run_node(Path(sys.argv[1]))
