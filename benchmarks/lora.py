"""A colocated, offloaded LoRA run on one GPU: its refit, its whole switch-over, its speed, its gap and what it holds.

    python -m benchmarks.lora [CASE] [KEY=VALUE]... [--engine vllm] [--steps 3] [--results FILE] [--tiny]

The case is one of `benchmarks.workloads`, by default `8b-lora`. Add `refit.lora=merged` to compare with merged weights.

A step's switch-over is all its time that is neither generation nor the trainer's passes and update: the engine's
release, the trainer's return from host memory, the refit, and the rewards. The shares of the update are in the weights
of every ninth adapted layer, as `benchmarks.lora_update` defines them.
"""

import json
import re
import shutil
import sys
import tomllib
from pathlib import Path

from safetensors.torch import load_file

from benchmarks.contest import Contest, described, parser_for
from benchmarks.lora_update import Share
from benchmarks.workloads import WORKLOADS, write_project
from pitstop.models.lora import factor_names
from pitstop.models.storage import stored_tensors

SETTINGS = ["cluster.colocate=true", "trainer.offload=true", "dtype=bfloat16"]


def shares(base, saved):
    """Returns the share in the adapter as it is published, which every refit verifies, and that in the saved model."""
    settings = json.loads((saved / "adapter/adapter_config.json").read_text())
    factors, scale = load_file(saved / "adapter/adapter_model.safetensors"), settings["lora_alpha"] / settings["r"]
    layers, before, after = sorted(settings["target_modules"])[::9], stored_tensors(base), stored_tensors(saved)

    def products(rounded):
        for layer in layers:
            down, up = (rounded(factors[f"base_model.model.{name}"]) for name in factor_names(layer))
            yield scale * up @ down

    changes = (after[f"{layer}.weight"].float() - before[f"{layer}.weight"] for layer in layers)
    published = products(lambda factor: factor.bfloat16().float())
    return {
        label: Share.of(held, products(lambda factor: factor))
        for label, held in (("adapter", published), ("saved model", changes))
    }


def main():
    parser = parser_for(__doc__)
    parser.add_argument("words", nargs="*", metavar="CASE|KEY=VALUE")
    parser.add_argument("--engine", default="vllm")
    parser.add_argument("--steps", type=int, default=3, help="the first also compiles, and pins the optimizer's memory")
    given = parser.parse_intermixed_args()
    case = next((word for word in given.words if "=" not in word), "8b-lora")
    if case not in WORKLOADS or not WORKLOADS[case].lora_rank:
        parser.error(f"the cases are {', '.join(name for name, work in WORKLOADS.items() if work.lora_rank)}")
    contest, work = Contest(given), WORKLOADS[case].shrunk() if given.tiny else WORKLOADS[case]
    config = write_project(contest.scratch / case, work, contest.models)
    overrides = [*SETTINGS, *(word for word in given.words if "=" in word)]
    outcome = contest.pitstop(case, config, given.engine, given.steps, overrides, by_worker=True)
    if not outcome.steps:
        sys.exit("the run took no step")

    onloads = re.findall(r"back from host memory in ([\d.]+) s", (outcome.out / "logs/trainer-0.log").read_text())
    for step, onload in zip(outcome.steps, map(float, onloads), strict=False):
        switch = step["time/step"] - step["time/generation"] - step["time/train"] + onload
        refit = ", ".join(
            f"{phase} {step[f'refit/{phase}_s']:.3f}" for phase in ("publish", "stage", "stall", "verify")
        )
        print(f"step {step['step']}: {described(step)}")
        print(f"  refit of {step['refit/bytes']:,} bytes: {refit}; onload {onload:.2f} s; switch-over {switch:.2f} s")
    print(described({"peaks_gib": outcome.peaks_gib}), flush=True)
    if outcome.code:
        sys.exit("the run failed")
    for label, share in shares(Path(tomllib.loads(config.read_text())["model"]), outcome.out / "model").items():
        print(f"{label}: held {share.held:.2%} ± {share.spread:.2%}, error {share.error:.3f}", flush=True)
    shutil.rmtree(outcome.out / "model")


if __name__ == "__main__":
    main()
