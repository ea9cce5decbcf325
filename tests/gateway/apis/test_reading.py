"""Properties that hold for the requests of every API."""

import copy
import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pitstop.gateway.apis.chat_completions import ChatCompletion
from pitstop.gateway.apis.messages import Messages
from pitstop.gateway.apis.reading import MAX_DEPTH, json_object
from pitstop.gateway.apis.responses import Response
from pitstop.gateway.apis.stored_responses import StoredResponses
from pitstop.gateway.calls import BadRequestError, Choice, Result, ToolUse
from tests.support.gateway import CALLS, PARAMETERS, QUESTION, TOOL

TEXT = st.text('a \n"\\é😀\0', max_size=5)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.floats(-9, 9) | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=4,
)
USES = st.builds(ToolUse, TEXT, TEXT, st.dictionaries(TEXT, VALUES, max_size=2))
CHOICES = st.builds(Choice, TEXT, TEXT, st.lists(USES, max_size=2), st.just("end"), st.just(1))
ODD_VALUES = [None, True, -1, 2**70, 0.5, "", "user", "assistant", "tool_result", [], [[]], [{}], {}, {"type": []}]
APIS = ["chat", "responses", "messages"]


def read(api, body):
    body = json_object(msgspec.json.encode(body), "the request")
    if api == "responses":
        return Response(body, "model", StoredResponses())
    return {"chat": ChatCompletion, "messages": Messages}[api](body, "model")


def after(api, choices):
    """Returns the request of an agent that got these replies, and answered each call, or asked again."""
    field, history = "input" if api == "responses" else "messages", list(QUESTION)
    for choice in choices:
        reply, ids = read(api, {field: history}).reply(Result([choice], 1)), [use.id for use in choice.tool_calls]
        if api == "chat":
            history.append(reply["choices"][0]["message"])
            history += [{"role": "tool", "tool_call_id": id, "content": "5"} for id in ids]
        elif api == "responses":
            history += reply["output"] + [{"type": "function_call_output", "call_id": id, "output": "5"} for id in ids]
        else:
            history.append({"role": "assistant", "content": reply["content"]})
            results = [{"type": "tool_result", "tool_use_id": id, "content": "5"} for id in ids]
            history += [{"role": "user", "content": results}] if ids else []
        history += [] if ids else QUESTION
    return {field: history}


@given(st.lists(CHOICES, max_size=3))
def test_every_api_gives_back_the_turns_that_it_was_given(choices):
    chat, responses, messages = (read(api, after(api, choices)).call for api in APIS)
    assert chat == responses == messages
    turns = [message for message in chat.messages if message["role"] == "assistant"]
    for turn, choice in zip(turns, choices, strict=True):
        assert (turn["content"], turn.get("reasoning_content", "")) == (choice.content, choice.reasoning)
        assert [ToolUse(call["id"], **call["function"]) for call in turn.get("tool_calls", [])] == choice.tool_calls


def variants(value):
    """Yields the value with each of its parts in turn left out, or replaced by one of another kind."""
    yield from ODD_VALUES
    if isinstance(value, dict | list):
        for place in value if isinstance(value, dict) else range(len(value)):
            without = copy.copy(value)
            del without[place]
            yield without
            for variant in variants(value[place]):
                changed = copy.copy(value)
                changed[place] = variant
                yield changed


@pytest.mark.parametrize("api", APIS)
def test_a_request_with_any_one_fault_is_refused_or_is_a_whole_call(api):
    tool = {"chat": TOOL, "responses": TOOL["function"] | {"type": "function"}}.get(api)
    body = after(api, [CALLS]) | {"tools": [tool or {"name": "add", "input_schema": PARAMETERS}]}
    body |= dict.fromkeys(["stop", "stop_sequences", "n", "max_tokens", "top_k", "min_p", "tool_choice", "system"])
    body |= dict.fromkeys(["text", "reasoning", "thinking", "response_format", "previous_response_id", "instructions"])
    refused = 0
    for variant in variants(body):
        try:
            exchange = read(api, variant)
        except BadRequestError:
            refused += 1
            continue
        assert exchange.call.messages and all(isinstance(each["content"], str) for each in exchange.call.messages)
        assert all(tool["function"]["name"] for tool in exchange.call.tools)
        assert b"".join(exchange.events(exchange.reply(Result([CALLS], 1))))
    assert refused > 300


@given(st.lists(st.booleans(), min_size=MAX_DEPTH - 3, max_size=MAX_DEPTH + 2))
def test_nesting_is_limited_exactly(levels):
    value = "[{" * MAX_DEPTH
    for is_list in levels:
        value = [1, value] if is_list else {"a": value, "b": 1}
    data = json.dumps({"a": value}).encode()
    if len(levels) < MAX_DEPTH:
        assert json_object(data, "it") == {"a": value}
    else:
        with pytest.raises(BadRequestError, match="nested more than 64"):
            json_object(data, "it")
