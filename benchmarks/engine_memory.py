"""A run of real size on one GPU, with default settings: its steps, and each engine's peak memory beside its share.

    python -m benchmarks.engine_memory ENGINE... [KEY=VALUE]... [--results FILE] [--tiny]

The work is W of `benchmarks.workloads`. Memory is what the driver counts for a worker's processes, read every 20 ms. It
needs nvidia-ml-py.
"""

import re
import sys

from benchmarks.contest import Contest, described, parser_for
from benchmarks.workloads import WORKLOADS, write_project


def main():
    parser = parser_for(__doc__)
    parser.add_argument("words", nargs="+", metavar="ENGINE|KEY=VALUE")
    given = parser.parse_intermixed_args()
    contest, work = Contest(given), WORKLOADS["W"].shrunk() if given.tiny else WORKLOADS["W"]
    config, passed = write_project(contest.scratch / "W", work, contest.models), True
    overrides = [word for word in given.words if "=" in word]
    for engine in (word for word in given.words if "=" not in word):
        outcome = contest.pitstop(engine, config, engine, 3, overrides, by_worker=True)
        print(f"{engine}: exit code {outcome.code}; {described(outcome.summary(slice(1, None)))}", flush=True)
        passed &= not outcome.code
        if contest.gpu and not outcome.code:
            planned = int(re.search(r"up to (\d+)% of each GPU", outcome.said)[1]) / 100 * contest.gpu.total_gib
            print(f"planned for the engine: {planned:.1f} GiB", flush=True)
            passed &= 0 < outcome.peaks_gib.get("engine-0", 0) <= planned
    sys.exit(not passed)


if __name__ == "__main__":
    main()
