"""Measures the gateway's CPU time for a call, and its memory and descriptors under many episodes at once.

python -m benchmarks.gateway [--tokenizer NAME] [--context 8192] [--episodes 2000] [--turns 20] [--waves 2]

This process is the rollout worker, with a scripted engine. It has a real tokenizer, and Qwen3's chat template. The
agent runs in a fork, as it does in a run, so its time is not counted. Each turn is one call of a tool and its result.
The same episodes are also played as an environment, which renders, tokenises and parses them with no gateway.
"""

import argparse
import asyncio
import functools
import gc
import itertools
import statistics
import time
from contextlib import ExitStack, closing

import aiohttp
import psutil
import transformers

from pitstop import descriptors
from pitstop.config.schema import Config
from pitstop.rollout.environment import Environment
from pitstop.tasks import Task
from pitstop.trajectory import Sample
from tests.support.episodes import model_with
from tests.support.families import FOLDER

SYSTEM = "Read the book."
SCHEMA = {"type": "object", "properties": {"page": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "read", "description": "Reads a page.", "parameters": SCHEMA}}]
REPLY = 'I will read on.\n<tool_call>\n{"name": "read", "arguments": {"page": 7}}\n</tool_call>'
WORDS = " red old cat dog map key box sea"  # eight tokens
KEEP_ALIVE_S = 15.0  # for which the agents' client keeps an idle connection, as aiohttp does by default


@functools.cache
def _session():
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())


async def agent(task, base_url, api_key, model):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": task.prompt}]
    for _ in range(task.answer):
        body, headers = {"model": model, "messages": messages, "tools": TOOLS}, {"Authorization": f"Bearer {api_key}"}
        async with _session().post(f"{base_url}/chat/completions", json=body, headers=headers) as response:
            message = (await response.json())["choices"][0]["message"]
        messages += [message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": WORDS * 8}]
    return 1.0


async def environment(task, session):
    for _ in range(task.answer):
        assert (await session.reply()).tool_calls
        session.add("tool", WORDS * 8)
    return 1.0


async def play(environment, tokens, task, before_reply):
    async def generate(context, *_):
        await before_reply(context)
        return Sample.of(tokens, [-1.0] * len(tokens), [0] * len(tokens), stopped=True)

    episode = await environment.play(task, generate)
    assert (len(episode.segments), episode.turns) == (1, task.answer)


async def cost_of_a_call(play, context, turns, episodes):
    """Times the episodes' first calls, which tokenise the whole prompt, apart from their later ones."""
    task = Task(0, "the benchmark", WORDS * (context // 8), turns, {}, system=SYSTEM, tools=TOOLS)
    barrier, lengths, firsts, later = asyncio.Barrier(episodes), [], [], []

    async def before_reply(counter, prompt):
        lengths.append(len(prompt))
        if next(counter) == 1 and await barrier.wait() == episodes - 1:
            times.append(time.process_time())

    for _ in range(6):
        times = [time.process_time()]
        await asyncio.gather(
            *(play(task, functools.partial(before_reply, itertools.count(1))) for _ in range(episodes))
        )
        firsts.append(1e3 * (times[1] - times[0]) / episodes)
        later.append(1e3 * (time.process_time() - times[1]) / episodes / (turns - 1))
    print(
        f"{episodes} at once, at {min(lengths):,} to {max(lengths):,} tokens: an episode's first call takes "
        f"{statistics.median(firsts[1:]):.1f} ms of CPU, and a later one {statistics.median(later[1:]):.2f} ms",
        flush=True,
    )


def usage():
    """Describes this process, and its forks. Their memory is what they do not share."""
    gc.collect()
    own = psutil.Process()
    forks = own.children(recursive=True)
    return (
        f"worker {own.memory_info().rss / 2**20:,.0f} MiB, {own.num_fds():,} descriptors; agents "
        f"{sum(f.memory_full_info().uss for f in forks) / 2**20:,.0f} MiB, {sum(f.num_fds() for f in forks):,}"
    )


async def wave(play, episodes, turns):
    """No episode gets its last reply until all have asked for theirs, so all are open at their longest."""
    barrier, began = asyncio.Barrier(episodes), time.process_time()

    async def before_reply(counter, _):
        if next(counter) == turns and await barrier.wait() == episodes - 1:
            print(f"{episodes:,} episodes on turn {turns}: {usage()}", flush=True)

    tasks = [Task(number, "the benchmark", f"Read book {number}.", turns, {}) for number in range(episodes)]
    await asyncio.gather(*(play(task, functools.partial(before_reply, itertools.count(1))) for task in tasks))
    cost = 1e3 * (time.process_time() - began) / episodes / turns
    await asyncio.sleep(2 * KEEP_ALIVE_S + 1)
    print(f"  {cost:.2f} ms a call; once the client has closed its idle connections: {usage()}", flush=True)


async def measure(through_gateway, without, args):
    for episodes in (1, 16):
        for name, play in (("with the gateway", through_gateway), ("without", without)):
            print(name, end=", ")
            await cost_of_a_call(play, args.context, args.turns, episodes)
    for _ in range(args.waves):
        await wave(through_gateway, args.episodes, args.turns)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="one with ChatML's tokens")
    parser.add_argument("--context", type=int, default=8192, help="the tokens before the first call that is timed")
    parser.add_argument("--episodes", type=int, default=2000, help="that play at once")
    parser.add_argument("--turns", type=int, default=20)
    parser.add_argument("--waves", type=int, default=2, help="of so many episodes, one after another")
    args = parser.parse_args()
    descriptors.raise_limit()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.tokenizer)
    model = model_with((FOLDER / "qwen3.jinja").read_text(), tokenizer, context=1 << 20)
    tokens = [*tokenizer.encode(REPLY, add_special_tokens=False), tokenizer.eos_token_id]
    gc.freeze()  # as in a rollout worker
    with ExitStack() as stack:
        plays = []
        for settings in ({"agent": f"{__file__}:agent"}, {"function": f"{__file__}:environment"}):
            limits = {"max_turns": args.turns, "tool_timeout_s": 3600.0}
            given = {"model": "scripted", "out": "-", "data": {"train": "-"}, "environment": settings | limits}
            player = stack.enter_context(closing(Environment(Config.model_validate(given), model)))
            plays.append(functools.partial(play, player, tokens))
        asyncio.run(measure(*plays, args))


if __name__ == "__main__":
    main()
