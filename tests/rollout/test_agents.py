"""Plays agents through a real gateway, against a scripted engine."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import aiohttp
import pytest
from pydantic import ValidationError

from pitstop.config.schema import EnvironmentConfig
from pitstop.errors import InputError, WorkerError
from pitstop.rollout.environment import Environment
from pitstop.rollout.failures import EpisodeError
from pitstop.tasks import Task
from tests.support.cluster import config_for
from tests.support.episodes import Script, model_with, template, turn_of, turns_of

MODEL = model_with(template())
GO = [{"role": "user", "content": "Go."}]


async def post(base_url, api_key, messages=GO, **settings):
    body, headers = {"model": "any", "messages": messages, **settings}, {"Authorization": f"Bearer {api_key}"}
    async with aiohttp.request("POST", f"{base_url}/chat/completions", json=body, headers=headers) as response:
        return response.status, await response.json()


async def agent(task, base_url, api_key):
    """Does what its task's prompt says."""
    match task.prompt:
        case "raise":
            raise KeyError("mine")
        case "exit":
            os._exit(3)
        case "silent":
            return 1.0
        case "wait":
            await asyncio.Future()
        case "block":
            time.sleep(1000)
        case "swallow":
            await post(base_url, api_key)
            return 0.0
        case "tell":
            await post(base_url, api_key, [{"role": "user", "content": f"{base_url} {api_key} "}])
            return None
        case "settings":
            _, body = await post(base_url, api_key, n=2, temperature=0.2, top_p=1, max_tokens=3, stop="b")
            return float([choice["message"]["content"] for choice in body["choices"]] == ["a", "xyz"])
        case "ModelBehaviorError" | "a bug":
            await post(base_url, api_key, max_tokens=1)
            raise RuntimeError(task.prompt)
        case "long":
            count, headers = {"model": "any", "messages": GO}, {"x-api-key": api_key}
            async with aiohttp.request("POST", f"{base_url}/messages/count_tokens", json=count, headers=headers) as got:
                assert (await got.json())["input_tokens"] == 22
            status, _ = await post(base_url, api_key, [{"role": "user", "content": "long" * 1000}])
            assert status == 400
    messages = GO
    for _ in range(task.answer):
        _, body = await post(base_url, api_key, messages)
        messages = [*messages, body["choices"][0]["message"], *GO]
    return 1.0


def plain(task, base_url, api_key):
    while task.prompt == "spin":
        pass
    return asyncio.run(agent(task, base_url, api_key))


async def blocking(task, base_url, api_key):
    """Blocks its event loop while it calls, as a synchronous client does."""
    with ThreadPoolExecutor() as threads:
        return threads.submit(plain, task, base_url, api_key).result()


def needs_more(task, client): ...


def task_of(prompt, turns=2):
    return Task(0, f"the task {prompt}", prompt, turns, {})


def environment_of(name="agent", ignored=print, **settings):
    config = config_for("unused", environment={"agent": f"{__name__}:{name}", **settings})
    return closing(Environment(config, MODEL, ignored))


def outcomes(environment, prompts):
    async def play():
        playing = [environment.play(task_of(prompt), Script(MODEL, ["a", "b"] * 2)) for prompt in prompts]
        return await asyncio.gather(*playing, return_exceptions=True)

    return [str(each) if isinstance(each, EpisodeError) else each.rewards for each in asyncio.run(play())]


@pytest.mark.parametrize(
    "name", [*(pytest.param(name, marks=pytest.mark.all) for name in ("agent", "plain")), "blocking"]
)
def test_an_agent_is_trained_on_what_it_sampled_and_waiting_for_the_engine_is_not_its_time(name):
    script = Script(MODEL, ["a", "b"])

    async def slow(*asked):
        await asyncio.sleep(0 if script.asked else 2.5)
        return await script(*asked)

    with environment_of(name, tool_timeout_s=2.0) as environment:
        episode = asyncio.run(environment.play(task_of("talk"), slow))
    assert list(turns_of(episode.segments)) == list(map(turn_of, script.asked, script.samples))
    assert (len(episode.segments), episode.turns, episode.completion, episode.stopped) == (1, 2, "b", True)
    assert episode.rewards == {"environment": 1.0}


@pytest.mark.parametrize(
    ("name", "failures"),
    [
        ("agent", {"raise": "raised KeyError", "silent": "never waited", "wait": "went 2 s", "block": "went 2 s"}),
        ("agent", {"exit": "exited with code 3"}),
        ("plain", {"spin": "went 2 s"}),
    ],
)
def test_an_agent_that_fails_costs_only_its_own_episode(name, failures):
    with environment_of(name, tool_timeout_s=2.0) as environment:
        first, *failed, last = outcomes(environment, ["talk", *failures, "talk"])
    assert first == last == {"environment": 1.0}
    assert all(problem in error for problem, error in zip(failures.values(), failed, strict=True)), failed


def test_limits_settings_keys_and_a_failed_engine():
    ignored = []

    async def check(environment):
        def play(prompt, replies, turns=2):
            return environment.play(task_of(prompt, turns), Script(MODEL, replies))

        limited = await play("talk", ["a", "b"], turns=3)
        assert (limited.turns, limited.status, limited.rewards) == (2, "truncated", {})
        assert (await play("long", ["a", "b"])).status == "completed"
        assert (await play("ModelBehaviorError", ["ab"])).status == "truncated"
        with pytest.raises(EpisodeError, match="a bug"):
            await play("a bug", ["ab"])
        for _ in range(2):
            episode = await play("settings", ["abc", "xyzw"])
            assert episode.rewards == {"environment": 1.0} and [s.sampled_count for s in episode.segments] == [2, 3]
        with pytest.raises(WorkerError, match="lost"):
            await play("swallow", [WorkerError("lost")])
        told = MODEL.tokenizer.decode((await play("tell", ["a"])).segments[0].tokens)
        assert (await post(*told.removeprefix("<start>user:").split()[:2]))[0] == 401

    with environment_of(ignored=ignored.append, max_turns=2) as environment:
        asyncio.run(check(environment))
    assert ignored == [{"temperature": "0.2"}]


def test_mistakes_are_refused_before_any_episode():
    with pytest.raises(InputError, match=r"client.*task, base_url, api_key, model"):
        environment_of("needs_more")
    with pytest.raises(ValidationError, match=r"remove environment\.tools"):
        EnvironmentConfig(agent="a.py:run", tools=["a.py:add"])
    assert (EnvironmentConfig(agent="a.py:run").max_turns, EnvironmentConfig().max_turns) == (64, 8)
