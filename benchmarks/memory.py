"""Real steps on one GPU with no memory setting given: the plan's peak beside the measured one, and their speed.

    python -m benchmarks.memory [CASE]... [KEY=VALUE]... [--engine builtin] [--steps 2] [--results FILE] [--tiny]

The cases are those of `benchmarks.workloads`, by default all. The measured peak is the whole GPU's, from the start
until the model is saved, as NVML gives it every 20 ms. Speeds leave out the first step. It needs nvidia-ml-py.

It fails if a plan is off by more than 15%, or a run does not end with a saved model. Only `8b` may be refused.
"""

import re
import shutil
import sys

from benchmarks.contest import Contest, described, parser_for
from benchmarks.workloads import WORKLOADS, write_project

TOLERANCE = 0.15
MAY_BE_REFUSED = ["8b"]


def judged(case, outcome):
    """Returns a run's figures, with what became of it and whether that is right."""
    figures = outcome.summary(slice(1, None))
    if outcome.code and not (outcome.out / "logs").exists():  # no worker was started
        return figures | {"verdict": "refused", "passed": case in MAY_BE_REFUSED and "GiB" in outcome.said}
    saved = not outcome.code and any((outcome.out / "model").glob("*.safetensors"))
    verdict, passed = "ran and saved" if saved else "failed", saved
    if re.search(r"ran\s+out\s+of\s+GPU\s+memory", outcome.said):
        verdict, passed = f"{verdict}, after running out of memory", False
    if measured := outcome.peaks_gib.get("GPU"):
        if not (found := re.search(r"peak\s+([\d.]+)\s+of\s+[\d.]+\s+GiB", outcome.said)):
            return figures | {"verdict": f"{verdict}; the plan has no peak", "passed": False}
        figures["planned_gib"] = planned = float(found[1])
        verdict += f"; planned {planned:.1f} GiB, measured {measured:.1f} ({planned / measured - 1:+.0%})"
        passed &= abs(planned / measured - 1) <= TOLERANCE
    return figures | {"verdict": verdict, "passed": passed}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("words", nargs="*", metavar="CASE|KEY=VALUE", help=f"the cases are {', '.join(WORKLOADS)}")
    parser.add_argument("--engine", default="builtin", help="the built-in one starts fastest")
    parser.add_argument(
        "--steps", type=int, default=2, help="in all; the second is the first with the optimizer's state"
    )
    given = parser.parse_intermixed_args()
    overrides = [word for word in given.words if "=" in word]
    cases = [word for word in given.words if "=" not in word] or list(WORKLOADS)
    if unknown := [case for case in cases if case not in WORKLOADS]:
        parser.error(f"there is no case {', '.join(unknown)}; the cases are {', '.join(WORKLOADS)}")
    contest, results = Contest(given), {}
    for case in cases:
        work = WORKLOADS[case].shrunk() if given.tiny else WORKLOADS[case]
        config = write_project(contest.scratch / case, work, contest.models)
        outcome = contest.pitstop(case, config, given.engine, given.steps, overrides, by_worker=True)
        results[case] = judged(case, outcome)
        contest.record(case, "result", results[case] | {"engine": given.engine, "overrides": overrides})
        print(results[case]["verdict"], flush=True)
        for large in ("model", "checkpoints"):
            shutil.rmtree(outcome.out / large, ignore_errors=True)
    print(f"== With the engine {given.engine}, on {contest.gpu.name if contest.gpu else 'a CPU'}")
    for case, result in results.items():
        mark = "" if result["passed"] else " WRONG:"
        print(f"{case}:{mark} {result['verdict']}; {described(result)} ({result['seconds']} s in all)")
    sys.exit(not all(result["passed"] for result in results.values()))


if __name__ == "__main__":
    main()
