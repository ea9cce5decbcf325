"""Agents on the real `openai`, `anthropic` and `openai-agents` packages, and their check on a real engine."""

import asyncio
import dataclasses
import string

import agents
import anthropic
import openai
import torch

from pitstop.fleet.pool import Fleet
from pitstop.messages import LossSpec
from pitstop.tasks import Task
from pitstop.trajectory import Example, Sample, Trajectory
from tests.support.cluster import config_for
from tests.support.episodes import Watched, model_with, template, turns_of
from tests.support.models import load, logprobs_of
from tests.support.rig import TEMPERATURE
from tests.support.rollouts import local, local_pool

SYSTEM, AGAIN, TURNS, SAMPLES = "Be brief.", {"role": "user", "content": "Again."}, 3, 2
ASKED = f"<start>tools:spell<end>\n<start>system:{SYSTEM}<end>\n<start>user:Go.<end>\n<start>assistant:"
NO_ARGUMENTS = {"type": "object", "properties": {}}
_ANY_TEXT = Trajectory.of([1, 2], Sample.of([3, 4], [-5.0, -5.0], [0, 0]))  # training on it makes a second version


async def on_openai(messages, base_url, api_key, model):
    tools = [{"type": "function", "function": {"name": "spell", "parameters": NO_ARGUMENTS}}]
    messages = [{"role": "system", "content": SYSTEM}, *messages]
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(TURNS):
            reply = await client.chat.completions.create(model=model, messages=messages, tools=tools, temperature=0)
            messages += [reply.choices[0].message, AGAIN]


async def on_anthropic(messages, base_url, api_key, model):
    settings = {"model": model, "system": SYSTEM, "tools": [{"name": "spell", "input_schema": NO_ARGUMENTS}]}
    async with anthropic.AsyncAnthropic(base_url=base_url, api_key=api_key) as client:
        for _ in range(TURNS):
            reply = await client.messages.create(messages=messages, max_tokens=1024, **settings)
            messages += [{"role": "assistant", "content": reply.content}, AGAIN]


async def on_openai_agents(messages, base_url, api_key, model):
    def spell() -> str:
        return "abc"

    agents.set_tracing_disabled(True)
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        served = agents.OpenAIResponsesModel(model, client)
        agent = agents.Agent("speller", instructions=SYSTEM, tools=[agents.function_tool(spell)], model=served)
        for _ in range(TURNS):
            messages = [*(await agents.Runner.run(agent, messages)).to_input_list(), AGAIN]


AGENTS = [on_openai, on_anthropic, on_openai_agents]


async def run(task, base_url, api_key, model):
    await AGENTS[task.id]([{"role": "user", "content": task.prompt}], base_url, api_key, model)
    return 1.0


def assert_agents_train_across_a_refit(rig, trainer):
    """The model is random, so stop strings end its replies. All episodes have their first reply before the refit."""
    rollout = {"samples": SAMPLES, "max_tokens": 200, "temperature": TEMPERATURE, "stop": [*string.ascii_letters[:32]]}
    config = config_for("unused", rollout=rollout, environment={"agent": f"{__name__}:run", "retries": 0})
    model, models, said = model_with(template()), {}, []
    tasks = [Task(number, "tasks.jsonl", "Go.", "", {}) for number in range(len(AGENTS))]
    rig.follow(trainer.run(trainer.ranks.address()))

    async def refit():
        while len(engine.turns) < len(tasks) * SAMPLES:
            await asyncio.sleep(0.01)
        await rig.replica.refit(max(models))

    async def played():
        fleet = Fleet([local(dataclasses.replace(rig.replica, engine=engine))])
        async with local_pool(config, model, fleet, say=said.append) as pool, asyncio.timeout(300):
            return await asyncio.gather(*(pool.play(task, task.id) for task in tasks))

    version, saved = trainer.publish()
    models[version] = load(saved)
    rig.run(rig.replica.refit(version))
    engine, loss = Watched(rig.engine, model.tokenizer.encode(ASKED), refit), LossSpec(temperature=TEMPERATURE)
    trainer.run(trainer.ranks.forward_backward([Example([_ANY_TEXT], 0.02, 1.0)], loss))
    trainer.run(trainer.ranks.optim_step(lr=3e-3))
    version, saved = trainer.publish()
    models[version] = load(saved)

    episodes = [episode for group in rig.run(played()) for episode in group]
    assert [(each.error, len(each.segments), each.turns) for each in episodes] == [(None, 1, TURNS)] * len(episodes)
    assert len(said) == 1 and "temperature = 0" in said[0], said
    trained = list(turns_of(episode.segments[0] for episode in episodes))
    assert sorted(trained) == sorted(engine.turns)
    assert [set(versions) for *_, versions in trained] == [{min(models)}, {version}, {version}] * len(episodes)
    for context, tokens, logprobs, versions in trained:
        with torch.no_grad():
            expected = logprobs_of(models[versions[0]], context, tokens, TEMPERATURE)
        assert (expected - torch.tensor(logprobs)).abs().max() < 1e-3
    examples = [Example(episode.segments, 0.02, number % 2 - 0.5) for number, episode in enumerate(episodes)]
    for ours, episode in zip(trainer.run(trainer.ranks.forward_backward(examples, loss)), episodes, strict=True):
        assert abs(ours - episode.logprobs)[episode.versions == version].max() < 1e-3
    assert trainer.run(trainer.ranks.optim_step(lr=3e-3)) > 0
