import itertools
import json

import pytest

from pitstop.config.schema import DataConfig
from pitstop.errors import InputError
from pitstop.models.huggingface import inspect_model
from pitstop.tasks.chat import Renderer
from pitstop.tasks.data.dataset import in_training_order, read_tasks
from pitstop.tasks.data.table import MAX_ROW_CHARS

CLEAN = '{"prompt": "Café\u2028 1 + 1?", "answer": "2.50"}\n{"prompt": "b", "answer": 3, "level": 1}\n'


@pytest.fixture
def read(tmp_path):
    def read(content, **config):
        path = tmp_path / "tasks.jsonl"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_tasks(path, DataConfig(train=str(path), **config))

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "\n" + CLEAN.replace("\n", "\n  \n"),
        CLEAN.rstrip("\n"),
        CLEAN.replace("prompt", "Question").replace("answer", "LABEL"),
    ],
)
def test_files_as_people_save_them_read_the_same(read, content):
    tasks = [(task.id, task.prompt, task.answer, task.columns["level"]) for task in read(content)]
    assert tasks == [(0, "Café\u2028 1 + 1?", "2.50", None), (1, "b", 3, 1)]


@pytest.mark.parametrize(
    ("content", "config", "message"),
    [
        ("", {}, "has no tasks"),
        (CLEAN + "{broken\n", {}, "line 3 is not JSON"),
        ('["a"]', {}, "is not a JSON object"),
        (CLEAN.encode("utf-16"), {}, "not UTF-8"),
        ('{"text": "a"}', {}, "no prompt column; set data.prompt_column to one of text"),
        (CLEAN, {"answer_column": "gold"}, "no column 'gold'.* it has prompt, answer, level"),
        ('{"prompt": "a", "question": "b"}', {}, "'prompt', 'question'; set data.prompt_column"),
        (CLEAN + '{"answer": 1}', {}, "line 3: 'prompt' is missing"),
        ('{"prompt": [{"text": "a"}]}', {}, "messages with role and content"),
        ('{"messages": [{"role": "user", "content": null}]}', {}, "messages with role and content"),
        ('{"messages": [{"role": "assistant", "content": "5"}]}', {}, "end with the assistant's reply"),
        (r'{"prompt": "a", "answer": "\frac{1}{2}"}', {}, "control character"),
        ("[" * 100_000, {}, "nested too deeply"),
        (json.dumps({"prompt": "a" * MAX_ROW_CHARS}), {}, "longer than the limit"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_with_its_cause(read, content, config, message):
    with pytest.raises(InputError, match=message):
        read(content, **config)


def test_each_epoch_has_every_task_once_in_a_new_order(read):
    tasks = read("".join(json.dumps({"prompt": str(number)}) + "\n" for number in range(20)))
    ids = [task.id for task in itertools.islice(in_training_order(tasks, seed=0), 40)]
    assert sorted(ids[:20]) == sorted(ids[20:]) == list(range(20)) and ids[:20] != ids[20:]
    assert list(itertools.islice(in_training_order(tasks, seed=0, shuffle=False), 40)) == tasks * 2


@pytest.mark.parametrize(
    ("rows", "expected"), [("[:3]", "012"), ("[-2:]", "89"), ("[:25%]", "01"), ("[25%:50%]", "234"), ("[7:99]", "789")]
)
def test_a_slice_of_a_file_has_those_rows(tmp_path, rows, expected):
    (tmp_path / "t.jsonl").write_text("".join(json.dumps({"prompt": str(number)}) + "\n" for number in range(10)))
    source = f"{tmp_path}/t.jsonl{rows}"
    assert "".join(task.prompt for task in read_tasks(source, DataConfig(train=source))) == expected


@pytest.mark.parametrize(
    ("prompt", "system", "rendered"),
    [
        ("hi", None, "<start>u:hi<end>"),
        ("hi", "", "<start>s:<end><start>u:hi<end>"),
        ([{"role": "system", "content": "own"}], "ours", "<start>s:own<end>"),
    ],
)
def test_prompts_are_rendered_by_the_models_template(read, model_folder, prompt, system, rendered):
    model = inspect_model(model_folder())
    [task] = read(json.dumps({"prompt": prompt}))
    assert model.tokenizer.decode(Renderer(model, system).render(task).tokens) == rendered + "<start>a:"


def test_an_answer_that_the_template_shows_is_still_only_its_cell(read):
    [task] = read('{"word": "cat"}', prompt_template="Repeat {word}.", answer_column="word")
    assert (task.prompt, task.answer) == ("Repeat cat.", "cat")
