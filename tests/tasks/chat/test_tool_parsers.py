import hypothesis
import pytest
from hypothesis import strategies

from pitstop.errors import InputError
from pitstop.tasks import ToolCall
from pitstop.tasks.chat import tool_parsers
from tests.support.episodes import HERMES_CALL, model_with, template

JSON = '{"name": "add", "arguments": {"a": 1, "b": 2}}'
XML = "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n</parameter>\n</function>\n"
WRITES_XML = (
    "<tool_call><function={{ c.function.name }}>{% for key, value in c.function.arguments.items() %}"
    "<parameter={{ key }}>{{ value }}</parameter>{% endfor %}</function></tool_call>"
)
WRITES_LLAMA = '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}'
WRITES_MISTRAL = "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}"
WRITES_LFM2 = (
    "<|tool_call_start|>[{{ c.function.name }}({% for key, value in c.function.arguments.items() %}"
    "{{ key }}={{ value | tojson }},{% endfor %})]<|tool_call_end|>"
)
LLAMA = JSON.replace("arguments", "parameters")


@pytest.mark.parametrize(
    ("written", "reply", "calls"),
    [
        (HERMES_CALL, f"So:<tool_call>\n{JSON}\n</tool_call>\n<tool_call>{JSON}", 2),
        (HERMES_CALL, r'<tool_call>{"name": "add", "arguments": "{\"a\": 1, \"b\": \"2\"}"}</tool_call>', 1),
        (HERMES_CALL, f"<think>Or <tool_call>{JSON}</tool_call>?</think>No.", 0),
        (HERMES_CALL, JSON, 0),
        (WRITES_LFM2, "<|tool_call_start|>[add(a=1, b=2), add(b='1', a=2)]<|tool_call_end|>Adding.", 2),
        (WRITES_LFM2, f"<|tool_call_start|>[{JSON}]<|tool_call_end|>", 1),
        (WRITES_XML, f"{XML}</tool_call>\n{XML}</tool_call>", 2),
        (WRITES_LLAMA, f"<|python_tag|>{LLAMA}; {LLAMA}", 2),
        (WRITES_LLAMA, LLAMA, 1),
        (WRITES_LLAMA, '{"name": "Ada", "born": 1815}', 0),
        ("[TOOL_CALLS][{{ c.function | tojson }}]", f"[TOOL_CALLS] [{JSON}, {JSON}]", 2),
        (WRITES_MISTRAL, '[TOOL_CALLS]add[ARGS]{"a": 1, "b": 2}[TOOL_CALLS]add[CALL_ID]x1[ARGS]{"a": 2, "b": 1}', 2),
    ],
)
def test_calls_are_read_in_the_format_that_the_template_writes(play, written, reply, calls):
    episode, _ = play([reply, "Done."], model=model_with(template(call=written)), turn_tokens=999)
    assert [message["content"] for message in episode.messages if message["role"] == "tool"] == ["3"] * calls


def test_a_template_that_writes_no_calls_must_describe_them(play):
    with pytest.raises(InputError, match="neither writes tool calls nor describes a format"):
        play([], model=model_with(template(call="")))
    described = 'Call as <tool_call>{"name": ..., "arguments": ...}</tool_call>' + template(call="")
    episode, _ = play([f"<tool_call>{JSON}</tool_call>", "Done."], model=model_with(described))
    assert episode.messages[1]["content"] == "3"


@pytest.mark.parametrize("written", ["<use>{{ c.function | tojson }}</use>", ""])
def test_a_tokenizer_may_declare_a_format_of_its_own(play, written):
    model = model_with(template(call=written))
    calls = {"open": "<use>", "close": "</use>", "repeats": True, "content": "json"}
    fields = {"tool_calls": calls, "content": {"close": "<end>", "content": "text"}}
    model.tokenizer.response_template = {"start_anchor": "<start>assistant:", "fields": fields}
    episode, _ = play([f"So<use>{JSON}</use>", "<use>{</use>", "Done."], model=model)
    said, added, _, refused, _ = (message["content"] for message in episode.messages)
    assert (said, added) == ("So", "3") and refused.startswith("Error: the tool call cannot be read")


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("add(1, 2)", "not JSON"),
        ("[" * 5000, "not JSON"),
        ("", "empty"),
        ('{"arguments": {}}', 'no "name"'),
        ('{"name": "add", "arguments": [1, 2]}', "not a JSON object"),
    ],
    ids=lambda text: text[:20],
)
def test_a_malformed_call_says_why(body, reason):
    _, [call] = tool_parsers.hermes(f"<tool_call>{body}</tool_call>")
    assert reason in call.error


@pytest.mark.parametrize(
    "body", ["add(1, 2)", "add(a=open('x'))", "add(**{})", "add(a={1})", "add(a=", "[]", "-" * 9999]
)
def test_a_python_call_that_is_more_than_names_and_literals_is_malformed(body):
    _, [call] = tool_parsers.lfm2(f"<|tool_call_start|>{body}<|tool_call_end|>")
    assert call.error


VALUES = strategies.recursive(
    strategies.none() | strategies.booleans() | strategies.integers() | strategies.text(),
    lambda inner: strategies.lists(inner) | strategies.dictionaries(strategies.text(), inner),
    max_leaves=5,
)


@hypothesis.given(VALUES)
def test_a_python_call_reads_back_as_it_was_written(value):
    text = f"So <|tool_call_start|>[f(a={value!r}, b=[true, null])]<|tool_call_end|>"
    assert tool_parsers.lfm2(text) == ("So ", [ToolCall("f", {"a": value, "b": [True, None]})])


FRAGMENTS = ["<tool_call>", "</tool_call>", "<function=f>", "</function>", "<parameter=a>", "[TOOL_CALLS]", "f[ARGS]"]
FRAGMENTS += ["<|python_tag|>", '{"name":', '"f"', ',"arguments":', "null", "1", JSON, *"{}[];\n"]
FRAGMENTS += ["<|tool_call_start|>", "<|tool_call_end|>", "f(", "a=", *")',\0"]


@hypothesis.given(strategies.lists(strategies.sampled_from(FRAGMENTS)).map("".join))
def test_any_text_gives_calls_that_are_well_formed_or_say_why_not(text):
    for parser in tool_parsers.PARSERS:
        for call in parser(text)[1]:
            assert isinstance(call.name, str) and isinstance(call.arguments, dict)
            assert call.error is None or call == ToolCall("", error=call.error)
