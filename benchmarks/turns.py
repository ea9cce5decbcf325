"""Measures each process's CPU time for episodes of some turns and of ten times as many, in one `pitstop train` run.

python -m benchmarks.turns [--model NAME] [--turns 5] [--episodes 8] [--reply 32] [--result 64] [--repeats 3]

Episodes call this program as they begin and end, so start-up is not counted. Times are medians.
The model is a tiny one by default.
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

WORDS = ["red", "old", "cat", "dog", "map", "key", "box", "sea", "sky", "run", "top", "end"]  # 4 bytes, with a space
CONFIG = """
model = "{model}"
out = "out"
device = "cpu"
steps = 1000
checkpoint_every = 0
data = {{ train = "tasks.jsonl" }}
algorithm = {{ name = "reinforce++" }}
rollout = {{ prompts = 1, samples = {episodes}, max_tokens = {reply} }}
environment = {{ function = "{environment}:play", max_turns = {turns}, tool_timeout_s = 3600 }}
"""


async def play(task, session):
    """Plays as many turns as the benchmark says, with a result of random words after each reply."""
    reader, writer = await asyncio.open_unix_connection(os.environ["TURNS_SOCKET"])
    turns, words, seed = json.loads(await reader.readline())
    draws = random.Random(seed)
    for _ in range(turns):
        await session.reply()
        session.add("user", " ".join(draws.choices(WORDS, k=words)))
    writer.write(b"done\n")
    await reader.read()
    writer.close()
    return draws.random()


def role_of(process, controller):
    if process.pid == controller:
        return "controller"
    command = " ".join(process.cmdline())
    if "pitstop.engines." in command:
        return "engine"
    return "trainer" if "pitstop.trainers." in command else "rollout workers"


def cpu_seconds(controller):
    """Returns the CPU time of the run's processes so far, by role."""
    seconds, root = Counter(), psutil.Process(controller)
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.Error, OSError):
            # Linux's clock of another process. psutil counts in steps of 10 ms, which is all that a few turns take.
            seconds[role_of(process, controller)] += time.clock_gettime(~process.pid << 3 | 2)
    return seconds


async def measure(calls, controller, lengths, episodes, words):
    """Plays a step of each length. Returns the CPU time of each one's turns, and of each whole step but the last."""
    starts, playing = [], []
    for step, turns in enumerate(lengths):
        players = [await calls.get() for _ in range(episodes)]
        starts.append(cpu_seconds(controller))
        for index, (_, writer) in enumerate(players):
            writer.write(json.dumps([turns, words, f"{step} {index}"]).encode() + b"\n")
        for reader, _ in players:
            if not await reader.readline():
                raise RuntimeError("an episode ended before its last turn")
        playing.append(cpu_seconds(controller) - starts[-1])
        for _, writer in players:
            writer.close()
    return playing, [after - before for before, after in itertools.pairwise(starts)]


async def run(folder, lengths, episodes, words):
    calls, socket = asyncio.Queue(), str(folder / "socket")
    env = os.environ | {"TURNS_SOCKET": socket, "OMP_NUM_THREADS": "1"}  # a thread that spins would count as work
    async with await asyncio.start_unix_server(lambda *streams: calls.put_nowait(streams), socket):
        argv = [sys.executable, "-m", "pitstop", "train", folder / "run.toml"]
        process = await asyncio.create_subprocess_exec(*argv, env=env, stdout=asyncio.subprocess.DEVNULL)
        measuring = asyncio.create_task(measure(calls, process.pid, lengths, episodes, words))
        ending = asyncio.create_task(process.wait())
        await asyncio.wait([measuring, ending], return_when=asyncio.FIRST_COMPLETED)
        if ending.done():
            sys.exit("the run ended early")
        process.kill()  # its workers end with it
        await ending
        return measuring.result()


def report(title, steps, lengths, turns):
    print(f"{title:<18} {turns:>5} turns {10 * turns:>5} turns  ratio")
    for role in sorted({role for step in steps for role in step}):
        few, many = (
            statistics.median(step[role] for step, length in zip(steps, lengths, strict=False) if length == count)
            for count in (turns, 10 * turns)
        )
        if few and role != "trainer":
            print(f"  {role:<16} {few:9.3f} s {many:9.3f} s {many / few:6.1f}")


def main():
    from tests.support.models import save_model  # here, because the run imports this file too

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a real model, whose run ends before it would train on the long episodes")
    parser.add_argument("--turns", type=int, default=5, help="of the short episodes; 2 or more")
    parser.add_argument("--episodes", type=int, default=8, help="that play at once")
    parser.add_argument("--reply", type=int, default=32, help="the most tokens of a reply")
    parser.add_argument("--result", type=int, default=64, help="the tokens that the environment adds to each")
    parser.add_argument("--repeats", type=int, default=3, help="of the long episodes, each after as many short ones")
    args = parser.parse_args()
    few, many = [args.turns] * args.repeats, [10 * args.turns]
    # The first step warms up, and the last marks the end of the one before it.
    lengths = [1, *few, *many] if args.model else [1, *(few + many) * args.repeats, 1]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = args.model or save_model(folder / "model", max_position_embeddings=32768)
        settings = vars(args) | {"model": model, "turns": 10 * args.turns, "environment": __file__}
        (folder / "run.toml").write_text(CONFIG.format(**settings))
        (folder / "tasks.jsonl").write_text('{"prompt": "Tell a long story with the words that I give you."}\n')
        words = args.result if args.model else args.result // 4  # the tiny model's tokens are bytes
        playing, whole = asyncio.run(run(folder, lengths, args.episodes, words))
    report("playing the turns", playing, lengths, args.turns)
    if not args.model:
        report("the whole step", whole, lengths, args.turns)


if __name__ == "__main__":
    main()
