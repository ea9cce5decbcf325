"""Times refits: Pitstop, its peer and the copy floor, in one run, with the values checked.

    python -m benchmarks.refit CASE [CASE ...] [--repeats 7] [--tiny] [--save results.json]

Run it from the repository's root. docs/benchmarks.md says what each case needs.
"""

import argparse
import json
import os
import pkgutil
from pathlib import Path

from benchmarks.refits.results import show

CASES = {
    "vllm-load": "load:vllm",
    "sglang-load": "load:sglang",
    "sglang": "engines:sglang_dense",
    "sglang-moe": "engines:sglang_experts",
    "builtin": "engines:builtin",
    "fp8": "fp8:fp8",
    "routes": "routes:routes",
    "nixl": "one_host:large_tensors",
    "nixl-small": "one_host:small_tensors",
    "growth": "one_host:growth",
    "auto": "deltas:auto",
    "slow-link": "deltas:slow_link",
    "grpo": "deltas:grpo",
    "relay": "deltas:relay",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--repeats", type=int, default=7, help="timed refits of each route, after two to warm up")
    parser.add_argument("--tiny", action="store_true", help="small models, to try the benchmark itself")
    parser.add_argument("--save", type=Path, help="a JSON file in which to replace these cases' rows")
    options = parser.parse_args()
    os.environ.setdefault("UCX_NET_DEVICES", "lo")
    for case in options.cases:
        print(f"\n{case}: medians, with ranges", flush=True)
        rows = [show(row) for row in pkgutil.resolve_name(f"benchmarks.refits.{CASES[case]}")(options)]
        if options.save:
            saved = json.loads(options.save.read_text()) if options.save.exists() else {}
            options.save.write_text(json.dumps(saved | {case: rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
