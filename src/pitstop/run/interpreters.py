"""Checks that an interpreter has what its role needs."""

import subprocess
import sys
from collections.abc import Mapping

from pitstop.errors import InputError

_PROBE = "import importlib.util, sys; print(*(m for m in sys.argv[1:] if not importlib.util.find_spec(m)))"


def check_interpreter(python: str | None, key: str, requires: Mapping[str, str]) -> None:
    """`requires` maps a module to what installs it. Nothing is imported, so this is quick."""
    python, requires = python or sys.executable, {"pitstop": "pitstop-rl", **requires}
    try:
        probe = subprocess.run([python, "-P", "-c", _PROBE, *requires], capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InputError(f"{key} = {python} cannot be run: {error}") from None
    if probe.returncode:
        said = "".join(f"\n  | {line}" for line in (probe.stdout + probe.stderr).strip().splitlines()[-8:])
        raise InputError(f"{key} = {python} exited with code {probe.returncode}; is it Python 3.11 or later?{said}")
    if missing := [requires[module] for module in probe.stdout.split() if module in requires]:
        it = "them" if missing[1:] else "it"
        raise InputError(
            f"{python} lacks {' and '.join(missing)}; install {it}, or set {key} to a Python that has {it}"
        )
