"""The tokens of a given conversation, against those of an RL episode that samples the same replies."""

import dataclasses
from pathlib import Path

import pytest
import trl
from hypothesis import given, settings
from hypothesis import strategies as st

from pitstop.errors import InputError
from pitstop.tasks.chat.demonstrator import Demonstrator
from tests.support.episodes import TASK, model_with, template
from tests.support.models import EOS, byte_tokenizer
from tests.tasks.chat.test_history import FORGETS, THOUGHT_APART, TOOL_THEN_USER, pieces_tokenizer

ADD = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}
CALL = {"type": "function", "id": "theirs", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}
WRITTEN_CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>'


def says(content, **fields):
    return {"role": "assistant", "content": content} | fields


def asks(content):
    return {"role": "user", "content": content}


def segments_of(model, *turns, **fields):
    return Demonstrator(model).segments(dataclasses.replace(TASK, answer=list(turns), **fields))


def learned(model, *turns, **fields):
    """Returns the text that is learned in each segment."""
    return [model.tokenizer.decode(each.sampled_tokens) for each in segments_of(model, *turns, **fields)]


def published(name, *marks, stop_tokens=()):
    """A model with a real chat template. Its own end of text is not the template's end of turn, as in a base model."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": list(marks), "bos_token": "<s>"})
    source = (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text()
    return model_with(source, tokenizer, [EOS, *tokenizer.convert_tokens_to_ids(list(stop_tokens))])


def qwen(name="qwen3"):
    return published(name, "<|im_start|>", "<|im_end|>")


@pytest.mark.parametrize(
    ("content", "thought", "count"),
    [
        ("{{ m.content }}", "<think>\n{}\n</think>\n\n", 1),
        (FORGETS, "<think>\n{}\n</think>\n\n", 2),
        (THOUGHT_APART, "<think>\n{}</think>", 2),
    ],
    ids=["keeps", "forgets", "apart"],
)
def test_a_conversation_has_the_tokens_of_the_episode_with_its_replies(play, content, thought, count):
    model = model_with(template(content))
    replies = [thought.format("Add.") + WRITTEN_CALL, thought.format("So.") + "3", thought.format("Sure?") + "Yes."]
    episode, _ = play(replies, TOOL_THEN_USER, model)
    turns = [
        says("", tool_calls=[CALL], reasoning_content="Add."),
        {"role": "tool", "content": "3", "tool_call_id": "theirs"},
        says("3", reasoning_content="So."),
        asks("Again."),
        says("<think>\nSure?\n</think>\n\nYes."),
    ]
    ours = segments_of(model, *turns, tools=(ADD,))
    assert len(ours) == len(episode.segments) == count
    for one, other in zip(ours, episode.segments, strict=True):
        assert (one.tokens.tolist(), one.mask.tolist()) == (other.tokens.tolist(), other.mask.tolist())


@settings(max_examples=25)
@given(st.lists(st.text("ab <>\n", min_size=1, max_size=6), min_size=1, max_size=25))
def test_a_template_that_keeps_history_gives_its_own_text_and_each_reply_is_learned_once(texts):
    model = model_with(template())
    turns = [turn for text in texts for turn in (asks(f"Why {text}?"), says(text))][1:]
    [segment] = segments_of(model, *turns)
    whole = model.tokenizer.apply_chat_template([asks("Go."), *turns], tokenize=False)
    assert model.tokenizer.decode(segment.tokens) == whole.removesuffix("\n")
    assert model.tokenizer.decode(segment.sampled_tokens) == "".join(f"{text}<end>" for text in texts)


def test_qwen3_learns_each_reasoning_in_the_context_that_has_dropped_the_earlier_ones():
    model, turns = qwen(), [says("4", reasoning_content="One."), asks("And?"), says("5", reasoning_content="Two.")]
    assert learned(model, *turns) == [f"<think>\n{t}\n</think>\n\n{a}<|im_end|>" for t, a in (("One.", 4), ("Two.", 5))]
    assert "One." not in model.tokenizer.decode(segments_of(model, *turns)[1].tokens)


def test_thinking_that_is_switched_off_is_not_learned_and_cannot_be_given():
    off = {"template_args": {"enable_thinking": False}}
    assert learned(qwen(), says("4"), **off) == ["4<|im_end|>"]
    with pytest.raises(InputError, match=r"line 1: cannot render the reply .* set not to think"):
        learned(qwen(), says("4", reasoning_content="Hm."), **off)


@pytest.mark.parametrize(
    "reply", [says("4", reasoning_content="Hm."), says("<think>\nHm.\n</think>\n\n4"), says("Hm.\n</think>\n\n4")]
)
def test_thinking_that_the_prompt_opens_is_not_opened_again(reply):
    end = "<｜end▁of▁sentence｜>"  # noqa: RUF001
    r1 = published("deepseek_r1_distill", "<｜User｜>", "<｜Assistant｜>", end)  # noqa: RUF001
    assert learned(r1, reply) == [f"Hm.\n</think>\n\n4{end}"]
    assert learned(qwen("qwen3_5_think"), reply) == ["Hm.\n</think>\n\n4<|im_end|>"]


def test_a_reply_ends_as_its_family_ends_one():
    channels = published("gptoss", "<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|return|>")
    assert learned(channels, says("4", reasoning_content="Hm.")) == [
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>4<|return|>"
    ]
    assert learned(published("glm4moe", "<|user|>", "<|assistant|>"), says("4")) == ["\n<think></think>\n4<|user|>"]
    assert learned(qwen("qwen2_5"), says("4")) == ["4<|im_end|>"]
    assert learned(model_with(None), says(" 4")) == [" 4<end>"]


def test_an_end_of_turn_in_a_reply_neither_ends_it_early_nor_twice():
    [segment] = segments_of(model := model_with(template()), says("Write <end> last.<end>"))
    assert model.tokenizer.decode(segment.sampled_tokens) == "Write <end> last.<end>"
    assert segment.sampled_tokens.tolist().count(EOS) == 1


def test_a_reply_gets_no_space_from_sentencepiece():
    model = model_with(template(), pieces_tokenizer())
    [segment] = segments_of(model, says("ab"))
    assert model.tokenizer.convert_ids_to_tokens(segment.sampled_tokens.tolist()) == ["ab", "<end>"]


def test_a_prefill_and_a_reply_of_weight_0_are_read_but_not_learned():
    model = model_with(template())
    assert learned(model, says(" 4."), prompt=[asks("2+2?"), says("It is")]) == [" 4.<end>"]
    turns = [says("4"), asks("And?"), says("Wrong.", weight=0), asks("No."), says("5")]
    assert learned(model, *turns) == ["4<end>5<end>"]
    assert "Wrong." in model.tokenizer.decode(segments_of(model, *turns)[0].tokens)


def test_what_a_model_could_not_show_is_refused():
    with pytest.raises(InputError, match="leaves out its text or its tool calls"):
        learned(model_with(template(call="")), says("", tool_calls=[CALL]))
    with pytest.raises(InputError, match="is a conversation, but the model has no chat template"):
        learned(model_with(None), says("4"), asks("And?"), says("5"))
