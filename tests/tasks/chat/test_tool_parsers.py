import functools
import json

import hypothesis
import pytest
from hypothesis import strategies

from pitstop.errors import InputError
from pitstop.tasks import ToolCall
from pitstop.tasks.chat import Renderer, reply_message, result_message, tool_parsers
from pitstop.tasks.chat.arguments import typed
from pitstop.trajectory import Sample
from tests.support.episodes import HERMES_CALL, model_with, template
from tests.support.families import family, tokens_of
from tests.tasks.chat.test_families import ASKED, DSML, deepseek

JSON = '{"name": "add", "arguments": {"a": 1, "b": 2}}'
NOTED = JSON.replace("{", '{"note": "</think>", ', 1)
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
        (HERMES_CALL, f"<think>Or <tool_call>{JSON}</think>No.", 0),
        (HERMES_CALL, f"<think>Hm.</think>Or <tool_call>{JSON}</tool_call>?</think>No.", 0),
        (HERMES_CALL, f"<tool_call>{NOTED}</tool_call>", 1),
        (HERMES_CALL, f"<think>Hm.</think><tool_call>{NOTED}</tool_call>", 1),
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


def in_gemmas_words(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{in_gemmas_words(key)}:{in_gemmas_words(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(in_gemmas_words, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


@hypothesis.given(VALUES)
def test_a_call_of_gemmas_reads_back_as_it_was_written(value):
    text = f'<|tool_call>call:f-g{{a:{in_gemmas_words(value)}, b c:{{d:None}},e:"x, y: None"}}<tool_call|>'
    assert tool_parsers.gemma(text) == ("", [ToolCall("f-g", {"a": value, "b c": {"d": None}, "e": "x, y: None"})])


def tool_with(schema):
    definitions = {"Code": {"type": "string"}, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"type": "object"}]}}
    return {"function": {"name": "f", "parameters": {"properties": {"a": schema}, "$defs": definitions}}}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, " 5\n", " 5\n"),
        ({"type": "string"}, "null", "null"),
        ({"type": "integer"}, "5", 5),
        ({"type": "integer"}, "five", "five"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', null]", ["a", None]),
        ({"type": ["integer", "string"]}, "5", "5"),
        ({"type": "string", "nullable": True}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Code"}, "5", "5"),
        ({"$ref": "#/$defs/Loop"}, "{}", {}),
        ({}, "5", 5),
    ],
)
def test_an_argument_that_is_written_as_text_gets_the_type_of_its_schema(schema, text, value):
    assert repr(typed("f", {"a": text, "other": "5"}, [tool_with(schema)])) == repr({"a": value, "other": "5"})


SCHEMAS = strategies.recursive(
    VALUES,
    lambda inner: strategies.dictionaries(strategies.sampled_from(["type", "anyOf", "$ref", "enum"]), inner),
    max_leaves=4,
)


@hypothesis.given(SCHEMAS, strategies.text())
def test_no_schema_makes_typing_raise(schema, text):
    json.dumps(typed("f", {"a": text}, [tool_with(schema)]))


@pytest.mark.parametrize(
    ("parser", "good", "bad"),
    [
        (tool_parsers.glm, "<tool_call>f\n</tool_call>", "<tool_call>f<arg_key>a</arg_key></tool_call>"),
        (tool_parsers.gemma, "<|tool_call>call:f{}<tool_call|>", "<|tool_call>call:f{a:b}"),
        (tool_parsers.gemma, "<|tool_call>call:f{}", "<|tool_call>call:f{a:" + "[" * 99 + "]" * 99 + "}"),
        (tool_parsers.harmony, " to=functions.f<|message|>{}", " to=functions.f<|message|>[1]"),
        (tool_parsers.muse, ' to=f<|message|><atem:invoke name="f">', " to=f<|message|>{}"),
        (tool_parsers.deepseek, deepseek("«tool call begin»f«tool sep»{}"), deepseek("«tool call begin»f«tool sep»{")),
        (tool_parsers.dsml, f'<{DSML}invoke name="f">', f'<{DSML}invoke name="f">a=1'),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_malformed_call_leaves_the_next_one_whole(parser, good, bad):
    _, [first, second] = tool_parsers.read(parser, bad + good, [])
    assert "cannot be read" in first.error and second == ToolCall("f")


FRAGMENTS = ["<tool_call>", "</tool_call>", "<function=f>", "</function>", "<parameter=a>", "[TOOL_CALLS]", "f[ARGS]"]
FRAGMENTS += ["<|python_tag|>", '{"name":', '"f"', ',"arguments":', "null", "1", JSON, *"{}[];\n"]
FRAGMENTS += ["<|tool_call_start|>", "<|tool_call_end|>", "f(", "a=", *")',\0 f", '\\"', "a:", "<think>", "</think>"]
FRAGMENTS += ["<arg_key>a</arg_key>", "<arg_value>", "</arg_value>", "<tool_call>f", "<|channel>thought", "<channel|>"]
FRAGMENTS += ["<|tool_call>call:f{", '<|"|>', "<tool_call|>", " to=functions.f", " to=self", "<|message|>", "<|end|>"]
FRAGMENTS += ["<|channel|>analysis", "<|channel|>final", "<|start|>assistant", " to=f<|message|>", "</atem:invoke>"]
FRAGMENTS += ['<atem:invoke name="f">', '<atem:parameter name="a">', *deepseek("«tool call begin» «tool sep»").split()]
TEXTS = strategies.lists(strategies.sampled_from(FRAGMENTS)).map("".join)


@hypothesis.given(TEXTS | strategies.text())
def test_any_text_gives_calls_that_are_well_formed_or_say_why_not(text):
    for parser in tool_parsers.PARSERS:
        for call in tool_parsers.read(parser, text, [tool_with({"type": "array"})])[1]:
            assert isinstance(call.name, str) and isinstance(call.arguments, dict)
            assert call.error is None or call == ToolCall("", error=call.error)


@pytest.mark.parametrize("parser", tool_parsers.PARSERS, ids=lambda parser: parser.__name__)
def test_a_model_that_repeats_itself_does_not_hang_a_parser(parser):
    """A search that started again at each repeat would take minutes on these, and meet the time limit of a test."""
    starts = ["", "<tool_call><function=f>", "<|tool_call>call:f{", ' to=f<|message|><atem:invoke name="f">']
    for repeated in ['\\"', " ", "<arg_key>a</arg_key><arg_value>", "<parameter=a>", '<atem:parameter name="a">']:
        for start in starts:
            assert len(tool_parsers.read(parser, start + repeated * (200_000 // len(repeated)), [])[1]) <= 1


@functools.cache
def renderer_of(name):
    return Renderer(family(name), multi_turn=True)


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v5", "muse_glimmer", "glm4moe"])
@hypothesis.settings(max_examples=30)
@hypothesis.given(texts=strategies.lists(TEXTS, min_size=2, max_size=2))
def test_an_episode_goes_on_after_any_reply(name, texts):
    renderer = renderer_of(name)
    history, made = renderer.new_history(renderer.render(ASKED)), 0
    prompt = renderer.bridge(history)
    for text in texts:
        tokens = tokens_of(family(name), text) + renderer.stop_tokens[-1:]
        reply = renderer.parse(prompt, sample := Sample.of(tokens, [0] * len(tokens), [0] * len(tokens), True))
        history.add_reply(prompt, sample, reply_message(reply.raw_content, reply.tool_calls, made))
        results = [result_message("Noted.", call, number) for number, call in enumerate(reply.tool_calls, made)]
        prompt, made = renderer.bridge(history, results or [{"role": "user", "content": "Noted."}]), made + len(results)
        assert "Noted." in family(name).tokenizer.decode(prompt.tokens[-120:])
