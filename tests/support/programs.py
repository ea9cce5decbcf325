"""Finds the Node agent and the verifiers taskset of `tests/rigs/`, with what `make engines` installs for them."""

import shutil
from pathlib import Path

ROOT = Path(__file__).parents[2]
TASKSET = {
    "verifiers": str(ROOT / "tests/rigs/verifiers/counting.py"),
    "verifiers_python": str(ROOT / ".engines/verifiers/bin/python"),
}


def node_agent(folder):
    (folder / "node_modules").symlink_to(ROOT / ".engines/node/node_modules")
    return shutil.copy(ROOT / "tests/rigs/node/agent.mjs", folder)
