"""Anthropic's Messages, as the real `anthropic` client speaks it."""

from dataclasses import replace

import pytest

from pitstop.gateway.calls import Call, Choice
from tests.support.gateway import ANSWER, CALLS, CALLS_AS_MESSAGES, PARAMETERS, QUESTION, TOOL, Gateway, in_a_loop

TOOLS = [{"name": "add", "description": "Adds.", "input_schema": PARAMETERS, "cache_control": {"type": "ephemeral"}}]


async def create(client, stream, **request):
    if not stream:
        return await client.messages.create(model="any", max_tokens=64, **request)
    async with client.messages.stream(model="any", max_tokens=64, **request) as events:
        return await events.get_final_message()


@pytest.mark.parametrize("stream", [False, True])
@in_a_loop
async def test_a_reply_that_is_sent_back_is_the_same_turn(stream):
    results = [
        {"type": "tool_result", "tool_use_id": "c1", "content": "5"},
        {"type": "tool_result", "tool_use_id": "c2", "content": [{"type": "text", "text": "0"}]},
        {"type": "text", "text": "Go on."},
    ]
    request = {"system": [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief."}], "tools": TOOLS}
    async with Gateway(CALLS, ANSWER) as gateway:
        first = await create(gateway.anthropic(), stream, messages=QUESTION, **request)
        messages = [*QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
        second = await create(gateway.anthropic(), stream, messages=messages, **request)
    system, last = {"role": "system", "content": "Be\nbrief."}, {"role": "user", "content": "Go on."}
    assert gateway.calls[1] == Call([system, *QUESTION, *CALLS_AS_MESSAGES, last], [TOOL], max_tokens=64)
    assert [block.type for block in first.content] == ["thinking", "text", "tool_use", "tool_use"]
    assert first.content[0].signature
    assert (first.stop_reason, first.usage.input_tokens, first.usage.output_tokens) == ("tool_use", 11, 9)
    assert ([block.text for block in second.content], second.stop_reason) == ([ANSWER.content], "end_turn")


@pytest.mark.parametrize("stream", [False, True])
@in_a_loop
async def test_a_reply_says_what_ended_it(stream):
    async with Gateway(Choice("", "", [], "stop_string", 1, "END"), replace(ANSWER, ending="length")) as gateway:
        stopped = await create(gateway.anthropic(), stream, messages=QUESTION, stop_sequences=["END"])
        cut_off = await create(gateway.anthropic(), stream, messages=QUESTION)
    assert gateway.calls[0].stop == ("END",)
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("", "stop_sequence", "END")
    assert (cut_off.stop_reason, cut_off.stop_sequence) == ("max_tokens", None)


@in_a_loop
async def test_settings_are_passed_on_under_the_names_of_the_other_apis():
    choice = {"type": "any", "disable_parallel_tool_use": True}
    async with Gateway(ANSWER, ANSWER) as gateway:
        client = gateway.anthropic()
        await create(client, False, messages=QUESTION, tools=TOOLS, tool_choice=choice, thinking={"type": "disabled"})
        await create(client, False, messages=QUESTION, tools=TOOLS, tool_choice={"type": "none"})
    assert gateway.calls[0].sampling == {"tool_choice": "any", "parallel_tool_calls": False, "thinking": False}
    assert gateway.calls[1] == Call(QUESTION, max_tokens=64)


@in_a_loop
async def test_counting_tokens_asks_for_no_reply():
    async with Gateway() as gateway:
        client = gateway.anthropic(base_url=gateway.url.removesuffix("/v1"))
        counted = await client.messages.count_tokens(model="any", messages=QUESTION, tools=TOOLS)
    assert counted.input_tokens == 11 and gateway.calls == [Call(QUESTION, [TOOL], n=0)]
