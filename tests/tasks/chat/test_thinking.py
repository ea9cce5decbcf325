"""From sampled tokens to the text that rewards get."""

import dataclasses
import re

import hypothesis
import pytest
from hypothesis import strategies
from trl.rewards import think_format_reward

from pitstop.tasks.chat import Renderer
from pitstop.trajectory import Sample
from tests.support.episodes import TASK, model_with, template
from tests.support.families import family, model_of, tokens_of
from tests.tasks.chat.test_history import pieces_tokenizer
from tests.tasks.chat.test_renderer import AGAIN, USER, ended, turn

ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"


def text_of(model, tokens):
    renderer = Renderer(model)
    return renderer.parse(renderer.render(TASK), Sample.of(tokens, [0] * len(tokens), [0] * len(tokens))).completion


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("qwen3", "<think>so 1</think>12"),
        ("glm4moe", "\n<think>so 1</think>12"),
        ("gemma4", "<|channel>thoughtso 1<channel|>12"),
        ("gptoss", f"{ANALYSIS}so 1{FINAL}12"),
        ("muse_glimmer", " to=self<|message|>so 1<|eom|><|start|>assistant to=user<|message|>12"),
    ],
)
@pytest.mark.parametrize("source", ["", AGAIN], ids=["one reply", "episode"])
def test_rewards_can_tell_thinking_from_answer(play, name, reply, source):
    model = family(name)
    episode, _ = play(ended(model, reply, reply), source, model, tools=())
    assert episode.completion == episode.messages[0]["content"] == "<think>so 1</think>12"


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("[THINK]", "[/THINK]"),
        ("<seed:think>", "</seed:think>"),
        ("<|START_THINKING|>", "<|END_THINKING|><|START_RESPONSE|>"),
        ("<new:think>", "</new:think>"),
        ("<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>"),
    ],
)
def test_other_marks_become_think_but_only_for_a_model_that_has_them(play, start, end):
    special = [start, *re.findall(r"[<\[].*?[>\]]", end)]
    written = f"{start}so 1{end}12"
    assert play([written], model=model_of(template(), special), tools=())[0].completion == "<think>so 1</think>12"
    opens = model_of(template(opening=start), special)
    assert play([f"so 1{end}12"], model=opens, tools=())[0].completion == "<think>so 1</think>12"
    assert play([written], tools=())[0].completion == written


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        (f"{ANALYSIS}so 12", "<think>so 12"),
        ("<|channel|>final<|message|>12", "12"),
        (f"{ANALYSIS}1<|end|><|start|>assistant<|channel|>commentary<|message|>2{FINAL}3", "<think>1\n2</think>3"),
        (
            f"{ANALYSIS}1<|end|><|start|>assistant<|channel|>commentary to=f <|constrain|>json<|message|>{{}}",
            "<think>1</think>to=f\n{}",
        ),
    ],
)
def test_only_the_final_channel_and_calls_are_outside_the_thinking(reply, text):
    assert text_of(family("gptoss"), tokens_of(family("gptoss"), reply)) == text


def test_gpt_oss_gets_its_earlier_answer_without_the_thinking(play):
    model = family("gptoss")
    _, texts = play(ended(model, f"{ANALYSIS}Hm.{FINAL}one", "two"), AGAIN, model, tools=())
    assert f"Go.{FINAL}one<|end|><|start|>user<|message|>Again." in texts[1]


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "qwen3_6", "nemotron_3_nano"])
@pytest.mark.parametrize("source", ["", AGAIN], ids=["one reply", "episode"])
def test_the_format_reward_can_be_earned_where_the_template_opens_the_thinking(play, name, source):
    model = family(name)
    episode, _ = play(ended(model, "Hm.\n</think>12", "Hm.\n</think>12"), source, model, tools=())
    assert episode.completion == "<think>\nHm.\n</think>12"
    assert think_format_reward([episode.messages]) == [1.0]


@pytest.mark.parametrize(
    ("name", "fields", "text"),
    [
        ("qwen3_6", {}, "<think>\n12"),
        ("qwen3_6", {"template_args": {"enable_thinking": False}}, "12"),
        ("qwen3_6", {"prompt": [USER, turn("assistant", "<think>Hm.</think>It is ")]}, "12"),
        ("qwen2_5", {"prompt": [USER, turn("assistant", "Step by step.\n<think>It is ")]}, "<think>12"),
        ("qwen2_5", {"prompt": "<|im_start|>user\nGo.<|im_end|>\n<|im_start|>assistant\nWell.\n<think>"}, "<think>12"),
        ("qwen2_5", {"prompt": "Start with <think>"}, "12"),
        (None, {"prompt": "User: Use <think> tags.\nAssistant: <think>"}, "<think>12"),
        (None, {"prompt": "User: Use <think> tags.\nAssistant:"}, "12"),
    ],
)
def test_a_completion_starts_with_think_only_if_the_prompt_left_it_open(play, name, fields, text):
    model = family(name) if name else model_of(None)
    assert play(["12"], "", model, dataclasses.replace(TASK, **fields), tools=())[0].completion == text


def test_a_call_within_another_familys_thinking_is_not_made(play):
    call = '<tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}}</tool_call>'
    model = model_of(template(opening="[THINK]"), ["[THINK]", "[/THINK]"])
    episode, _ = play([f"Add.[/THINK]{call}", f"Or {call}?[/THINK]3"], model=model)
    assert episode.tool_calls == 1 and episode.messages[0]["content"] == "<think>Add.</think>"


def test_a_dropped_token_leaves_two_numbers_apart_and_all_other_text_as_it_is():
    model = model_with(template(), pieces_tokenizer())
    tokens = model.tokenizer.convert_tokens_to_ids(["<start>", "1", "<start>", "2", "<end>", "▁", "3", *"<end>"])
    assert text_of(model, [*tokens, 9999, tokens[1]]) == "1\n2 3<end>\n1"  # 9999 is in a padded vocabulary


PIECES = ["1", "2", " ", "<pad>", "<think>", "</think>", "<|channel|>", "<|message|>", "<|end|>", ANALYSIS, FINAL]


@hypothesis.given(strategies.lists(strategies.sampled_from(PIECES), max_size=12))
def test_no_tokens_give_a_number_that_was_not_sampled_or_leave_a_special_token(pieces):
    model = family("gptoss")
    text = text_of(model, tokens_of(model, "".join(pieces)))
    assert set(re.findall(r"\d+", text)) <= set(re.findall(r"\d+", "".join(pieces)))
    assert "<|" not in text and "<pad>" not in text and text.isascii()
