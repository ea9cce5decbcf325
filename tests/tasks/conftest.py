import asyncio
import itertools

import pytest

from pitstop.rollout.environment import Environment
from tests.support.cluster import config_for
from tests.support.episodes import TASK, Script, model_with, template, turn_of, turns_of

ADD = "def add(a: int, b: int): return a + b\n"


@pytest.fixture
def environment(tmp_path):
    """From the source of a user's file. Its function `play`, if it has one, is the environment."""
    numbers = itertools.count()

    def environment(source="", tools=("add",), model=None, turn_tokens=256, **settings):
        file = tmp_path / f"mine{next(numbers)}.py"
        file.write_text(f"{source}\n{ADD}")
        settings |= {"tools": [f"{file}:{name}" for name in tools]}
        settings |= {"function": f"{file}:play"} if "def play" in source else {}
        config = config_for("unused", environment=settings, rollout={"max_tokens": turn_tokens})
        return Environment(config, model or model_with(template()))

    return environment


@pytest.fixture
def play(environment):
    """Returns the episode and the text of its segments, having checked that they hold what the engine saw and gave."""

    def play(replies, source="", model=None, task=TASK, **settings):
        model = model or model_with(template())
        made, script = environment(source, model=model, **settings), Script(model, replies)
        episode = asyncio.run(made.play(task, script))
        given = list(map(turn_of, script.asked, script.samples))
        assert list(turns_of(episode.segments)) == given and script.asked[0] == made.prompt(task).tolist()
        return episode, [model.tokenizer.decode(segment.tokens) for segment in episode.segments]

    return play
