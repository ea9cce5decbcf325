"""The model is given the whole task that a row holds, and nothing of its answer."""

import csv
import json

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from pitstop.cli import app
from pitstop.config.schema import DataConfig
from pitstop.errors import InputError
from pitstop.tasks.data.dataset import read_tasks
from pitstop.tasks.data.prompt_template import Slot, parse_template
from pitstop.tasks.task import messages_of
from tests.support.cluster import ROOT

CASES = ROOT.parent / "shared/cases"


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def system(content):
    return {"role": "system", "content": content}


def text(content):
    return {"type": "text", "text": content}


def tool(name, **properties):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}


@pytest.fixture
def read(tmp_path):
    def read(*rows, kind="jsonl", **config):
        path = tmp_path / f"tasks.{kind}"
        if kind == "parquet":
            datasets.Dataset.from_list(list(rows)).to_parquet(path)
        elif kind == "csv":
            cells = [[each if isinstance(each, str) else json.dumps(each) for each in row.values()] for row in rows]
            with path.open("w", encoding="utf-8") as file:
                csv.writer(file).writerows([rows[0], *cells])
        else:
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return read_tasks(path, DataConfig(train="unused", **config))

    return read


SIX, CAFE = user("What are six and six?"), user("Café price of 2 \u00d7 3 €?")
RIGHT = {
    "body-and-question.json": {
        "messages": [user("A crate holds 9 pears and loses 2. How many are left?")],
        "answer": 7,
    },
    "excel-plain.csv": {"messages": [CAFE], "answer": "6"},
    "excel-unicode.txt": {"messages": [CAFE], "answer": "6"},
    "text-parts.jsonl": {"messages": [SIX], "answer": "12"},
    "row-settings.jsonl": {
        "messages": [system("Reply in French."), SIX],
        "answer": "12",
        "template_args": {"enable_thinking": False},
    },
    "eaten-backslash.jsonl": r"line 1: 'prompt' has a control character where \frac was meant",
    "image-part.jsonl": "a.png) cannot be read: No such file",
    "unquoted-comma.csv": "line 2 has 4 cells, but the header names 3 columns",
}


@pytest.mark.skipif(not CASES.is_dir(), reason="needs ../shared/cases")
@pytest.mark.parametrize("name", RIGHT)
def test_each_shared_case_gives_its_right_result(name):
    result = CliRunner().invoke(app, ["data", str(CASES / name)])
    if isinstance(RIGHT[name], str):
        assert result.exit_code == 1 and RIGHT[name] in result.output
    else:
        assert json.loads(result.stdout) == {"id": 0, "columns": {}} | RIGHT[name]


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_text_parts_are_joined_without_running_words_together(read, kind):
    [task] = read({"prompt": [user([text("Ann has 2."), text("How "), text("many?")])]}, kind=kind)
    assert task.prompt == [user("Ann has 2.\nHow many?")]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [user([{"type": "input_audio", "input_audio": {"data": "AAAA"}}, text("a")])]},
        {"prompt": [user([{"video": "a.mp4"}, {"text": "a"}])]},
        {"prompt": [user("a") | {"videos": ["a.mp4"]}]},
        {"prompt": "a", "image_1": "coco/000012"},
        {"prompt": "a", "audio": {"path": "a.wav", "bytes": None}},
        {"prompt": "a", "figure": "scans/A 1.JPG"},
        {"prompt": "a", "attachments": ["a.png", "b.png"]},
    ],
    ids=str,
)
def test_media_is_refused(read, row):
    with pytest.raises(InputError, match=r"line 2 .* would not see"):
        read({"prompt": "a"}, row)


def test_what_only_looks_like_media_is_read(read):
    rows = [
        {
            "prompt": "Name it.",
            "answer": "a.png",
            "images": [],
            "image": "python:3.11",
            "file": name,
            "has_image": False,
        }
        for name in ("a.png", "b.txt")
    ]
    assert len(read(*rows)) == 2


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_a_rows_settings_are_read_from_any_format(read, kind):
    add, now = tool("add", a={"type": "integer"}), tool("now", zone={"type": "string"})
    tasks = read(
        {"prompt": "a", "system": "Be brief.", "tools": [add], "chat_template_kwargs": {"enable_thinking": True}},
        {"prompt": "b", "system": "", "tools": [now], "chat_template_kwargs": {"effort": "low"}},
        kind=kind,
        template_args={"enable_thinking": False},
    )
    assert [messages_of(task, "Ours.") for task in tasks] == [
        [system("Be brief."), user("a")],
        [system("Ours."), user("b")],
    ]
    assert [task.tools for task in tasks] == [(add,), (now,)]
    assert [task.template_args for task in tasks] == [
        {"enable_thinking": True},
        {"enable_thinking": False, "effort": "low"},
    ]


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
@pytest.mark.parametrize("names", [["add", "search"], "add"])
def test_tools_that_are_only_named_are_an_ordinary_column(read, kind, names):
    [task] = read({"prompt": "a", "tools": names}, kind=kind)
    assert (task.tools, task.taken_from) == ((), ("prompt",))


def test_a_system_that_is_a_number_is_an_ordinary_column(read):
    [task] = read({"prompt": "Write 5 in this number system.", "system": 2})
    assert (task.system, task.taken_from) == (None, ("prompt",))


def test_the_data_command_leaves_a_configs_rewards_their_columns(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"question": "Who?", "context": "Ann did."}))
    (tmp_path / "mine.py").write_text("def quotes(completion, context): return 0.0")
    (run := tmp_path / "a.toml").write_text(
        'model = "m"\ndata.train = "a.jsonl"\nreward.functions = ["mine.py:quotes"]'
    )
    assert json.loads(CliRunner().invoke(app, ["data", str(run)]).stdout)["messages"] == [user("Who?")]


@pytest.mark.parametrize(
    "override", ["data.template_args.enable_thinking=false", "template_args.enable_thinking=False"]
)
def test_an_override_sets_one_argument_of_the_template(tmp_path, override):
    (path := tmp_path / "a.jsonl").write_text('{"prompt": "a"}')
    result = CliRunner().invoke(app, ["data", str(path), "template_args={effort='low'}", override])
    assert json.loads(result.stdout)["template_args"] == {"effort": "low", "enable_thinking": False}


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"Question": "How many?", "Body": "Ann has 2."}, "Ann has 2. How many?"),
        ({"instruction": "Add.", "input": "2, 3", "output": "5"}, "Add.\n\n2, 3"),
        ({"instruction": "Add 2 and 3.", "input": "", "output": "5"}, "Add 2 and 3."),
        ({"question": "Who?", "context": "Ann did."}, "Ann did.\n\nWho?"),
        ({"question": "Who?", "passage": "Ann did."}, "Ann did.\n\nWho?"),
        ({"question": "Ann did. Who?", "context": "Ann did."}, "Ann did. Who?"),
        ({"question": "Who? A. Ann B. Bob", "choices": ["Ann", "Bob"]}, "Who? A. Ann B. Bob"),
        ({"question": "Who?", "problem": "Who?"}, "Who?"),
        ({"prompt": [{"role": " Human", "content": "Who?"}]}, [user("Who?")]),
    ],
    ids=str,
)
def test_a_known_layout_gives_the_whole_prompt(read, row, prompt):
    [task] = read(row)
    assert (task.prompt, task.answer) == (prompt, row.get("output"))


def test_naming_the_prompts_column_does_not_drop_its_input(read):
    assert read({"instruction": "Add.", "input": "2, 3"}, prompt_column="instruction")[0].prompt == "Add.\n\n2, 3"


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"question": "Who?", "choices": ["Ann", "Bob"], "answer": "B"}, "Who?\nA: Ann\nB: Bob"),
        ({"question": "Who?", "choices": ["Ann", "Bob"], "answer": 0}, "Who?\n0: Ann\n1: Bob"),
        ({"question": "Who?", "options": ["A)Ann", "B)Bob"]}, "Who?\nA)Ann\nB)Bob"),
        ({"question": "Who?", "choices": {"text": ["Ann", "Bob"], "label": ["1", "2"]}}, "Who?\n1: Ann\n2: Bob"),
        ({"prompt": "Which?", "A": 5, "B": 6, "C": 7, "D": 8}, "Which?\nA: 5\nB: 6\nC: 7\nD: 8"),
        ({"question": "Who?", "context": "Ann did.", "instruction": "Read."}, "Ann did.\nRead.\nWho?"),
    ],
    ids=str,
)
def test_any_other_layout_is_refused_with_a_template_that_reads_it(read, row, prompt):
    with pytest.raises(InputError, match="would not see") as refusal:
        read(row)
    whole, alone = (json.loads(line.partition(" = ")[2]) for line in str(refusal.value).splitlines()[1:3])
    assert read(row, prompt_template=whole)[0].prompt == prompt
    assert read(row, prompt_template=alone)[0].prompt == prompt.replace("Ann did.\nRead.\n", "").splitlines()[0]


ROW = {"Long Text": "Ann has {2}.", "q": "How many?", "extra": {"unit": "pears"}, "hint": None, "answer": "2"}


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("{Long Text} {q}{hint}", "Ann has {2}. How many?"),
        ("{long_text} In {extra.unit}.", "Ann has {2}. In pears."),
        (
            r"{q} Use \boxed{} or \boxed{{}}, and \frac{{1}}{{2}}.",
            r"How many? Use \boxed{} or \boxed{}, and \frac{1}{2}.",
        ),
        (r"\text{{{q}}}", r"\text{How many?}"),
    ],
)
def test_a_template_makes_the_prompt(read, template, prompt):
    assert read(ROW, prompt_template=template)[0].prompt == prompt


def test_a_template_finds_its_header_and_its_lists_in_a_table(read):
    [task] = read({"Text": "Who?", "Names": ["Ann", "Bob"]}, kind="csv", prompt_template="{Text}\n{Names:1}")
    assert task.prompt == "Who?\n1: Ann\n2: Bob"


@pytest.mark.parametrize(
    ("rows", "config", "message"),
    [
        ([ROW], {"prompt_template": "{q.__class__}"}, r"no column 'q.__class__'"),
        ([ROW], {"prompt_template": "{q!r} {extra[unit]}"}, r"no column 'q!r'"),
        ([ROW], {"prompt_template": "{q:>999999999}"}, r"no column 'q:>9"),
        ([ROW], {"prompt_template": "{{ q }}"}, "names no column"),
        ([ROW], {"prompt_template": "{q} }"}, "lone }"),
        ([ROW], {"prompt_template": "{q} x^{2}"}, "(?s)no column '2'.*Double a brace"),
        ([ROW], {"prompt_template": r"{q} \boxed{answer}"}, r"write \\boxed\{\{answer\}\} for that very text"),
        ([ROW], {"prompt_template": r"{hint}\n{q}"}, "a newline may be meant"),
        ([ROW], {"prompt_template": "{q} {answer}"}, "would show the model the answer"),
        ([ROW], {"prompt_template": "{hint}"}, "line 1: every column .* is empty"),
        ([ROW], {"prompt_template": "{q}", "prompt_column": "q"}, "remove one"),
        ([ROW, {"q": "a"}], {"prompt_template": "{Long Text} {q}"}, "line 2 has no 'Long Text'"),
        ([{"q": [user("a")]}], {"prompt_template": "Solve {q}"}, "holds messages"),
        ([{"Body": "a", "Question": "b"}, {"Question": "c"}], {}, "line 2: 'Body' is missing"),
        ([{"prompt": [system("a"), user([])]}], {}, "no text from the user"),
        ([{"prompt": "a", "system": {"text": "b"}}], {}, "a system turn is text"),
        ([{"prompt": "a", "tools": [{"type": "search"}]}], {}, "not the schema of a function"),
        ([{"prompt": "a", "tools": "[{'name': 'add'}]"}], {}, "not written as JSON"),
        ([{"prompt": "a", "chat_template_kwargs": [1]}], {}, "write an object"),
        ([{"prompt": "a", "chat_template_kwargs": {"enable_thinking": "false"}}], {}, "without quotes"),
        ([{"prompt": "a"}], {"template_args": {"enable_thinking": "False"}}, "without quotes"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_what_the_model_would_not_get_as_meant_is_refused(read, rows, config, message):
    with pytest.raises(InputError, match=message):
        read(*rows, **config)


@given(st.lists(st.text("ab {}:.", max_size=6), min_size=2, max_size=5))
def test_a_template_is_parsed_as_str_format_would(texts):
    template = "{q}".join(each.replace("{", "{{").replace("}", "}}") for each in texts)
    pieces = ["\0" if piece == Slot("q") else piece for piece in parse_template(template)]
    assert "".join(pieces) == template.format(q="\0") == "\0".join(texts)


@pytest.mark.parametrize(
    ("last", "answer"),
    [
        (assistant("The answer is"), "12"),
        (assistant("Let me think step by step."), "12"),
        (assistant("Step 1:"), "1"),
        (assistant("I have a plan."), "A"),
        (assistant("<think>\n"), None),
        (assistant("It is 12. Wait", prefix=True), "12"),
    ],
    ids=str,
)
def test_a_prefill_is_kept(read, last, answer):
    assert read({"messages": [SIX, last], "answer": answer})[0].prompt == [SIX, last]


def test_a_prefill_that_all_tasks_share_is_kept_and_an_empty_one_is_dropped(read):
    chat = [SIX, assistant("I will take 2 steps.")]
    assert [task.prompt for task in read(*({"prompt": chat, "answer": n} for n in (1, 2)))] == [chat, chat]
    assert read({"prompt": [SIX, assistant("")]})[0].prompt == [SIX]


@pytest.mark.parametrize(
    ("last", "answer"),
    [
        (assistant("Twelve"), None),
        (assistant("12"), "12"),
        (assistant("They make 1,200 in all."), 1200.0),
        (assistant("It is paris."), ["Lyon", "Paris"]),
        (assistant(r"So \boxed{\frac{1}{2}}"), "0.5"),
        (assistant("6 + 6 = 12"), "Add them.\n#### 12"),
        ({"role": "gpt", "content": "12"}, "12"),
        (assistant(None, tool_calls=[{"function": {"name": "add"}}]), "12"),
    ],
    ids=str,
)
def test_a_reference_reply_does_not_leak_into_the_prompt(read, last, answer):
    with pytest.raises(InputError, match="line 1: the messages end with the assistant's reply"):
        read({"messages": [SIX, last], "answer": answer})
