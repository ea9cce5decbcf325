"""The layouts in which other frameworks' users keep their data for supervised fine-tuning."""

import json

import datasets
import pytest

from pitstop.config.schema import DataConfig
from pitstop.errors import InputError
from pitstop.tasks.data.dataset import read_tasks
from pitstop.tasks.task import messages_of

Q, A = {"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "2+2=4\n#### 4"}
SYSTEM, MORE = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Sure?"}
YES = {"role": "assistant", "content": "Yes."}


def read(tmp_path, *rows, suffix="jsonl", **settings):
    path = tmp_path / f"rows.{suffix}"
    if suffix == "parquet":
        datasets.Dataset.from_list(list(rows)).to_parquet(path)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return read_tasks(path, DataConfig(train="unused", **settings), supervised=True)


def call(**arguments):
    return {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [Q, A]},
        {"messages": json.dumps([Q, A])},
        {"prompt": "2+2?", "completion": A["content"]},
        {"prompt": [Q], "completion": [A]},
        {"question": "2+2?", "answer": A["content"]},
        {"problem": "2+2?", "solution": A["content"], "answer": "4"},
        {"problem": "2+2?", "solution": "Another.", "answer": "4", "messages": [Q, A]},
        {"prompt": "2+2?", "messages": [Q, A]},
        {"messages": [Q], "answer": A["content"]},
        {"instruction": "2+2?", "input": "", "output": A["content"]},
        {"input": "2+2?", "output": A["content"]},
        {"conversations": [{"from": "human", "value": "2+2?"}, {"from": "gpt", "value": A["content"]}]},
        {"prompt": [Q], "reward_model": {"ground_truth": "4"}, "extra_info": {"answer": A["content"]}},
    ],
    ids=lambda row: "+".join(row),
)
def test_each_layout_gives_the_question_and_the_whole_reply(tmp_path, row):
    [task] = read(tmp_path, row)
    assert (messages_of(task, None), task.answer) == ([Q], [A])


def test_columns_can_be_named(tmp_path):
    row = {"extra_info": {"q": "2+2?", "a": A["content"]}, "chat": [Q, A, MORE, YES]}
    [task] = read(tmp_path, row, prompt_column="extra_info.q", answer_column="extra_info.a")
    assert (task.prompt, task.answer) == ("2+2?", [A])
    assert read(tmp_path, row, prompt_column="chat")[0].answer == [A, MORE, YES]


def test_every_reply_of_a_conversation_is_learned_but_only_those_of_a_completion(tmp_path):
    [whole] = read(tmp_path, {"messages": [SYSTEM, YES, Q, A, MORE, YES, MORE]})
    assert (whole.prompt, whole.answer) == ([SYSTEM, YES, Q], [A, MORE, YES])
    [last] = read(tmp_path, {"prompt": [Q, A, MORE], "completion": [YES]})
    assert (last.prompt, last.answer) == ([Q, A, MORE], [YES])


def test_a_row_with_nothing_to_learn_has_no_answer(tmp_path):
    rows = [[Q, A], [Q], [Q, A | {"content": " "}], [Q, A | {"weight": 0}]]
    assert [task.answer for task in read(tmp_path, *({"messages": row} for row in rows))] == [[A], [], [], []]
    rows = [{"prompt": "2+2?", "completion": text} for text in (4, "", None)]
    assert [task.answer for task in read(tmp_path, *rows)] == [[A | {"content": "4"}], [], []]


def test_verls_parquet_keeps_each_calls_own_arguments_and_its_switch_for_thinking(tmp_path):
    rows = [{"messages": [Q, call(**{name: 1})], "enable_thinking": name == "a"} for name in "ab"]
    for task, name in zip(read(tmp_path, *rows, suffix="parquet"), "ab", strict=True):
        assert task.answer[0]["tool_calls"][0]["function"]["arguments"] == {name: 1}
        assert task.template_args == {"enable_thinking": name == "a"}


def test_openais_arguments_and_any_name_for_reasoning_get_one_form(tmp_path):
    calls = [{"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": null}'}}]
    [task] = read(tmp_path, {"messages": [Q, {"role": "assistant", "tool_calls": calls, "reasoning": "Hm."}]})
    [reply] = task.answer
    assert (reply["content"], reply["reasoning_content"]) == ("", "Hm.")
    assert reply["tool_calls"][0]["function"]["arguments"] == {"a": None}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "2+2=4"}, "has no replies for sft to learn"),
        ({"prompt": [Q], "reward_model": {"ground_truth": "4"}}, "set data.answer_column"),
        ({"prompt": "2+2?", "completion": ["4", "four"]}, "line 1: 'completion' is .* must be text"),
        ({"messages": [Q, A | {"role": "function_call"}, A]}, "the role 'function_call'"),
        ({"messages": [Q, A | {"weight": 0.5}]}, "must be 0 or 1"),
        ({"messages": [Q, A | {"tool_calls": [{"function": {"arguments": {}}}]}]}, "it needs a name"),
    ],
)
def test_a_row_that_would_teach_the_wrong_thing_is_refused(tmp_path, row, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, row)


def test_a_reply_that_the_template_shows_is_not_taken_for_a_conversation(tmp_path):
    [task] = read(tmp_path, {"word": "cat"}, prompt_template="Repeat {word}.", answer_column="word")
    assert (task.prompt, task.answer) == ("Repeat cat.", [{"role": "assistant", "content": "cat"}])


def test_only_json_can_have_eaten_a_replys_backslash(tmp_path):
    row = {"prompt": "Write it.", "completion": "def f():\n\ttheta = 0"}
    assert read(tmp_path, row, suffix="parquet")[0].answer[0]["content"] == row["completion"]
    with pytest.raises(InputError, match="'completion' has a control character"):
        read(tmp_path, row | {"completion": "2 \times 2"})
