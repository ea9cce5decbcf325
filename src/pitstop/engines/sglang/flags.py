"""Turns `engine.args` into SGLang's command-line flags."""

import json
from typing import Any

_REPLICAS = "use engine.replicas"
_PLUMBING = "Pitstop sets it"
OURS = {
    "--model": "use model",
    "--model-path": "use model",
    "--dtype": "use dtype",
    "--tp": "use engine.tp",
    "--tp-size": "use engine.tp",
    "--tensor-parallel-size": "use engine.tp",
    "--dp-size": _REPLICAS,
    "--pp-size": _REPLICAS,
    "--host": _PLUMBING,
    "--port": _PLUMBING,
    "--api-key": _PLUMBING,
    "--admin-api-key": _PLUMBING,
}


def flags_of(args: dict[str, Any] | list[str]) -> list[str]:
    """A list is taken as it is. In a table, `max_total_tokens = 8` is `--max-total-tokens 8` and `true` is a switch."""
    if isinstance(args, list):
        return args
    flags = []
    for key, value in args.items():
        if value is False:
            continue
        flags.append("--" + key.lstrip("-").replace("_", "-"))
        if value is not True:
            values = value if isinstance(value, list) else [value]
            flags += [json.dumps(item) if isinstance(item, dict) else str(item) for item in values]
    return flags


def flag_name(flag: str) -> str:
    return flag.partition("=")[0]
