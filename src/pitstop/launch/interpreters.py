"""Checks that an interpreter has what its role needs."""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Mapping
from importlib.metadata import distribution

from pitstop.errors import InputError

_PROBE = "import importlib.util, sys; print(*(m for m in sys.argv[1:] if not importlib.util.find_spec(m)))"
_VERSIONS = """import importlib.metadata as m
for each in m.distributions(): print(each.name, each.version)"""
_NCCL = "from pitstop.refit.ops.nccl import nccl_version; print(nccl_version())"
_NIXL = """import sys
from pitstop.refit import RefitError, transports
try: transports.find("nixl")(transports.Settings("127.0.0.1", nixl_plugin=sys.argv[1]))
except RefitError as error: print("refused:", error)"""


def check_interpreter(
    python: str | None, key: str, requires: Mapping[str, str], env: Mapping[str, str] | None = None
) -> None:
    """Raises InputError if it lacks Pitstop or a required module. The role's `env` may say where those are."""
    python = python or sys.executable
    if missing := lacks(python, key, requires, env):
        names = " and ".join("Pitstop" if each == own_source() else each for each in missing)
        raise InputError(
            f"{python} lacks {names}; set {key} to another Python, or run: {python} -m pip install {' '.join(missing)}"
        )


def lacks(python: str, key: str, requires: Mapping[str, str], env: Mapping[str, str] | None = None) -> list[str]:
    """Returns what to install. `requires` maps a module to that. Nothing is imported, so this is quick."""
    requires = {"pitstop": own_source(), **requires}
    missing = _output(python, key, _PROBE, *requires, env=env).split()
    return [requires[module] for module in missing if module in requires]


def nccl_of(python: str | None, key: str, env: Mapping[str, str]) -> str:
    """Returns the version of NCCL that it loads, or `none`. That imports torch, and so takes seconds."""
    return _output(python or sys.executable, key, _NCCL, env=env).split()[-1]


def nixl_refusal(python: str | None, key: str, env: Mapping[str, str], plugin: str) -> str:
    """Returns why its NIXL cannot use that plugin, or nothing. That imports torch too."""
    return _output(python or sys.executable, key, _NIXL, plugin, env=env).partition("refused:")[2].strip()


def own_source() -> str:
    """Returns what pip installed Pitstop from. Its name alone would send pip to an index, which may hold anything."""
    origin = json.loads(distribution("pitstop-rl").read_text("direct_url.json") or '{"url": "pitstop-rl"}')
    vcs = origin.get("vcs_info")
    return shlex.quote(f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}" if vcs else origin["url"])


def versions(python: str, key: str) -> dict[str, str]:
    """Returns the version of each distribution that it has, by name in lower case and with hyphens."""
    lines = reversed(_output(python, key, _VERSIONS).splitlines())  # the first on the path is the one imported
    return {name.lower().replace("_", "-"): version for name, _, version in (line.partition(" ") for line in lines)}


def _output(python: str, key: str, *script: str, env: Mapping[str, str] | None = None) -> str:
    argv, variables = [python, "-P", "-c", *script], {**os.environ, **(env or {})}
    try:
        probe = subprocess.run(argv, env=variables, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InputError(f"{key} = {python} cannot be run: {error}") from None
    if probe.returncode:
        said = "".join(f"\n  | {line}" for line in (probe.stdout + probe.stderr).strip().splitlines()[-8:])
        raise InputError(f"{key} = {python} exited with code {probe.returncode}; is it Python 3.11 or later?{said}")
    return probe.stdout
