"""Chat Completions, as the real `openai` client speaks it."""

from dataclasses import replace

import pytest

from pitstop.gateway.calls import Call, Choice
from tests.support.gateway import ANSWER, CALLS, CALLS_AS_MESSAGES, MODEL, QUESTION, TOOL, Gateway, in_a_loop


async def complete(client, stream, **request):
    if not stream:
        return await client.chat.completions.create(model="any", **request)
    from openai.lib.streaming.chat import ChatCompletionStreamState

    state = ChatCompletionStreamState()
    options = {"stream": True, "stream_options": {"include_usage": True}}
    async for chunk in await client.chat.completions.create(model="any", **request, **options):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


@pytest.mark.parametrize("stream", [False, True])
@in_a_loop
async def test_a_reply_that_is_sent_back_is_the_same_turn(stream):
    async with Gateway(CALLS, ANSWER) as gateway:
        client, messages = gateway.openai(), [{"role": "developer", "content": "Be brief."}, *QUESTION]
        first = await complete(client, stream, messages=messages, tools=[TOOL])
        messages.append(first.choices[0].message)
        messages.append({"role": "tool", "tool_call_id": "c1", "content": "5"})
        messages.append({"role": "tool", "tool_call_id": "c2", "content": [{"type": "text", "text": "0"}]})
        second = await complete(client, stream, messages=messages, tools=[TOOL])
    assert gateway.calls[1] == Call([{"role": "system", "content": "Be brief."}, *QUESTION, *CALLS_AS_MESSAGES], [TOOL])
    assert (first.model, first.choices[0].finish_reason) == (MODEL, "tool_calls")
    assert (first.usage.prompt_tokens, first.usage.completion_tokens, first.usage.total_tokens) == (11, 9, 20)
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == (ANSWER.content, "stop")
    assert second.choices[0].message.tool_calls is None


@pytest.mark.parametrize("stream", [False, True])
@in_a_loop
async def test_each_of_several_choices_has_its_own_ending(stream):
    stopped, empty = Choice("a", "", [], "stop_string", 2, "END"), Choice("", "", [], "end", 1)
    async with Gateway(stopped, replace(ANSWER, ending="length"), empty, replace(CALLS, content="")) as gateway:
        reply = await complete(gateway.openai(), stream, messages=QUESTION, n=4, stop="END", max_completion_tokens=7)
    assert gateway.calls == [Call(QUESTION, stop=("END",), max_tokens=7, n=4)]
    endings = [(choice.message.content, choice.finish_reason) for choice in reply.choices]
    assert endings == [("a", "stop"), (ANSWER.content, "length"), ("", "stop"), (None, "tool_calls")]
    assert reply.usage.completion_tokens == 16


@in_a_loop
async def test_only_settings_that_would_change_the_reply_are_passed_on():
    idle = {"frequency_penalty": 0.0, "tool_choice": "auto", "response_format": {"type": "text"}, "user": "me"}
    active = {
        "temperature": 0,
        "presence_penalty": 1,
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "response_format": {"type": "json_object"},
    }
    extra = {"top_k": -1, "new_field": [1], "min_p": None, "chat_template_kwargs": {"enable_thinking": False}}
    async with Gateway(ANSWER, ANSWER, ANSWER) as gateway:
        for settings in (idle | {"extra_body": extra}, active, {"tool_choice": "none"}):
            await complete(gateway.openai(), False, messages=QUESTION, tools=[TOOL], **settings)
    assert gateway.calls == [
        Call(QUESTION, [TOOL], template_args={"enable_thinking": False}),
        Call(QUESTION, [TOOL], sampling=active),
        Call(QUESTION),
    ]
