"""`pitstop doctor` shows what this machine has, and how to install what it lacks."""

import os
import platform
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import entry_points

import psutil
import torch

from pitstop.config.load import absolute_if_path
from pitstop.launch.interpreters import lacks, own_source, versions
from pitstop.refit import speed, transports

Line = tuple[str, str]
_LIBRARIES = ("pitstop-rl", "torch", "transformers", "peft", "datasets")
_EXTRAS = {"ray": "ray", "gym": "reasoning-gym", "tensorboard": "tensorboard", "wandb": "wandb"}
_MEASURE_S = 120


def doctor(pythons: list[str]) -> None:
    for title, lines in examine([absolute_if_path("engine.python", each) for each in pythons]).items():
        print(title)
        for name, text in lines:
            print(f"  {name:<13} {text}", flush=True)


def examine(pythons: Sequence[str]) -> dict[str, Iterator[Line]]:
    """Returns the lines under each title. It looks for backends in this interpreter and in `pythons`."""
    installed = {python: versions(python, "--python") for python in dict.fromkeys([sys.executable, *pythons])}
    ours = installed[sys.executable]
    return {
        "Devices": _devices(),
        "Versions": iter([("python", platform.python_version()), *((n, ours.get(n, "unknown")) for n in _LIBRARIES)]),
        "Trainers": _backends("trainer", installed),
        "Engines": _backends("engine", installed),
        "Extras": ((name, ours.get(needed) or f"missing: pip install {needed}") for name, needed in _EXTRAS.items()),
        f"Transports, from publish to commit of {speed.MEGABYTES} MB on this machine": _transports(),
    }


def _devices() -> Iterator[Line]:
    yield "cpu", f"{len(os.sched_getaffinity(0))} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB"
    gpus = torch.cuda.device_count()
    for index in range(gpus):
        gpu = torch.cuda.get_device_properties(index)
        yield f"cuda:{index}", f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"
    if not gpus:
        yield "cuda", "no GPU can be seen" if torch.version.cuda else "this torch was built without CUDA"


def _backends(kind: str, installed: Mapping[str, Mapping[str, str]]) -> Iterator[Line]:
    for entry in sorted(entry_points(group=f"pitstop.{kind}s"), key=lambda entry: entry.name):
        requires = entry.load().requires
        missing = {python: lacks(python, "--python", requires) for python in installed}
        python = min(missing, key=lambda python: (len(set(missing[python]) - {own_source()}), len(missing[python])))
        if not missing[python]:
            found = [_version(needed, installed[python]) for needed in requires.values()]
            where = f"set {kind}.python = {python}" if python != sys.executable else ""
            yield entry.name, "; ".join(filter(None, ["ready", ", ".join(found), where]))
        elif python != sys.executable:
            yield entry.name, f"missing: {python} -m pip install {' '.join(missing[python])}"
        else:
            wanted = " ".join([own_source(), *requires.values()])
            yield entry.name, f"missing: pip install {wanted} in an environment of its own, and give that as --python"


def _version(requirement: str, installed: Mapping[str, str]) -> str:
    name, _, tested = requirement.partition("==")
    found = installed.get(name, "of unknown version")
    if tested and tested != found.partition("+")[0]:
        return f"{name} {found} (Pitstop is tested with {tested})"
    return f"{name} {found}"


def _transports() -> Iterator[Line]:
    gpus = torch.cuda.device_count()
    for name in sorted(entry_points(group="pitstop.transports").names):
        transport = transports.find(name)
        if missing := lacks(sys.executable, "python", transport.requires):
            yield name, f"missing: pip install {' '.join(missing)}"
        elif transport.needs_gpu and not gpus:
            yield name, "needs a GPU"
        else:  # both ends are on the first GPU
            yield name, _measured(name, "cuda" if gpus and not transport.needs_own_gpus else "cpu")


def _measured(transport: str, device: str) -> str:
    """Times a refit in another process, because a library that does not suit its machine may crash or hang."""
    try:
        command = [sys.executable, "-P", "-m", speed.__name__, transport, device]
        result = subprocess.run(command, capture_output=True, text=True, timeout=_MEASURE_S)
    except subprocess.TimeoutExpired:
        return f"failed: no refit within {_MEASURE_S} s"
    if result.returncode:
        return "failed: " + (result.stderr.strip().splitlines() or [f"exit code {result.returncode}"])[-1][:300]
    return f"{float(result.stdout.split()[-1]) / 1e9:.2f} GB/s on {device}"
