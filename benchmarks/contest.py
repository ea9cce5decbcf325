"""Runs one contestant of a GPU benchmark as a process, and records its steps and the GPU's memory as they come."""

import argparse
import collections
import contextlib
import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.workloads import ROOT

GIB = 2**30
SAMPLE_S = 0.02
FIGURES = {
    "time/step": "step {:.2f} s",
    "time/generation": "generation {:.2f} s",
    "time/train": "training {:.2f} s",
    "time/refit": "refit {:.2f} s",
    "tokens/generated_per_s": "{:,.0f} generated tokens/s",
    "tokens/generated_per_s_with_logprobs": "{:,.0f} with logprobs",
    "tokens/trained_per_s": "{:,.0f} trained tokens/s",
    "mfu": "MFU {:.1%}",
    "logprob_gap/mean": "gap {:.2g}",
}
# The CPU rig of vLLM has an environment of its own.
VLLM_PYTHON = sys.executable if importlib.util.find_spec("vllm") else str(ROOT / ".engines/vllm/bin/python")
_PRIVATE = {
    **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
    **dict.fromkeys(("VLLM_HOST_IP", "MASTER_ADDR"), "127.0.0.1"),
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE"), "1"),
}


def parser_for(description):
    """Returns a parser with the options that `Contest` reads."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="a small model and little work, which a CPU can rehearse")
    parser.add_argument("--results", type=Path, help="a file to which each step and each result is appended as JSON")
    scratch = Path(tempfile.gettempdir(), f"pitstop-benchmarks-{os.getuid()}")
    parser.add_argument("--scratch", type=Path, default=scratch, help="keeps models, kernels and logs (%(default)s)")
    return parser


class Gpu:
    """Reads the memory of the first visible GPU through NVML, which takes none of it."""

    def __init__(self, nvml):
        self._nvml, first = nvml, os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        find, key = (
            (nvml.nvmlDeviceGetHandleByIndex, int(first))
            if first.isdigit()
            else (nvml.nvmlDeviceGetHandleByUUID, first)
        )
        self._handle = find(key)
        self.name = nvml.nvmlDeviceGetName(self._handle)
        self.env = {"CUDA_VISIBLE_DEVICES": first, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}  # which is NVML's order

    @classmethod
    def find(cls):
        """Returns None without a GPU, or without nvidia-ml-py."""
        try:
            import pynvml
        except ImportError:
            return None
        try:
            pynvml.nvmlInit()
            return cls(pynvml)
        except pynvml.NVMLError:
            return None

    def used(self, by_worker):
        """Returns the bytes in use, and perhaps those of each worker, which is known by the log that it writes to."""
        used = collections.Counter(GPU=self._nvml.nvmlDeviceGetMemoryInfo(self._handle, self._nvml.nvmlMemory_v2).used)
        for process in self._nvml.nvmlDeviceGetComputeRunningProcesses(self._handle) if by_worker else ():
            with contextlib.suppress(OSError):  # it has just ended
                log = Path(f"/proc/{process.pid}/fd/1").readlink()
                if log.parent.name == "logs":
                    used[log.stem] += process.usedGpuMemory or 0
        return used


@dataclass(frozen=True)
class Outcome:
    """Holds what a contestant's process has left."""

    code: int
    seconds: float
    steps: list
    peaks_gib: dict
    said: str
    out: Path

    def summary(self, measured):
        """Returns the means of a slice of the steps, with the peaks of the whole run."""
        steps = self.steps[measured]
        found = {key: [step[key] for step in steps if key in step] for key in FIGURES}
        means = {key: statistics.fmean(values) for key, values in found.items() if values}
        return means | {"steps": len(steps), "peaks_gib": self.peaks_gib, "code": self.code, "seconds": self.seconds}


class Contest:
    """Gives each contestant the same GPU, models and compile caches, one after another."""

    def __init__(self, given):
        self.gpu, self.scratch, self._results = Gpu.find(), given.scratch.resolve(), given.results
        if not (self.gpu or given.tiny):
            sys.exit("This needs an NVIDIA GPU and the package nvidia-ml-py. On a CPU, rehearse it with --tiny.")
        self.models, self.device = self.scratch / "models", "cuda" if self.gpu else "cpu"
        # vLLM keeps a graph for each set of its settings, by default each with Triton kernels of its own.
        os.environ |= _PRIVATE | {"TRITON_CACHE_DIR": str(self.scratch / "triton")} | os.environ
        os.environ |= self.gpu.env if self.gpu else {}

    def pitstop(self, name, config, engine, steps, overrides, by_worker=False):
        settings = [f"out={self._out(name)}", f"steps={steps}", f"device={self.device}", f"engine.backend={engine}"]
        if engine == "vllm":
            settings.append(f"engine.python={VLLM_PYTHON}")
        return self._run(
            name, [sys.executable, "-m", "pitstop", "train", config, *settings, *overrides], True, by_worker
        )

    def peer(self, name, module, config, *arguments):
        """Runs `python -m MODULE CONFIG OUT ARGUMENT...` beside vLLM. It must write `OUT/metrics.jsonl`."""
        command = [VLLM_PYTHON, "-m", module]
        if sys.executable != VLLM_PYTHON:  # what that environment lacks comes from this one
            lend = f"import runpy, sys; sys.path.append({sysconfig.get_path('purelib')!r})"
            command[1:] = ["-c", f"{lend}; runpy.run_module({module!r}, run_name='__main__', alter_sys=True)"]
        return self._run(name, [*command, config, self._out(name), *arguments], False, False)

    def record(self, name, kind, figures):
        if self._results:
            with self._results.open("a") as file:
                label = {"name": name, "kind": kind, "device": self.gpu.name if self.gpu else "CPU"}
                print(json.dumps(label | figures), file=file)

    def _out(self, name):
        return self.scratch / "runs" / name

    def _run(self, name, command, is_shown, by_worker):
        out, began = self._out(name), time.monotonic()
        shutil.rmtree(out, ignore_errors=True)  # or Pitstop would resume
        out.parent.mkdir(parents=True, exist_ok=True)
        log, peaks, steps = out.with_name(f"{name}.log"), collections.Counter(), []
        print(f"== {name}", flush=True)
        with log.open("w") as output, log.open(errors="replace") as said:
            process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, cwd=ROOT)
            try:
                while True:
                    code = process.poll()
                    peaks |= self.gpu.used(by_worker) if self.gpu else {}
                    if is_shown:
                        print(said.read(), end="", flush=True)
                    for step in _steps_of(out)[len(steps) :]:
                        steps.append(step)
                        self.record(name, "step", step | {"peaks_gib": _in_gib(peaks)})
                        if not is_shown:
                            print(f"step {step['step']}: {described(step)}", flush=True)
                    if code is not None:
                        break
                    time.sleep(SAMPLE_S)
            finally:
                process.terminate()
                process.wait()
        text = log.read_text(errors="replace")
        if code and not is_shown:
            print(f"{text[-2500:]}\n{name} failed; its whole output is in {log}", flush=True)
        return Outcome(code, round(time.monotonic() - began), steps, _in_gib(peaks), text, out)


def described(figures):
    parts = [form.format(figures[key]) for key, form in FIGURES.items() if key in figures]
    return ", ".join(parts + [f"{what} peak {gib:.1f} GiB" for what, gib in figures.get("peaks_gib", {}).items()])


def _steps_of(out):
    path = out / "metrics.jsonl"
    steps = [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []  # whole lines
    for step in steps:
        if "time/generation_began" in step:
            step["time/generation"] = step["time/generation_ended"] - step["time/generation_began"]
    return steps


def _in_gib(peaks):
    return {what: round(peak / GIB, 2) for what, peak in peaks.items()}
