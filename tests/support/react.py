"""A tiny model that writes ReAct and makes up its own observations, its environment, and checks on a real engine."""

import asyncio
import dataclasses
import functools
import random

import torch

from pitstop.fleet.pool import Fleet
from pitstop.messages import GenerateRequest, SamplingParams
from pitstop.refit import Publisher
from pitstop.tasks import LimitReached, Task
from tests.support.cluster import config_for
from tests.support.episodes import Watched, model_with, turns_of
from tests.support.models import EOS, TEMPLATE, byte_tokenizer, logprobs_of, random_model
from tests.support.rig import TEMPERATURE
from tests.support.rollouts import local, local_pool

STOP = "Observation:"
QUESTION = "Await each Observation:"  # a stop string in a prompt stops nothing
ASKED = f"<start>u:{QUESTION}<end><start>a:"
GIVEN = " 7\n"


@functools.cache
def react_model(**settings):
    """It acts twice, each time with a random digit, and then answers. Nothing has taught it to wait for a result."""
    model, tokenizer, draws = random_model(**settings), byte_tokenizer(), random.Random(0)

    def episode(apart):
        result = f"<end><start>u:{GIVEN}<end><start>a:" if apart else GIVEN
        acts = [f"{verb} → {draws.choice('12')}\n{STOP}{result}" for verb in ("Look", "Take")]
        return tokenizer.encode(f"{ASKED}{''.join(acts)}Done<end>")

    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for step in range(160):
        tokens = torch.tensor([episode(apart=step % 2) for _ in range(3)])
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


async def react(task, session):
    """Gives each observation in the model's own turn, or as a message if the task says `apart`. It rewards a 1."""
    reward = 0.0
    try:
        while (reply := await session.reply()).stop:
            reward += "1" in reply.text
            if task.columns["apart"]:
                session.add("user", GIVEN)
            else:
                session.extend(GIVEN)
    except LimitReached:
        pass
    return reward


def assert_stop_strings_work(rig, model, tolerance=1e-3):
    """Gives the engine the weights of `model`, a `react_model`, and tries stop strings in episodes and in requests."""
    with Publisher(model) as publisher:
        rig.follow(publisher.address)
        rig.run(rig.replica.refit(publisher.publish()))
        _assert_react_trains_on_nothing_after_the_string(rig, model, tolerance)
        _assert_the_engine_stops_at_any_string(rig, lambda: rig.replica.refit(publisher.publish()))


def _assert_react_trains_on_nothing_after_the_string(rig, model, tolerance):
    tokenizer = byte_tokenizer()
    config = config_for(
        "unused",
        rollout={"samples": 3, "max_tokens": 80, "temperature": TEMPERATURE, "stop": [STOP]},
        environment={"function": f"{__name__}:react", "max_turns": 3},
    )
    engine = Watched(rig.engine, None, lambda: asyncio.sleep(0))

    async def played():
        fleet = Fleet([local(dataclasses.replace(rig.replica, engine=engine))])
        async with local_pool(config, model_with(TEMPLATE), fleet) as pool:
            tasks = [Task(apart, "tasks.jsonl", QUESTION, "", {"apart": apart}) for apart in (0, 1)]
            return await asyncio.gather(*(pool.play(task, task.id) for task in tasks))

    groups = rig.run(played())
    trained = list(turns_of(segment for group in groups for episode in group for segment in episode.segments))
    assert sorted(trained) == sorted(engine.turns), "the engine sampled past a stop string"
    for context, tokens, logprobs, _ in trained:
        assert STOP not in tokenizer.decode(tokens[:-1])
        with torch.no_grad():
            expected = logprobs_of(model, context, tokens, TEMPERATURE).cpu()
        assert (expected - torch.tensor(logprobs)).abs().max() < tolerance
    for group, result in zip(groups, [GIVEN, f"<end><start>u:{GIVEN}<end><start>a:"], strict=True):
        texts = [tokenizer.decode(episode.segments[-1].tokens) for episode in group if episode.stopped]
        assert any(text.count(STOP + result) == 2 and text.endswith("Done<end>") for text in texts), texts


def _assert_the_engine_stops_at_any_string(rig, refit):
    tokenizer = byte_tokenizer()

    def generate(*stop, max_tokens=80):
        params = SamplingParams(max_tokens, 0.0, (EOS,), stop=stop)
        return rig.engine.generate(GenerateRequest(tokenizer.encode(ASKED), [0], params))

    def ended(sample):
        return tokenizer.decode(sample.tokens), sample.stopped

    async def in_one_batch():
        stops = [["L"], ["Take", "→"], ["a:Look"], ["ne<end>"], []]
        asked = [*(generate(*stop) for stop in stops), generate("Look", max_tokens=4), generate("Look", max_tokens=3)]
        return [ended(sample) for [sample] in await asyncio.gather(*asked)]

    first, multibyte, from_prompt, special, whole, at_limit, past_limit = rig.run(in_one_batch())
    assert (first, multibyte, at_limit, past_limit) == (("L", True), ("Look →", True), ("Look", True), ("Loo", False))
    assert all(text.endswith("Done<end>") and stopped for text, stopped in (from_prompt, special, whole))

    async def across_refits(stop):
        generating = asyncio.ensure_future(generate(*stop))
        while not (await asyncio.wait([generating], timeout=0.01))[0]:
            await refit()
        return generating.result()[0]

    # Each string is nearly all of the reply, whose digits rounding may decide.
    stop = [f"Look → {one}\n{STOP}{GIVEN}Take → {two}\n{STOP}" for one in "12" for two in "12"]
    samples = (rig.run(across_refits(stop)) for _ in range(50))
    text, stopped = ended(next(sample for sample in samples if len(sample.spans) > 1))
    assert text in stop and stopped
