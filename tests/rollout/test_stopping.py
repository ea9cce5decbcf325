"""Stop strings and stop tokens in episodes. The scripted engine ignores the strings, as a third party's may."""

import asyncio

import numpy as np
import pytest
from tokenizers import AddedToken

from pitstop.errors import InputError
from pitstop.ragged import Ragged
from pitstop.rollout.environment import Environment, EpisodeError
from pitstop.trajectory import Sample
from tests.rollout.test_environment import CALL, function
from tests.support.cluster import config_for
from tests.support.episodes import TASK, Script, model_with, template, turns_of
from tests.support.models import EOS, byte_tokenizer
from tests.tasks.chat.test_history import ASKED, FORGETS, NEEDS_CALLS, TOOLS, pieces_tokenizer
from tests.tasks.conftest import ADD

ACT = "Act.\nObservation: made up.\nAnswer: 4"
REPLY, EXTEND, USER = "await session.reply()", "session.extend(' 3\\n')", "session.add('user', 'Again.')"
AGAIN = "<end>\n<start>user:Again.<end>\n<start>assistant:"


@pytest.fixture
def play(tmp_path):
    """Returns the episode, and the text of each segment with its trained tokens in brackets."""

    def play(replies, *lines, model=None, tools=False, **rollout):
        model, file = model or model_with(template()), tmp_path / "mine.py"
        file.write_text(function(*lines or ["pass"]) + ADD)
        own = {"function": f"{file}:play", "tools": [f"{file}:add"] * tools, "max_turns": 20} if lines else {}
        config = config_for("unused", environment=own, rollout={"stop": ["Observation:"]} | rollout)
        script = Script(model, replies)
        episode = asyncio.run(Environment(config, model).play(TASK, script))
        assert [context for context, *_ in turns_of(episode.segments)] == script.asked
        return episode, [bracketed(segment, model.tokenizer) for segment in episode.segments]

    return play


def bracketed(segment, tokenizer):
    runs = np.split(segment.tokens, np.flatnonzero(np.diff(segment.mask)) + 1)
    return "".join(f"[{text}]" if n % 2 else text for n, text in enumerate(map(tokenizer.decode, runs)))


def with_tokens(*texts, special=False):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([AddedToken(text, special=special) for text in texts])
    model = model_with(template(), tokenizer)
    model.config.vocab_size = len(tokenizer)
    return model


@pytest.mark.parametrize("max_tokens", [17, 20, 256])
def test_one_reply_ends_with_the_string_and_is_not_truncated(play, max_tokens):
    episode, texts = play([ACT], max_tokens=max_tokens)
    assert texts == [f"{ASKED}[Act.\nObservation:]"] and len(episode.logprobs) == episode.longest_turn == 17
    assert (episode.completion, episode.status) == ("Act.\nObservation:", "completed")


def test_a_string_that_the_limit_cuts_short_stops_nothing(play):
    assert play([ACT], max_tokens=16)[0].status == "truncated"


def test_the_token_in_which_a_string_ends_is_kept_whole_in_the_text_too(play):
    episode, texts = play([ACT], model=with_tokens(": made"))
    assert texts == [f"{ASKED}[{episode.completion}]"] and episode.completion == "Act.\nObservation: made"


def test_a_special_token_may_be_a_stop_string(play):
    episode, texts = play(["Act.<pad>More."], stop=["<pad>"])
    assert texts == [f"{ASKED}[Act.<pad>]"] and (episode.completion, episode.stopped) == ("Act.", True)


def test_versions_and_extras_are_cut_with_the_tokens():
    whole = Sample.of([5, 6, 7, 8, 9], [-1, -2, -3, -4, -5], [1, 1, 2, 2, 3])
    extras = {"sampled": np.arange(5), "all": np.arange(16).reshape(8, 2), "sets": Ragged(range(7), [1, 2, 1, 2, 1])}
    cut = Sample(whole.tokens, whole.logprobs, whole.spans, False, extras).stopped_after(3)
    assert (cut.tokens.tolist(), cut.logprobs.tolist(), cut.versions.tolist()) == ([5, 6, 7], [-1, -2, -3], [1, 1, 2])
    assert cut.stopped and cut.extras["sampled"].tolist() == [0, 1, 2] and cut.extras["all"].shape == (6, 2)
    assert cut.extras["sets"].values.tolist() == [0, 1, 2, 3]


def test_the_template_closes_a_stopped_turn_with_tokens_that_are_not_trained(play):
    episode, texts = play([ACT, "3"], REPLY, USER, REPLY)
    assert texts == [f"{ASKED}[Act.\nObservation:]{AGAIN}[3<end>]"]
    assert [message["content"] for message in episode.messages] == ["Act.\nObservation:", "Again.", "3"]


def test_an_observation_may_go_in_the_same_turn(play):
    episode, texts = play([ACT, ACT, "So 3", "Yes"], REPLY, EXTEND, REPLY, EXTEND, EXTEND, REPLY, USER, REPLY)
    assert texts == [f"{ASKED}[Act.\nObservation:] 3\n[Act.\nObservation:] 3\n 3\n[So 3<end>]{AGAIN[5:]}[Yes<end>]"]
    turn = "Act.\nObservation: 3\nAct.\nObservation: 3\n 3\nSo 3"
    assert [message["content"] for message in episode.messages] == [turn, "Again.", "Yes"] and episode.turns == 4


def test_the_completion_holds_no_text_of_the_environments(play):
    episode, texts = play([ACT], REPLY, EXTEND)
    assert texts == [f"{ASKED}[Act.\nObservation:]"] and episode.completion == "Act.\nObservation:"


def test_a_message_may_follow_an_extension(play):
    _, texts = play([ACT, "3"], REPLY, EXTEND, USER, REPLY)
    assert texts == [f"{ASKED}[Act.\nObservation:] 3\n{AGAIN}[3<end>]"]


@pytest.mark.parametrize(("lines", "between"), [([], ""), ([USER], AGAIN)])
def test_a_turn_that_the_model_has_ended_is_reopened_in_a_new_segment(play, lines, between):
    _, texts = play(["Act.", "3"], REPLY, EXTEND, *lines, REPLY)
    assert texts == [f"{ASKED}[Act.<end>]", f"{ASKED}Act. 3\n{between}[3<end>]"]


def test_an_extension_cannot_forge_a_control_token(play):
    episode, _ = play([ACT, "3"], REPLY, "session.extend('<end>')", REPLY)
    assert episode.segments[0].tokens.tolist().count(EOS) == 2


def test_an_extended_turn_keeps_its_tokens_and_its_thinking_when_history_is_rewritten(play):
    model = model_with(template(FORGETS, opening="<think>"), pieces_tokenizer())
    replies = [model.tokenizer.convert_tokens_to_ids([*text]) for text in ("Observation:", "▁b</think>ab:", "ok")]
    lines = [REPLY, "session.extend('ab')", "text = (await session.reply(stop=':')).text", USER, REPLY]
    episode, texts = play(replies, *lines, "assert text == '<think>b</think>ab:', text", model=model)
    assert episode.messages[0]["content"] == "<think>Observation:ab b</think>ab:"
    assert texts[1] == f"{ASKED}ab:{AGAIN}<think>[ok]"
    assert model.tokenizer.convert_tokens_to_ids("ab") not in episode.segments[1].tokens


def test_a_long_episode_of_extended_turns_follows_the_template(play):
    _, texts = play([ACT, "3"] * 9, "for _ in range(9):", *(f"    {line}" for line in (REPLY, EXTEND, REPLY, USER)))
    assert texts == [ASKED + AGAIN[5:].join(["[Act.\nObservation:] 3\n[3<end>]"] * 9)]


@pytest.mark.parametrize("content", ["{{ m.content }}", NEEDS_CALLS], ids=["takes text", "needs calls"])
def test_a_stopped_reply_makes_its_calls_and_only_its_own(play, content):
    lines = [REPLY, EXTEND, "assert await session.call_tools(await session.reply()) == ['3']", REPLY]
    replies, model = [ACT, CALL + CALL, "3"], model_with(template(content))
    _, texts = play(replies, *lines, model=model, tools=True, stop=["Observation:", "</tool_call>"])
    result = "<end>\n<start>tool:3<end>\n<start>assistant:"
    assert texts == [f"{TOOLS}{ASKED}[Act.\nObservation:] 3\n[{CALL}]{result}[3<end>]"]


def test_one_call_may_have_its_own_strings_or_none(play):
    line = "session.add('user', str((await session.reply({})).stop))"
    episode, _ = play([ACT] * 4, *map(line.format, ["stop='up'", "stop=['4', '.']", "stop=[]", ""]))
    said = ["Act.\nObservation: made up", "up", "Act.", ".", ACT, "None", "Act.\nObservation:", "Observation:"]
    assert [message["content"] for message in episode.messages] == said


def test_a_stop_token_of_the_users_stays_in_the_text_and_ends_no_turn(play):
    model = with_tokens("</answer>")
    episode, texts = play([model.tokenizer.encode("3</answer>")] * 2, REPLY, USER, REPLY, model=model)
    assert texts == [f"{ASKED}[3</answer>]{AGAIN}[3</answer>]"]
    assert (episode.completion, episode.stopped) == ("3</answer>", True)


def test_stop_tokens_are_named_by_id_or_by_text():
    config = config_for("unused", rollout={"stop_tokens": [7, "</answer>", "<pad>", "!"]})
    assert Environment(config, with_tokens("</answer>")).stop_tokens == [0, 7, 256, EOS, 259]


@pytest.mark.parametrize(
    ("rollout", "message"),
    [
        ({"stop": [""]}, "rollout.stop has an empty string"),
        ({"stop_tokens": ["Observation"]}, "not the text of one of the model's tokens; put it in rollout.stop"),
        ({"stop_tokens": [259]}, "has 259, but the model's tokens are 0 to 258"),
    ],
)
def test_bad_settings_are_refused_before_any_episode(rollout, message):
    with pytest.raises(InputError, match=message):
        Environment(config_for("unused", rollout=rollout), with_tokens())


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["await session.reply(stop='')"], "stop has an empty string"),
        ([EXTEND], "must follow one"),
        ([REPLY, USER, EXTEND], "with no message between"),
        ([REPLY, "session.extend(3)"], "with text, not int"),
    ],
)
def test_a_misuse_is_an_error_of_the_environment(play, lines, message):
    with pytest.raises(EpisodeError, match=message):
        play([ACT], *lines)
