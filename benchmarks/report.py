"""Writes the report of a made-up run of 230 steps of 512 episodes, and measures the command.

    python -m benchmarks.report [CHARACTERS]

Each episode has about so many characters, by default 4,000, and a token for every 4 of them.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.report.folders import write_large_run


def main(characters: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        run = write_large_run(Path(scratch, "run"), characters, characters)
        print(f"rollouts.jsonl has {(run / 'rollouts.jsonl').stat().st_size / 1e9:.1f} GB")
        for options in ([], ["--step", "57"], ["--search", "rare words"]):
            command = [Path(sys.executable).with_name("pitstop"), "report", run, *options]
            _, status, used = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
            assert not status
            size = (run / "report.html").stat().st_size
            print(
                f"{' '.join(options) or 'no options':20} {used.ru_utime + used.ru_stime:5.1f} CPU-seconds, "
                f"{used.ru_maxrss / 1024:4.0f} MiB at most, a page of {size / 1e6:.1f} MB"
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 4000)
