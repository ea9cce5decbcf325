"""The Responses API, as the real `openai` client and `openai-agents` speak it."""

import copy
from dataclasses import replace

import pytest

from pitstop.gateway.apis import stored_responses
from pitstop.gateway.apis.exchange import NotStoredError
from pitstop.gateway.apis.stored_responses import ResponseStores, StoredResponses
from pitstop.gateway.calls import Call, ToolUse
from tests.support.gateway import ANSWER, CALLS, CALLS_AS_MESSAGES, QUESTION, TOOL, Gateway, in_a_loop

TOOLS = [{"type": "function", "strict": False} | TOOL["function"]]
OUTPUTS = [
    {"type": "function_call_output", "call_id": "c1", "output": "5"},
    {"type": "function_call_output", "call_id": "c2", "output": [{"type": "input_text", "text": "0"}]},
]


async def create(client, stream, **request):
    if not stream:
        return await client.responses.create(model="any", **request)
    async with client.responses.stream(model="any", **request) as events:
        seen = [event async for event in events]
    response = seen[-1].response
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    assert seen[-1].type == f"response.{response.status}"
    texts = [event.snapshot for event in seen if event.type == "response.output_text.delta"]
    arguments = [event.snapshot for event in seen if event.type == "response.function_call_arguments.delta"]
    assert "".join(texts) == response.output_text
    assert arguments == [item.arguments for item in response.output if item.type == "function_call"]
    return response


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("history", ["items", "references", "previous_response_id"])
@in_a_loop
async def test_a_reply_that_is_sent_back_or_referred_to_is_the_same_turn(stream, history):
    async with Gateway(CALLS, ANSWER) as gateway:
        client = gateway.openai()
        first = await create(client, stream, input=QUESTION[0]["content"], instructions="Replaced.", tools=TOOLS)
        references = [{"type": "item_reference", "id": item.id} for item in first.output]
        request = {
            "items": {"input": [*QUESTION, *first.output, *OUTPUTS]},
            "references": {"input": [*QUESTION, *references, *OUTPUTS]},
            "previous_response_id": {"input": OUTPUTS, "previous_response_id": first.id},
        }[history]
        second = await create(client, stream, instructions="Be brief.", tools=TOOLS, **request)
    assert gateway.calls[1] == Call([{"role": "system", "content": "Be brief."}, *QUESTION, *CALLS_AS_MESSAGES], [TOOL])
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (first.usage.input_tokens, first.usage.output_tokens, first.usage.total_tokens) == (11, 9, 20)
    assert (second.output_text, second.status) == (ANSWER.content, "completed")


@pytest.mark.parametrize("stream", [False, True])
@in_a_loop
async def test_a_reply_that_was_cut_off_is_incomplete(stream):
    async with Gateway(replace(ANSWER, ending="length")) as gateway:
        response = await create(gateway.openai(), stream, input=QUESTION, max_output_tokens=4)
    assert gateway.calls == [Call(QUESTION, max_tokens=4)]
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


@in_a_loop
async def test_a_response_is_found_only_with_its_own_key_and_if_it_was_stored():
    import openai

    async with Gateway(ANSWER, ANSWER) as gateway:
        gateway.keys.add("other")
        own, other = gateway.openai(), gateway.openai(api_key="other")
        for client, store in ((other, True), (own, False)):
            first = await create(own, False, input="a", store=store)
            with pytest.raises(openai.BadRequestError, match="Previous response with id"):
                await create(client, False, input="b", previous_response_id=first.id)
            with pytest.raises(openai.BadRequestError, match="not found"):
                await create(client, False, input=[{"id": first.output[0].id}])
    assert len(gateway.calls) == 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["responses", "previous_response_id", "chat"])
@in_a_loop
async def test_an_agent_of_openai_agents_only_appends(stream, api):
    import agents

    @agents.function_tool
    def add(a: int, b: int) -> int:
        """Adds."""
        return a + b

    agents.set_trace_processors([])
    uses = [replace(CALLS, tool_calls=[ToolUse(f"c{b}", "add", {"a": 2, "b": b})]) for b in (3, 4)]
    async with Gateway(*uses, ANSWER) as gateway:
        provider = agents.OpenAIProvider(openai_client=gateway.openai(), use_responses=api != "chat")
        options = {
            "run_config": agents.RunConfig(model_provider=provider, tracing_disabled=True),
            "auto_previous_response_id": api == "previous_response_id",
        }
        agent = agents.Agent(name="adder", instructions="Be brief.", tools=[add], model="any")
        if stream:
            result = agents.Runner.run_streamed(agent, "2 + 3?", **options)
            async for _ in result.stream_events():
                pass
        else:
            result = await agents.Runner.run(agent, "2 + 3?", **options)
    _, second, third = gateway.calls
    assert result.final_output == ANSWER.content and third.messages[:4] == second.messages
    said = [(message["role"], message["content"]) for message in third.messages]
    turn = ("assistant", CALLS.content)
    assert said == [("system", "Be brief."), ("user", "2 + 3?"), turn, ("tool", "5"), turn, ("tool", "6")]
    assert [tool["function"]["name"] for tool in third.tools] == ["add"] and third.sampling == {}


def test_the_responses_of_keys_that_have_closed_do_not_pile_up():
    open_keys = set()
    stores = ResponseStores(open_keys.__contains__)
    for number in range(2000):
        open_keys ^= {str(number)} | ({str(number - 100)} if number > 100 else set())
        stores.of(str(number)).add("resp_a", [], [])
    assert len(stores._stores) < 130
    assert all(stores.of(key).conversation("resp_a") == [] for key in open_keys)


def test_a_history_that_is_sent_again_is_kept_once_and_old_responses_go(monkeypatch):
    monkeypatch.setattr(stored_responses, "MAX_RESPONSES", 2)
    stored = StoredResponses()
    for name, items in {"a": QUESTION, "b": QUESTION + OUTPUTS, "c": QUESTION + OUTPUTS[::-1]}.items():
        stored.add(name, copy.deepcopy(items), [])
    assert stored.conversation("c") == QUESTION + OUTPUTS[::-1]
    assert stored.conversation("c")[0] is stored.conversation("b")[0]
    with pytest.raises(NotStoredError):
        stored.conversation("a")
