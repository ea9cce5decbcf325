"""The faults. Each is a context manager: entering does the harm, and leaving mends what a cluster's owner would."""

import errno
import os
import re
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

PHASES = ("rollout", "train", "publish", "stage", "commit", "copy", "write", "seal")
ROLES = ("controller", "trainer", "engine")
FORKS = ("rollout", "reward")  # they hold no weights, and a cut of the controller's links cuts theirs too


class Fault(NamedTuple):
    """Names a kind of harm, the role that it hits, and the phase at which it does."""

    kind: str
    role: str
    phase: str


def deck():
    """All roles share the disk. Memory that has passed its digest is not checked again before it is committed."""
    faults = [
        Fault(kind, role, phase) for kind in ("kill", "stop", "cut", "flip") for role in ROLES for phase in PHASES
    ]
    faults += [Fault(kind, role, phase) for kind in ("kill", "stop") for role in FORKS for phase in PHASES]
    faults += [Fault("fill", "all", phase) for phase in PHASES]
    return [each for each in faults if (each.kind, each.phase) != ("flip", "commit") or each.role == "controller"]


@contextmanager
def kill(run, name, draws):
    draws.choice(run.processes(name)).kill()
    yield


@contextmanager
def stop(run, name, draws):
    victim = draws.choice(run.processes(name))
    victim.suspend()
    yield
    with suppress(psutil.NoSuchProcess):
        victim.resume()


@contextmanager
def cut(run, name, draws):
    """Drops its TCP packets. Half of the time a worker still hears the controller, and loses only the weights' way."""
    links = [link for process in run.processes(name) for link in process.net_connections("tcp")]
    ports = {link.laddr.port for link in links}
    if name == "controller":
        ports |= {link.raddr.port for link in links if link.raddr}
    elif draws.random() < 0.5:
        ports.discard(int(re.findall(r"listening at \S+:(\d+)", run.log(name).read_text())[-1]))
    rules = [f"pref 10 ipproto tcp {end} {port} blackhole" for port in ports for end in ("sport", "dport")]
    ip(f"rule add {rule}" for rule in rules)
    yield
    ip(f"rule del {rule}" for rule in rules)


@contextmanager
def flip(run, name, draws):
    """The controller's bytes are the newest checkpoint, which it is then killed to read. A worker's are the versions
    that it holds, or else those that it maps."""
    if name == "controller":
        newest = max(run.out.glob("checkpoints/step-??????"))
        _flip_file(draws.choice(sorted(path for path in newest.rglob("*") if path.is_file())), draws)
        run.processes(name)[0].kill()
    elif not (_flip_memory(run, name, draws) or _flip_memory(run, "trainer-0", draws)):
        _flip_file(draws.choice(sorted(max(run.out.glob("published/version-*")).glob("*.safetensors"))), draws)
    yield


@contextmanager
def fill(run, name, draws):
    with (ballast := run.out.parent / "ballast").open("wb", buffering=0) as file:
        try:
            while file.write(bytes(1 << 20)):
                pass
        except OSError as error:
            assert error.errno == errno.ENOSPC
    yield
    ballast.unlink()


def ip(commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def _flip_memory(run, name, draws):
    notes = [note for process in run.processes(name) for note in run.scratch.glob(f"regions/{process.pid}-*")]
    for pid, address, nbytes in (map(int, note.name.split("-")) for note in notes):
        _flip(f"/proc/{pid}/mem", address + draws.randrange(nbytes))
    return notes


def _flip_file(path, draws):
    _flip(path, draws.randrange(path.stat().st_size))


def _flip(path, offset):
    with Path(path).open("r+b", buffering=0) as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 0x40]), offset)


HARMS = {harm.__name__: harm for harm in (kill, stop, cut, flip, fill)}
