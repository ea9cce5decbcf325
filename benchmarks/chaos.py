"""Seeded faults on each role, at each phase of a refit and a checkpoint, while the engines generate.

    python -m benchmarks.chaos [--faults 200] [--seed 0] [--roles controller,trainer,...] [--only SETUP,...] [SETUP ...]

The faults are shared out among the setups, each of which is one run of a tiny model on two trainer ranks, two
replicas and two rollout workers. The seed decides the faults and their order; where exactly they land also depends on
timing. It exits with 1 after a hang, a wrong token, a lost or doubled prompt, or a run that ended without cause.

It runs in network and mount namespaces of its own, and needs util-linux and iproute2.
"""

import argparse
import itertools
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from benchmarks.faults.audit import audit_prompts, audit_tokens
from benchmarks.faults.harm import FORKS, ROLES, deck, ip
from benchmarks.faults.trial import TASKS, HangError, Trial
from tests.support.cluster import PYTHONS, ROOT
from tests.support.fp8 import ALIGNED
from tests.support.models import save_model
from tests.support.warm import fork_servers

SHM, NIXL, GLOO = (f"refit.transport=benchmarks.faults.regions:{name}" for name in ("Shm", "Nixl", "Collective"))
SGLANG, VLLM = ([f"engine.backend={name}", f"engine.python={PYTHONS[name]}"] for name in ("sglang", "vllm"))
KEEP, FP8 = "refit.in_flight=keep", "engine.quantization=fp8"
ADAPTER = ["refit.lora=adapter", "trainer.lora_rank=8"]
SETUPS = {
    "shm": [SHM],
    "shm-streamed": [SHM, "refit.mode=streamed"],
    "nixl": [NIXL, "refit.delta=off"],
    "nixl-delta": [NIXL, "refit.delta=on"],
    "collective": [GLOO],
    "disk": ["refit.transport=disk", "refit.delta=off"],
    "disk-delta": ["refit.transport=disk", "refit.delta=on"],
    "sglang": [NIXL, *SGLANG],
    "keep": [SHM, "refit.mode=streamed", KEEP],
    "adapter": [NIXL, "refit.delta=on", *ADAPTER],
    "sglang-adapter-keep": [SHM, *SGLANG, *ADAPTER, KEEP],
    # Its model is wider. At the usual rate it soon becomes certain of its tokens, and all versions then agree.
    "vllm-fp8-keep": [NIXL, "refit.delta=on", *VLLM, FP8, "dtype=float16", KEEP, "trainer.lr=5e-4"],
}
FAILURES = ("hangs", "wrong tokens", "prompts lost or doubled", "logs out of order", "unprovoked ends")
UNSHARE = ["unshare", "--user", "--map-root-user", "--net", "--mount"]
ENV = {
    "CHAOS_INSIDE": "1",
    "PYTHONPATH": ":".join(filter(None, [os.environ.get("PYTHONPATH"), f"{ROOT}:{ROOT}/tests/support/startup"])),
    "PYTHONDONTWRITEBYTECODE": "",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "UCX_TLS": "tcp,self",  # or NIXL would share memory, which no cut reaches
    "UCX_NET_DEVICES": "lo",
}


def try_setup(name, faults, seconds):
    scratch, counts = Path(tempfile.mkdtemp(prefix="chaos-")), Counter()
    (disk := scratch / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128m", "none", disk], check=True)
    settings = SETUPS[name]
    model = save_model(scratch / "model", **ALIGNED | {"initializer_range": 0.05} if FP8 in settings else {})
    try:
        with Trial(scratch, disk / "out", [f"model={model}", *settings]) as trial:
            trial.until_whole()
            for fault, draws in faults:
                print(f"{name}: {fault.kind} {fault.role} at {fault.phase}: ", end="", flush=True)
                seconds[fault.kind].append(trial.strike(fault, draws))
                counts["faults"] += 1
                print(f"whole after {seconds[fault.kind][-1]:.1f} s", flush=True)
            counts.update(audit_prompts(trial.out, trial.finish(), TASKS))
    except HangError as error:
        print(error, flush=True)
        counts["hangs"] += 1
    counts.update(
        audit_tokens(scratch, KEEP in settings, FP8 in settings), **{"unprovoked ends": len(trial.unprovoked)}
    )
    if failed := any(counts[failure] for failure in FAILURES):
        print(*trial.unprovoked, f"its files are in {scratch}", sep="\n")
        shutil.copytree(trial.out, scratch / "out")
    subprocess.run(["umount", "--lazy", disk], check=True)
    if not failed:
        shutil.rmtree(scratch)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setups", nargs="*", metavar="SETUP", help=", ".join(SETUPS))
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--only", help="runs just these setups' shares of the faults, such as shm,keep")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--roles", default=",".join([*ROLES, *FORKS, "all"]), help="the victims; `all` is the full disk"
    )
    given = parser.parse_args()
    cards = [fault for fault in deck() if fault.role in given.roles.split(",")]
    only = given.only.split(",") if given.only else list(SETUPS)
    if not cards:
        parser.error(f"no fault hits {given.roles}")
    if unknown := {*given.setups, *only} - set(SETUPS):
        parser.error(f"unknown setup {min(unknown)}")
    if "CHAOS_INSIDE" not in os.environ:
        os.execvpe(UNSHARE[0], [*UNSHARE, *sys.orig_argv], os.environ | ENV)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the run is ended too
    # The rule for local addresses moves behind those that will cut links.
    ip(["link set lo up", "rule add pref 100 lookup local", "rule del pref 0"])
    setups, draws, total, seconds = (
        given.setups or list(SETUPS),
        random.Random(given.seed),
        Counter(),
        defaultdict(list),
    )
    decks = (draws.sample(cards, len(cards)) for _ in itertools.count())
    faults = list(itertools.islice(itertools.chain.from_iterable(decks), given.faults))
    with fork_servers({"pitstop": sys.executable} | PYTHONS):
        for place, name in enumerate(setups):
            share = [(fault, random.Random(draws.random())) for fault in faults[place :: len(setups)]]
            if name in only:
                total.update(counts := try_setup(name, share, seconds))
                print(f"{name}: {dict(counts)}", flush=True)
    for kind, each in sorted(seconds.items()):
        print(f"{kind}: {len(each)} faults, whole after {statistics.median(each):.1f} s, at most {max(each):.1f} s")
    print(*(f"{what}: {total[what]:,}" for what in dict.fromkeys([*total, *FAILURES])), sep="\n")
    return any(total[failure] for failure in FAILURES)


if __name__ == "__main__":
    sys.exit(main())
