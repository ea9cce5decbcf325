"""A run of real size on one GPU, with default settings: its steps, and each worker's peak memory beside the plan's.

    python -m benchmarks.engine_memory [--tiny] [--keep FOLDER] ENGINE... [KEY=VALUE]...

The model is random, with Qwen3-1.7B's shapes. A step has 32 prompts of 256 tokens and 8 samples of 1,024 tokens each,
and no group ties. Memory is what the driver counts for a worker's processes, read every 10 ms. It needs nvidia-ml-py.
"""

import argparse
import collections
import contextlib
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pynvml
import torch
import transformers

from benchmarks import long_prompts
from benchmarks.refits.models import config_of
from benchmarks.step import rows
from tests.support.models import EOS, byte_tokenizer

WORK = ["steps=3", "checkpoint_every=0", "rollout.prompts=32", "rollout.samples=8", "rollout.max_tokens=1024"]
TIMES = ["time/step", "time/rollout", "time/train", "refit/stall_s", "refit/verify_s", "logprob_gap/mean"]
GIB = 2**30


def save_model(folder, tiny):
    config = config_of("Qwen3-1.7B", tiny)
    config.eos_token_id = EOS
    with torch.device("cuda"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    torch.cuda.empty_cache()
    return folder


def peaks_while(run, gpu):
    """Returns the peak bytes of each worker, which is known by the log that its processes write to, and of the GPU."""
    peaks, workers = collections.Counter(), {}
    while run.poll() is None:
        used = collections.Counter({"the whole GPU": pynvml.nvmlDeviceGetMemoryInfo(gpu).used})
        for process in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu):
            with contextlib.suppress(OSError):  # it has just ended
                if process.pid not in workers:
                    workers[process.pid] = Path(f"/proc/{process.pid}/fd/1").readlink()
                if workers[process.pid].parent.name == "logs":
                    used[workers[process.pid].stem] += process.usedGpuMemory or 0
        peaks |= used
        time.sleep(0.01)
    return peaks


def measure(config, engine, overrides, gpu):
    """Returns whether the run finished, with its engine within the plan."""
    out, said = config.with_name(engine), config.with_name(f"{engine}.txt")
    command = [sys.executable, "-m", "pitstop", "train", config, f"out={out}", f"engine.backend={engine}"]
    began = time.monotonic()
    with said.open("w") as output:
        run = subprocess.Popen([*command, *WORK, *overrides], stdout=output, stderr=output)
        peaks = peaks_while(run, gpu)
    print(f"{said.read_text()}{engine}: exit code {run.returncode} after {time.monotonic() - began:.0f} s")
    for row in rows(out / "metrics.jsonl"):
        print(f"  step {row['step']}:", ", ".join(f"{key} {row[key]:.3g}" for key in TIMES))
    share = int(re.search(r"up to (\d+)% of each GPU", said.read_text())[1]) / 100
    planned = share * torch.cuda.get_device_properties(0).total_memory
    print(f"  planned for the engine: {planned / GIB:.1f} GiB; peaks:", end=" ")
    print(", ".join(f"{name} {peak / GIB:.1f} GiB" for name, peak in peaks.items()), flush=True)
    return run.returncode == 0 and 0 < peaks["engine-0"] <= planned


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="+", metavar="ENGINE|KEY=VALUE")
    parser.add_argument("--tiny", action="store_true", help="a small model, to try the benchmark itself")
    parser.add_argument("--keep", type=Path, help="a folder for the engines' logs")
    given = parser.parse_args()
    overrides = [word for word in given.words if "=" in word]
    pynvml.nvmlInit()
    gpu, passed = pynvml.nvmlDeviceGetHandleByIndex(0), []
    with tempfile.TemporaryDirectory() as scratch:
        config = long_prompts.write_project(Path(scratch), save_model(Path(scratch, "model"), given.tiny), 256)
        for engine in (word for word in given.words if "=" not in word):
            passed.append(measure(config, engine, overrides, gpu))
            if given.keep:
                shutil.copy(Path(scratch, engine, "logs/engine-0.log"), given.keep / f"{engine}.log")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
