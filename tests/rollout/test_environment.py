import asyncio

import pytest

from pitstop.errors import InputError, WorkerError
from pitstop.rollout.environment import EpisodeError
from tests.support.episodes import TASK, Script, model_with, template
from tests.support.models import TEMPLATE

CALL = '<tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}}</tool_call>'


def function(*lines):
    return "async def play(task, session):\n" + "".join(f"    {line}\n" for line in lines)


def test_without_an_environment_an_episode_is_one_reply(play):
    episode, texts = play([CALL], tools=())
    assert texts == [f"<start>user:Go.<end>\n<start>assistant:{CALL}<end>"]
    assert (episode.completion, episode.stopped, episode.rewards.get("environment"), episode.turns) == (
        CALL,
        True,
        None,
        1,
    )
    assert episode.messages == [{"role": "assistant", "content": CALL}]


def test_with_only_tools_the_model_goes_on_until_it_makes_no_call(play):
    episode, _ = play([f"Well.{CALL}{CALL.replace('add', 'sub')}", "It is 3."])
    assert (episode.completion, episode.stopped, episode.rewards.get("environment")) == ("It is 3.", True, None)
    assert (episode.turns, episode.tool_calls, episode.tool_errors) == (2, 2, 1)
    asked, added, refused, answer = episode.messages
    assert asked["content"] == "Well." and answer == {"role": "assistant", "content": "It is 3."}
    assert asked["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 1, "b": 2}}
    assert [call["id"] for call in asked["tool_calls"]] == [added["tool_call_id"], refused["tool_call_id"]]
    assert added["content"] == "3" and refused["content"] == "Error: there is no tool 'sub'; the tools are: add"


def test_an_environment_sees_the_task_and_the_conversation_and_returns_a_reward(play):
    source = function(
        "results = await session.call_tools(await session.reply())",
        "session.messages[0]['content'] = 'changed'",
        "session.add('user', ' '.join(m['content'] or m['role'] for m in session.messages))",
        "return (results == [task.answer]) * task.columns['level']",
    )
    episode, [text] = play([CALL], source)
    assert episode.rewards.get("environment") == 2 and episode.messages[-1]["content"] == "Go. assistant 3"
    assert text.endswith(f"{CALL}<end>")


@pytest.mark.parametrize(
    ("bound", "turns", "tokens"),
    [
        ({"max_turns": 2}, 2, 195),  # a prompt of 34, calls of 70, and 21 between them
        ({"turn_tokens": 69}, 1, 103),  # the whole call but for its stop token
        ({"max_tokens": 120}, 1, 104),  # the result leaves no room
        ({"max_tokens": 130}, 2, 130),
        ({"model": model_with(template(), context=138)}, 2, 130),
    ],
)
def test_an_episode_ends_cleanly_at_a_bound(play, bound, turns, tokens):
    episode, _ = play([CALL] * 9, **bound)
    assert not episode.stopped and episode.turns == turns and len(episode.segments[0].tokens) == tokens


@pytest.mark.parametrize(
    ("lines", "reward"),
    [
        (["while True:", "    try: await session.reply()", "    except Exception: pass"], None),
        (["while True:", "    async with asyncio.TaskGroup() as group: group.create_task(session.reply())"], None),
        (["try:", "    while True: await session.reply()", "except LimitReached: return -1"], -1),
    ],
)
def test_a_bound_ends_any_environment_which_may_still_give_a_reward(play, lines, reward):
    source = "import asyncio\nfrom pitstop.tasks import LimitReached\n" + function(*lines)
    episode, _ = play(["no"] * 9, source, max_turns=3)
    assert (episode.turns, episode.stopped, episode.rewards.get("environment")) == (3, False, reward)


@pytest.mark.parametrize("handler", ["Exception: return 0", "BaseException: return 0", "BaseException: 1 / 0"])
def test_an_engines_failure_is_never_a_reward(play, handler):
    source = function("await session.reply()", "try: await session.reply()", f"except {handler}")
    with pytest.raises(WorkerError, match="engine-0 is gone"):
        play(["one", WorkerError("engine-0 is gone")], source)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["await session.reply()", "task.columns['no']"], r"raised KeyError: 'no'\n  at .*mine0.py, line 3: task"),
        (["raise SystemExit(0)"], "raised SystemExit"),
        (["class TimedOut(BaseException): ...", "raise TimedOut"], "raised TimedOut.*line 3"),
        (["session.add('robot', 'Hi')"], "not 'robot'.*line 2"),
        (["session.add('user', 5)"], "is text, not int"),
        (["import asyncio", "await asyncio.gather(session.reply(), session.reply())"], "still sampling a reply"),
        (["return 1"], "ended without `await session.reply"),
        (["session.add('user', 'x' * 3000)", "await session.reply()"], "no room for a first reply"),
        (["return await session.reply()"], "returned Reply.*not a finite number"),
        (["await session.reply()", "return float('nan')"], "returned nan"),
    ],
)
def test_a_faulty_environment_is_an_error_that_names_it_and_the_task(play, lines, message):
    with pytest.raises(EpisodeError, match=f"(?s)mine0.py:play .*{message}.*on tasks.jsonl, line 1"):
        play(["one", "two"], function(*lines))


@pytest.mark.parametrize("line", ["await asyncio.Event().wait()", "while True: pass"])
def test_an_environment_that_hangs_is_an_error(play, line):
    with pytest.raises(EpisodeError, match=r"play took more than 0.1 s between two turns \(environment.tool_timeout_s"):
        play(["one"], "import asyncio\n" + function("await session.reply()", line), tool_timeout_s=0.1)


@pytest.mark.parametrize("bound", [{"max_turns": 1}, {"max_tokens": 40}])
def test_an_environment_that_keeps_asking_after_a_bound_gets_no_more_time(play, bound):
    source = "import asyncio\nfrom pitstop.tasks import LimitReached\n" + function(
        "for _ in range(500):", "    try: await session.reply()", "    except LimitReached: await asyncio.sleep(0.005)"
    )
    with pytest.raises(EpisodeError, match=r"took more than 0.3 s between two turns"):
        play(["one"] * 9, source, tools=(), tool_timeout_s=0.3, **bound)


def test_the_time_of_the_engine_and_of_tools_is_not_the_environments(environment):
    model, source = model_with(template()), "import time\ndef slow(): time.sleep(1000)"
    script = Script(model, ['<tool_call>{"name": "slow"}</tool_call>' * 2, "Done."])

    async def slowly(*request):
        return await asyncio.sleep(0.3, await script(*request))

    episode = asyncio.run(environment(source, ["slow"], model, tool_timeout_s=0.2).play(TASK, slowly))
    assert (episode.completion, episode.tool_errors) == ("Done.", 2)


def test_cancelling_an_episode_is_not_an_error_of_the_environment(environment):
    async def cancel():
        playing = asyncio.ensure_future(environment().play(TASK, lambda *_: asyncio.Event().wait()))
        await asyncio.sleep(0)
        playing.cancel()
        await asyncio.wait([playing])
        return playing.cancelled()

    assert asyncio.run(cancel())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"source": "def play(task, session): pass"}, r"as `async def play\(task, session\)`"),
        ({"source": "async def play(session): pass"}, r"as `async def play\(task, session\)`"),
        ({"model": model_with(TEMPLATE)}, "chat template ignores tools"),
        ({"model": model_with(None)}, "needs a chat template"),
        ({"model": model_with(template(call="{{ c.function.name }}()"))}, r"writes tool calls as 'trial_tool\(\)'"),
        ({"model": model_with(template("{{ m.content if m.role != 'tool' }}"))}, "does not show messages"),
        ({"max_tokens": 4096}, "is 4096, but the model takes 2048"),
        ({"max_tokens": 20}, "line 1: the prompt's .* tokens leave no room"),
    ],
)
def test_what_cannot_work_is_refused_before_any_episode(environment, settings, message):
    with pytest.raises(InputError, match=message):
        environment(**settings).prompt(TASK)
