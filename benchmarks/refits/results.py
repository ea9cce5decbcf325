"""Measures, summarises and prints the results of a route."""

import re
import statistics
import time
from pathlib import Path

import torch

WARM_UP = 2
# Each measure's unit, and how many of it make a second or a byte.
UNITS = {
    "lost": ("ms", 1e3),  # by which one refit makes a batch take longer
    "batch": ("ms", 1e3),
    "stall": ("ms", 1e3),  # the engine cannot generate; for a server, as its client sees it
    "paused": ("ms", 1e3),  # the same by SGLang's own clock, which leaves out the way there and back
    "blocked": ("ms", 1e3),  # the trainer cannot train
    "stage": ("ms", 1e3),  # to fetch and check a version while the engine generates
    "whole": ("ms", 1e3),  # from the start of the publish until the engine serves the version
    "verify": ("ms", 1e3),  # after that, to read the live weights back while the engine generates
    "attach": ("ms", 1e3),
    "sent": ("MB", 1e-6),
    "memory": ("MB", 1e-6),  # the peak beyond the models, on both sides together
    "changed": ("%", 100),
    "speed": ("tokens/s", 1),  # generated, with the time for the prompts
    "gap": ("nats", 1),  # the mean logprob mismatch
}


def row(route, trials, **once):
    """Summarises `trials`, which has a dictionary of measures for each refit."""
    values = {name: [trial[name] for trial in trials] for name in trials[0]} | {k: [v] for k, v in once.items()}
    summary = {"route": route}
    for name, (_, scale) in UNITS.items():
        if name in values:
            summary[name] = [float(f"{scale * pick(values[name]):.4g}") for pick in (statistics.median, min, max)]
    return summary


def show(summary):
    cells = []
    for name, (unit, _) in UNITS.items():
        if name in summary:
            median, least, most = summary[name]
            cells.append(f"{name} {median:g} {unit}" + (f" ({least:g} to {most:g})" if least != most else ""))
    print(f"  {summary['route']:<44} " + "; ".join(cells), flush=True)
    return summary


def repeated(refit, repeats):
    return [refit() for _ in range(WARM_UP + repeats)][WARM_UP:]


def timed(function):
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    began = time.perf_counter()
    function()
    wait()
    return time.perf_counter() - began


def resident(key):
    """Reads a memory figure from /proc, because the peak that `getrusage` gives a child starts at its parent's."""
    return int(re.search(rf"{key}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


def floor(nbytes, device, repeats):
    source, target = torch.ones(2, nbytes, dtype=torch.uint8, device=device)
    return row("one flat copy, the floor", repeated(lambda: {"stall": timed(lambda: target.copy_(source))}, repeats))
