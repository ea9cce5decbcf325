"""The chat routes of `pitstop serve`, from the real clients down to a scripted engine."""

import asyncio

import pytest

from pitstop.errors import InputError
from pitstop.gateway.calls import BadRequestError, Call, ContextTooLongError, UnknownKeyError
from pitstop.gateway.served_chat import DEFAULT_MAX_TOKENS, ServedChat
from pitstop.trajectory import Sample
from tests.support.families import family, model_of, tokens_of
from tests.support.gateway import KEY, QUESTION, TOOL, Gateway, in_a_loop

CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 2}}\n</tool_call>'


class Engine:
    """Samples one text, and keeps the requests."""

    def __init__(self, text="5<|im_end|>", model=None):
        self.model, self.text, self.requests = model or family("qwen3"), text, []
        self.chat = ServedChat(self.model, self.generate, KEY)

    async def generate(self, request):
        self.requests.append(request)
        if isinstance(self.text, Exception):
            raise self.text
        tokens = tokens_of(self.model, self.text)
        return [Sample.of(tokens, [0.0] * len(tokens), [0] * len(tokens), True) for _ in request.seeds]

    def answer(self, messages=QUESTION, **call):
        return asyncio.run(self.chat.handler(KEY)(Call(messages, **call)))


@in_a_loop
async def test_the_model_sees_the_clients_system_prompt_and_tools_and_the_client_gets_its_calls():
    engine = Engine(f"<think>\nAdd.\n</think>\n\n{CALL}\n{CALL}<|im_end|>")
    gateway, messages = Gateway(), [{"role": "system", "content": "Be brief."}, *QUESTION]
    gateway.handler = engine.chat.handler
    async with gateway:
        create = gateway.openai().chat.completions.create
        both = await create(model="any", messages=messages, tools=[TOOL])
        one = await create(model="any", messages=messages, tools=[TOOL], parallel_tool_calls=False)
        counted = await gateway.anthropic().messages.count_tokens(model="any", messages=QUESTION)
    render = engine.model.tokenizer.apply_chat_template
    expected = render(messages, tools=[TOOL], add_generation_prompt=True, return_dict=False)
    assert engine.requests[0].prompt.tolist() == expected and both.usage.prompt_tokens == len(expected)
    message = both.choices[0].message
    assert (message.reasoning_content, message.content) == ("Add.", None)
    assert [call.function.arguments for call in message.tool_calls] == ['{"a":2}'] * 2
    assert len(one.choices[0].message.tool_calls) == 1 and len(engine.requests) == 2
    assert counted.input_tokens == len(render(QUESTION, add_generation_prompt=True, return_dict=False))


def test_the_callers_settings_hold():
    engine, settings = Engine(), {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "seed": 1}
    for call in ({"sampling": settings, "max_tokens": 9, "n": 2}, {"sampling": {"seed": 1, "top_p": 0}}, {}, {}):
        engine.answer(**call)
    first, same_seed, plain, again = engine.requests
    assert (first.params.temperature, first.params.top_p, first.params.top_k) == (0.5, 0.9, 7)
    assert (first.params.max_tokens, plain.params.max_tokens) == (9, DEFAULT_MAX_TOKENS)
    assert (same_seed.params.temperature, plain.params.temperature) == (0, 1)
    assert first.seeds[1] != first.seeds[0] == same_seed.seeds[0] and plain.seeds != again.seeds
    assert tokens_of(engine.model, "<|im_end|>")[0] in plain.params.stop_tokens


def test_thinking_that_is_turned_off_reaches_the_template():
    engine = Engine()
    engine.answer(sampling={"thinking": False})
    assert engine.model.tokenizer.decode(engine.requests[0].prompt).endswith("</think>\n\n")


def test_a_stop_string_ends_the_reply_and_is_not_in_it():
    engine = Engine("one END two")
    [choice] = engine.answer(stop=("END",)).choices
    assert (choice.content, choice.ending, choice.stop_string, choice.tokens) == ("one ", "stop_string", "END", 7)
    assert engine.requests[0].params.stop == ("END",)


def test_a_reply_gets_the_room_that_the_context_leaves():
    engine = Engine()
    room = engine.model.context - engine.answer([{"role": "user", "content": "a"}]).prompt_tokens + 1
    engine.answer([{"role": "user", "content": "a" * (room - 1)}], max_tokens=100)
    assert engine.requests[-1].params.max_tokens == 1
    with pytest.raises(ContextTooLongError):
        engine.answer([{"role": "user", "content": "a" * room}])


def test_what_cannot_be_served_is_refused_by_name():
    with pytest.raises(UnknownKeyError):
        Engine().chat.handler("wrong \udcff")
    with pytest.raises(BadRequestError, match="cannot apply response_format, tool_choice"):
        Engine().answer(sampling={"tool_choice": "required", "response_format": {"type": "json_object"}})
    with pytest.raises(BadRequestError, match="KV cache"):
        Engine(InputError("more than the KV cache holds")).answer()
    with pytest.raises(BadRequestError, match="chat template"):
        Engine(model=model_of(None)).answer()
