"""A step of real size on one GPU: Pitstop's defaults on vLLM, beside vLLM alone and TRL with colocated vLLM.

    python -m benchmarks.step [KEY=VALUE]... [--only NAME...] [--steps 2] [--trl JSON] [--results FILE] [--tiny]

The work is W: a random model of Qwen3-1.7B's shapes, 32 prompts of 256 tokens, 8 samples of 1,024 tokens each, and no
tied group. Each KEY=VALUE overrides Pitstop's config, and JSON the settings of TRL's `GRPOConfig`.

Each contestant first takes a step that is not measured. Trained tokens and MFU count what each one computes, so TRL's
include a prompt once for each sample. The peak is the whole GPU's, from start to end, as NVML gives it every 20 ms.
It needs vllm, trl, liger-kernel and nvidia-ml-py in this interpreter.
"""

import json
import sys

from benchmarks.contest import Contest, described, parser_for
from benchmarks.workloads import WORKLOADS, write_project
from pitstop.config.load import load_config

CONTESTANTS = ("pitstop", "vllm", "trl", "trl-bfloat16")


def trl_settings(work, in_bfloat16, on_gpu):
    """Returns the fastest settings that are known for TRL 1.16 on W and a GPU of 80 GB.

    `trl` has float32 master weights, as Pitstop does. `trl-bfloat16` has none, so it does other arithmetic.
    """
    micro_batch = 16 if in_bfloat16 else 8  # twice as many samples do not fit
    return {
        "model_init_kwargs": {"dtype": "bfloat16" if in_bfloat16 else "float32"},
        "use_liger_kernel": in_bfloat16 and on_gpu,  # with float32 weights it gains nothing
        "gradient_accumulation_steps": max(1, work.prompts * work.samples // micro_batch),
        "beta": 0.0,  # no reference model
        "vllm_importance_sampling_correction": False,  # it costs a forward pass, and Pitstop's default has none
        "use_vllm": True,
        "vllm_mode": "colocate",
        "vllm_gpu_memory_utilization": 0.55,  # the whole batch's cache fits, which takes 29 GiB
        "vllm_enable_sleep_mode": on_gpu,  # or else those micro-batches would not fit beside that cache
        "vllm_max_model_length": work.length,
        "generation_kwargs": {"detokenize": False},  # TRL decodes the tokens itself
    }


def measure(contest, name, work, config, given):
    """Returns a contestant's outcome, and the slice of its steps that counts."""
    if name == "pitstop":
        # With staleness the first steps generate more than a batch each, and the last ones generate nothing.
        ahead = load_config(config, given.overrides).algorithm.max_staleness
        outcome = contest.pitstop(name, config, "vllm", 1 + given.steps + 2 * ahead, given.overrides)
        return outcome, slice(1 + ahead, 1 + ahead + given.steps)
    if name == "vllm":
        module, rest = "benchmarks.peers.vllm_alone", [work.prompt_tokens]
    else:
        settings = trl_settings(work, name == "trl-bfloat16", bool(contest.gpu)) | given.trl
        module, rest = "benchmarks.peers.trl_grpo", [0, json.dumps(settings)]
    return contest.peer(name, module, config, contest.device, 1 + given.steps, *rest), slice(1, None)


def print_comparisons(results):
    ours = results.get("pitstop", {})
    for name, theirs in results.items():
        if name.startswith("trl") and "time/step" in ours and "time/step" in theirs:
            print(f"Pitstop's step is {theirs['time/step'] / ours['time/step']:.2f} times as fast as {name}'s")
        if name == "vllm" and (rate := "tokens/generated_per_s") in ours and rate in theirs:
            print(f"Pitstop generates at {ours[rate] / theirs[rate]:.0%} of the speed of vLLM alone")


def main():
    parser = parser_for(__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as algorithm.max_staleness=1")
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS, default=CONTESTANTS)
    parser.add_argument("--steps", type=int, default=2, help="that are measured")
    parser.add_argument("--trl", type=json.loads, default={}, metavar="JSON")
    given = parser.parse_intermixed_args()
    contest, work = Contest(given), WORKLOADS["W"].shrunk() if given.tiny else WORKLOADS["W"]
    config, results = write_project(contest.scratch / "W", work, contest.models), {}
    for name in given.only:
        outcome, measured = measure(contest, name, work, config, given)
        results[name] = outcome.summary(measured)
        contest.record(name, "result", results[name] | {"overrides": given.overrides, "trl": given.trl})
    print(f"== Means after the warm-up, on {contest.gpu.name if contest.gpu else 'a CPU'}")
    for name, result in results.items():
        failed = " FAILED;" if result["code"] else ""
        print(f"{name}:{failed} {described(result)} ({result['steps']} steps; {result['seconds']} s in all)")
    print_comparisons(results)
    sys.exit(any(result["code"] for result in results.values()))


if __name__ == "__main__":
    main()
