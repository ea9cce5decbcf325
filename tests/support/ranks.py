"""Runs a module's checks on real ranks under another interpreter, which need not have pytest."""

import gc
import json
import os
import signal
import subprocess
import sys
import traceback
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from pitstop.launch.environment import as_its_own_host
from tests.support.cluster import ROOT
from tests.support.warm import WARM


def run_cases(python, module, ranks, device, cases, out):
    """Calls the module's `check(folder, device, **case)` for each case, all in one set of processes.

    Returns, by the case's name, None or what went wrong. Ranks may be out of step after a failure, so it ends all.
    """
    assert Path(python).exists(), "run `make engines` first"
    job = json.dumps({"ranks": ranks, "device": device, "cases": cases, "out": str(out)})
    with (out / "log").open("w") as log:
        env = os.environ | WARM | {"OMP_NUM_THREADS": "1"}
        process = subprocess.Popen(
            [python, "-m", module, job], cwd=ROOT, env=env, stdout=log, stderr=log, process_group=0
        )
        try:
            process.wait(550)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    ending = "did not finish; the log ends:\n" + (out / "log").read_text()[-6000:]
    finished = {name: len(list((out / name).glob("passed-*"))) == ranks for name in cases}
    return {name: None if passed else ending for name, passed in finished.items()}


def serve_cases(check, start_method="fork"):
    """The module's `main`. Ranks are forked, so that the slow imports happen once."""
    job = json.loads(sys.argv[1])
    if job["ranks"] == 1:
        _on_rank(0, check, job)
    else:
        torch.multiprocessing.start_processes(_on_rank, (check, job), job["ranks"], start_method=start_method)


def _on_rank(rank, check, job):
    torch.set_num_threads(1)  # torch rebuilds its pool after a fork, and aborts if two threads do that at once
    out, on_gpu = Path(job["out"]), job["device"] == "cuda"
    device = torch.device("cuda", rank % torch.cuda.device_count()) if on_gpu else torch.device("cpu")
    if on_gpu:
        if job["ranks"] > torch.cuda.device_count():
            os.environ.update(as_its_own_host(str(rank)))
        torch.cuda.set_device(device)
    backend = "nccl" if on_gpu else "gloo"
    for name, case in job["cases"].items():
        (folder := out / name).mkdir(exist_ok=True)
        # Each case has its own groups: a gloo group's thread polls, and hundreds of them would take up the machine.
        dist.init_process_group(backend, f"file://{folder}/meeting", timedelta(seconds=120), job["ranks"], rank)
        try:
            check(folder, device, **case)
        except Exception:
            print(f"{name} failed on rank {rank}:\n{traceback.format_exc()}", flush=True)
            if job["ranks"] > 1:
                os._exit(1)
        else:
            (folder / f"passed-{rank}").touch()
            dist.barrier()
        dist.destroy_process_group()
        gc.collect()
