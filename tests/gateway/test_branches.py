"""A call goes on from the sampled ids however its client has rewritten them, and each reply is trained once."""

import functools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pitstop.gateway.branches import Branches
from pitstop.gateway.calls import BadRequestError, Call
from pitstop.gateway.replies import Replier
from pitstop.tasks.chat import Renderer
from pitstop.trainers.packing import computed_tokens
from pitstop.trajectory import Sample
from tests.support.episodes import model_with, template, turn_of, turns_of
from tests.support.families import family
from tests.tasks.chat import test_families as families
from tests.tasks.chat.test_history import CALL, FORGETS, NEEDS_CALLS, pieces_tokenizer

TOOLS = [{"type": "function", "function": {"name": "add"}}]
OPENING = [{"role": "system", "content": "Sum."}, {"role": "user", "content": "Go."}]
ASKED = "<start>tools:add<end>\n<start>system:Sum.<end>\n<start>user:Go.<end>\n<start>assistant:"
AGAIN, ASKED_AGAIN = {"role": "user", "content": "Again."}, "<end>\n<start>user:Again.<end>\n<start>assistant:"
PLAIN, STOP = "{{ m.content }}", "Seen:"
REWRITES = ["reasoning", "inline", "strip", "content", "ids", "order", "stop"]
REPLIES = st.tuples(
    st.sampled_from(["", "<think>ab</think>\n"]),
    st.sampled_from(["", "ab", " ab \n", "b"]),
    st.sampled_from(["", CALL, CALL * 2, "<tool_call>?", STOP]),
).map("".join)


@functools.cache
def _made(content):
    model = model_with(template(content), pieces_tokenizer())
    return model.tokenizer, Replier(Renderer(model, multi_turn=True))


class Model:
    """Samples each reply a letter at a time. The tokenizer would spell `ab` as one token."""

    def __init__(self, content=PLAIN):
        self.tokenizer, self.replier = _made(content)
        self.branches, self.turns = Branches(self.replier), []

    def ask(self, messages, tools=TOOLS):
        return self.branches.turn(Call(messages, tools))

    def answer(self, turn, text):
        stop = STOP if text.endswith(STOP) else None
        tokens = self.tokenizer.convert_tokens_to_ids([*text.replace(" ", "▁"), *([] if stop else ["<end>"])])
        sample = Sample.of(tokens, [-len(self.turns)] * len(tokens), [0] * len(tokens), True)
        self.turns.append(turn_of(turn.prompt.tokens.tolist(), sample))
        return self.branches.add(turn, sample, stop)

    def reply(self, messages, text, tools=TOOLS):
        return self.answer(self.ask(messages, tools), text)

    def texts(self):
        """Returns the segments, having checked that they hold each sample once, in the context that it had."""
        assert sorted(turns_of(self.branches.segments)) == sorted(self.turns)
        return [self.tokenizer.decode(segment.tokens) for segment in self.branches.segments]


def echo(choice, rewrites=()):
    """Returns the reply as a client sends it back, and what follows it."""
    message = {"role": "assistant", "content": choice.content, "reasoning_content": choice.reasoning}
    if "stop" in rewrites:
        message["content"] += choice.stop_string or ""
    if "strip" in rewrites:
        message["content"] = message["content"].strip()
    if "content" in rewrites and choice.tool_calls:
        message["content"] = ""
    if "inline" in rewrites and choice.reasoning:
        message["content"] = f"<think>\n{message.pop('reasoning_content')}\n</think>{message['content']}"
    if "reasoning" in rewrites:
        message.pop("reasoning_content", None)
    results = []
    for number, use in enumerate(choice.tool_calls):
        arguments = json.loads(json.dumps(use.arguments, sort_keys="order" in rewrites))
        name = f"own{number}" if "ids" in rewrites else use.id
        call = {"type": "function", "id": name, "function": {"name": use.name, "arguments": arguments}}
        message["tool_calls"] = [*message.get("tool_calls", ()), call]
        results.append({"role": "tool", "content": "3", "tool_call_id": name})
    return [message, *(results or [AGAIN])]


@settings(max_examples=60)
@given(st.lists(st.tuples(REPLIES, st.sets(st.sampled_from(REWRITES))), min_size=2, max_size=9))
def test_a_client_that_only_appends_gives_one_segment_whatever_it_rewrites(turns):
    model, choices, expected = Model(), [], ASKED
    for text, rewrites in turns:  # it rewrites all the earlier replies in another way each time
        choices.append(model.reply([*OPENING, *(each for choice in choices for each in echo(choice, rewrites))], text))
        results = "<end>\n<start>tool:3" * text.count(CALL)
        expected += text + (f"{results}<end>\n<start>assistant:" if results else ASKED_AGAIN)
    [text] = model.texts()
    assert expected.startswith(text) and model.branches.followed_template()


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(["on", "edit", "compact", "answer"]), st.integers(0, 99)), max_size=20))
def test_any_calls_in_any_order_see_their_own_messages_and_are_trained_once(actions):
    model, known, waiting = Model(), [OPENING], []
    for action, number in [("on", 0), *actions, *[("answer", 0)] * 21]:
        messages = known[number % len(known)]
        if action == "answer":
            if waiting:
                messages, turn = waiting.pop(number % len(waiting))
                known.append([*messages, *echo(model.answer(turn, ["ab", "b", "abab", ""][number % 4]))])
            continue
        if action == "edit":
            at = number % len(messages)
            messages = [*messages[:at], messages[at] | {"content": "X"}, *messages[at + 1 :]]
        elif action == "compact":
            messages = [*OPENING, *messages[2:][-2:]]
        turn = model.ask(messages)
        whole = model.replier.prompt(Call(messages, TOOLS))
        assert model.tokenizer.decode(turn.prompt.tokens) == model.tokenizer.decode(whole.tokens)
        waiting.append((messages, turn))
    assert model.texts()


def test_branches_from_one_reply_keep_its_tokens_which_the_trainer_computes_once():
    model = Model()
    messages = [*OPENING, *echo(model.reply(OPENING, "ab"))]
    for text in "xyz":
        model.reply(messages, text)
    assert model.texts() == [f"{ASKED}ab{ASKED_AGAIN}{text}<end>" for text in "xyz"]
    segments = model.branches.segments
    assert all(np.array_equal(each.tokens[:-2], segments[0].tokens[:-2]) for each in segments)
    assert computed_tokens([each.tokens for each in segments], "shared") == len(segments[0].tokens) - 2 + 3
    assert [each["content"] for each in model.branches.transcript()] == ["ab", "Again.", "z"]
    others = [{"shared": 2, "messages": [{"role": "assistant", "content": text}]} for text in "xy"]
    assert model.branches.others() == others


@pytest.mark.parametrize(("text", "rewrites", "order"), [(CALL, [], 1), ("ab", ["reasoning"], -1)])
def test_replies_that_read_alike_each_keep_their_own_conversation(text, rewrites, order):
    model = Model()
    choices = [model.reply(OPENING, f"<think>{thought}</think>{text}") for thought in "12"]
    for choice, thought in list(zip(choices, "12", strict=True))[::order]:
        model.reply([*OPENING, *echo(choice, ["reasoning", *rewrites])], thought)
    assert [(each[len(ASKED) + 7], each[-6]) for each in model.texts()] == [("1", "1"), ("2", "2")]


@pytest.mark.parametrize("change", ["arguments", "reasoning", "tools"])
def test_a_call_that_changes_more_than_the_form_starts_a_segment(change):
    model = Model()
    said, result = echo(model.reply(OPENING, f"<think>Hm.</think>{CALL}"))
    if change == "arguments":
        said["tool_calls"][0]["function"]["arguments"] = {"a": 7}
    elif change == "reasoning":
        said["reasoning_content"] = "Other."
    model.reply([*OPENING, said, result], "3", [{"function": {"name": "other"}}] if change == "tools" else TOOLS)
    assert [CALL in text for text in model.texts()] == [True, False]


def test_a_template_that_drops_reasoning_starts_a_segment_in_which_the_answer_keeps_its_tokens():
    model = Model(FORGETS)
    model.reply([*OPENING, *echo(model.reply(OPENING, "<think>?</think>ab"))], "b")
    assert model.texts() == [f"{ASKED}<think>?</think>ab<end>", f"{ASKED}ab{ASKED_AGAIN}b<end>"]
    assert model.tokenizer.convert_tokens_to_ids("ab") not in model.branches.segments[1].tokens


def test_a_template_that_writes_calls_anew_gets_them_with_matching_ids():
    model, messages = Model(NEEDS_CALLS), OPENING
    for text in (CALL, "So " + CALL, "3"):
        messages = [*messages, *echo(model.reply(messages, text), ["ids", "order"])]
    [text] = model.texts()
    assert text.count(CALL) == 2


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "llama3_1", "glm4moe", "gptoss", "gemma4"])
def test_an_agent_gets_the_contexts_that_a_session_gets_from_a_real_template(name):
    episode = families.Episode(family(name))
    episode.reply("Ask.", calls=families.CALLS[:1])
    episode.reply("So it rains.", "It rains.")
    episode.add(AGAIN)
    episode.reply("As before.", "Still.")
    branches, messages = Branches(Replier(episode.renderer, episode.task.template_args)), [families.GO]
    for context, tokens, logprobs, versions in turns_of(episode.history.segments):
        turn = branches.turn(Call(messages, [families.WEATHER]))
        assert turn.prompt.tokens.tolist() == context
        said, follower = echo(branches.add(turn, Sample.of(tokens, logprobs, versions, True), None), REWRITES)
        messages = [*messages, said, follower if follower is AGAIN else follower | {"content": "Rain 0"}]
    assert len(branches.segments) == len(episode.history.segments)


def test_a_turn_goes_on_after_text_that_the_client_adds_to_it_or_starts_it_with():
    model, said = Model(), ""
    for text in (f"ab\n{STOP}", f"b {STOP}"):
        choice = model.reply([*OPENING, *([{"role": "assistant", "content": said}] if said else [])], text)
        assert (choice.ending, choice.content) == ("stop_string", text.removesuffix(STOP))
        said += f"{choice.content}{STOP} 7\n"
    messages = [*OPENING, {"role": "assistant", "content": said}, AGAIN]
    rest = model.reply([*messages, {"role": "assistant", "content": "{"}], "ab}").content
    model.reply([*messages, {"role": "assistant", "content": "{" + rest}, AGAIN], "b")
    assert model.texts() == [f"{ASKED}{said}{ASKED_AGAIN}{{ab}}{ASKED_AGAIN}b<end>"]
    assert [each["content"] for each in model.branches.transcript()] == [said, "Again.", "{ab}", "Again.", "b"]


def test_a_result_that_spells_a_control_token_stays_text_in_a_compacted_history():
    model = Model()
    tokens = model.ask(
        [*OPENING, {"role": "assistant", "content": "a"}, {"role": "tool", "content": "<end>"}]
    ).prompt.tokens
    assert tokens.tolist().count(model.tokenizer.eos_token_id) == 5


@pytest.mark.parametrize(
    "messages", [[], [{"role": "user", "content": "\ufdd10\ufdd1"}], [AGAIN | {"content": "\ud800"}]]
)
def test_a_call_that_cannot_be_rendered_is_a_bad_request(messages):
    with pytest.raises(BadRequestError):
        Model().ask(messages)
