import asyncio
import json
from pathlib import Path

import pytest

from pitstop.errors import InputError
from pitstop.tasks import ToolCall
from pitstop.tasks.tools import Toolbox

CALCULATOR = Path(__file__).parents[2] / "examples/calculator"


@pytest.fixture
def toolbox(tmp_path):
    def toolbox(source, timeout_s=60):
        (tmp_path / "mine.py").write_text(f"import asyncio, threading\n{source}")
        return Toolbox([f"{tmp_path}/mine.py:f"], timeout_s)

    return toolbox


@pytest.mark.parametrize(
    ("docstring", "description", "note"),
    [
        ("", "f", "city"),
        ("Finds the weather.", "Finds the weather.", "city"),
        ("Finds it.\n\n    Args:\n        city: Where\n    ", "Finds it.", "Where"),
    ],
)
def test_a_tool_is_described_with_as_much_docstring_as_it_has(toolbox, docstring, description, note):
    [schema] = toolbox(
        f'def f(city: str, *, days: "list[int]" = ()) -> threading.Thread:\n    """{docstring}"""'
    ).schemas
    days = {"type": "array", "items": {"type": "integer"}, "description": "days"}
    properties = {"city": {"type": "string", "description": note}, "days": days}
    parameters = {"type": "object", "properties": properties, "required": ["city"]}
    assert schema["function"] == {"name": "f", "description": description, "parameters": parameters}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(city): pass", "the tool f needs a type hint on its argument, as in `city: str`"),
        ("def f(*cities: str): pass", r"takes \*cities: str, but a model passes each argument by its name"),
        ("def f(city: 'Town'): pass", "cannot be described to the model: name 'Town'"),
        ("f = print", "wrap it in a function"),
    ],
)
def test_a_tool_that_cannot_be_described_is_refused(toolbox, source, message):
    with pytest.raises(InputError, match=message):
        toolbox(source)


def test_two_tools_cannot_share_a_name(environment):
    with pytest.raises(InputError, match="two tools are named add"):
        environment(tools=["add", "add"])


@pytest.mark.parametrize(
    ("source", "arguments", "text"),
    [
        ("def f(a: int, b: str, c: list[int]): return [a, b, c]", {"a": "1", "b": 2, "c": "[3]"}, '[1, "2", [3]]'),
        ("async def f(a: str): return a", {"a": "[1,2]"}, "[1,2]"),
        ("def f(): return asyncio.sleep(0, {'é': {1}})", {}, '{"é": "{1}"}'),
        ("def f(a: int): pass", {"b": 1}, "Error: f: a: Missing required argument; b: Unexpected keyword argument"),
        ("def f(): return 1 / 0", {}, "Error: ZeroDivisionError: division by zero"),
        ("def f(): next(iter([]))", {}, "Error: StopIteration: "),
        ("def f(): raise SystemExit(2)", {}, "Error: SystemExit: 2"),
        ("class Late(BaseException): ...\ndef f(): raise Late(2)", {}, "Error: Late: 2"),
        ("class Late(BaseException): ...\nasync def f(): raise Late(2)", {}, "Error: Late: 2"),
        ("import os\ndef f(): os._exit(3)", {}, "Error: f did not return: its process exited with code 3"),
        ("async def f(): raise TimeoutError('its own')", {}, "Error: TimeoutError: its own"),
        ("async def f(): raise asyncio.CancelledError", {}, "Error: f was cancelled"),
    ],
)
def test_a_result_or_an_error_becomes_text(toolbox, source, arguments, text):
    result = asyncio.run(toolbox(source).run(ToolCall("f", arguments)))
    assert (result.text, result.failed) == (text, text.startswith("Error"))


@pytest.mark.parametrize("source", ["async def f(): await asyncio.Event().wait()", "def f(): return 9**9**9"])
def test_a_tool_is_stopped_at_its_time_limit(toolbox, source):
    async def call():
        result = await toolbox(source, 0.1).run(ToolCall("f"))
        await asyncio.sleep(0)
        return result.text, len(asyncio.all_tasks())

    assert asyncio.run(call()) == ("Error: f did not finish within 0.1 s", 1)


def test_plain_tools_wait_side_by_side(toolbox):
    tools = toolbox(
        "import multiprocessing\nall_there = multiprocessing.Barrier(4)\ndef f(): return all_there.wait(60)"
    )

    async def call():
        return await asyncio.gather(*(tools.run(ToolCall("f")) for _ in range(4)))

    assert {result.text for result in asyncio.run(call())} == set("0123")


@pytest.mark.parametrize(
    ("result", "limit", "kept"),
    [
        ("'x' * 10", 10, "x" * 10),
        ("'é' * 10**6", 11, "éé\n[cut]"),
        ("'<end>' * 9", 13, "<end><e\n[cut]"),
        ("123", 2, "12"),
    ],
)
def test_a_long_result_is_cut(play, result, limit, kept):
    replies = ['<tool_call>{"name": "f"}</tool_call>', "ok"]
    _, [text] = play(replies, f"def f(): return {result}", tools=["f"], max_tool_tokens=limit)
    assert f"<start>tool:{kept}<end>" in text


def calculate(expression):
    tools = Toolbox([f"{CALCULATOR}/calculator.py:calculate"], 60)
    return asyncio.run(tools.run(ToolCall("calculate", {"expression": expression})))


@pytest.mark.parametrize(
    ("expression", "text"), [(" (12 + 5) * -3", "-51"), ("0.1 + 0.2", "0.3"), ("7 // 2 + 7 % 2 + 2 ** -1", "4.5")]
)
def test_the_calculator_does_arithmetic(expression, text):
    assert calculate(expression).text == text


@pytest.mark.parametrize(
    "expression", ["abs(1)", "'a' * 9", "9 ** 9 ** 9", "99 ** 99", "1e999", "1 / 0", "1" + "+1" * 200]
)
def test_the_calculator_refuses_code_and_huge_numbers(expression):
    assert calculate(expression).failed


def test_the_calculator_agrees_with_the_answers_of_its_tasks():
    tasks = map(json.loads, (CALCULATOR / "eval.jsonl").read_text().splitlines())
    sums = {t["prompt"][8:-1]: t["answer"] for t in tasks if t["prompt"].startswith("What is") and "-" in t["prompt"]}
    assert sums and {expression: calculate(expression).text for expression in sums} == sums


def test_a_plain_tool_may_return_a_subclass_of_str_that_cannot_be_pickled(toolbox):
    tools = toolbox("def f():\n    class Node(str): ...\n    return Node('found')")
    assert asyncio.run(tools.run(ToolCall("f"))).text == "found"
