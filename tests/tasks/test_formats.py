"""The same tasks, saved as tools and people save them, are read the same or refused with the cause."""

import csv
import gzip
import io
import json

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from pitstop.cli import app
from pitstop.config import DataConfig
from pitstop.errors import InputError
from pitstop.tasks.dataset import read_tasks
from pitstop.tasks.reading.csv_rows import csv_rows
from pitstop.tasks.reading.limits import MAX_ROW_CHARS

TASKS = [('Café: 1,5 + 1; "précisément"?\nMerci', "2.50"), ("Who is Bond?", "007"), ("Sodium, twice?", "NA")]
ROWS = [{"prompt": prompt, "answer": answer} for prompt, answer in TASKS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("prompt", "answer"), rows=TASKS, end="\n", **dialect):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=end, **dialect).writerows([header, *rows])
    return text.getvalue()


SAVED = {
    "plain.csv": table(),
    "excel.CSV": "\ufeff" + table(end="\r\n"),
    "semicolons.csv": table(";"),
    "hinted.csv": "sep=;\r\n" + table(";", end="\r\n"),
    "tabs.tsv": table("\t"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "old-mac.csv": table(end="\r"),
    "blank-rows.csv": "\n" + table(";", rows=[TASKS[0], ("", ""), (), *TASKS[1:], ("", "")]),
    "letter-case.csv": table(header=("Question ", "ANSWER")),
    "title.csv": "Questions for week 3;\n;\n" + table(";"),
    "title-with-commas.csv": "Question bank, week 3, final\n" + table(),
    "spare-columns.csv": table(header=("prompt", "answer", "", ""), rows=[(*task, "", "") for task in TASKS]),
    "pandas.csv": table(header=("", "prompt", "answer"), rows=[(n, *task) for n, task in enumerate(TASKS)]),
    "joined.csv": "\ufeff" + table(rows=TASKS[:1]) + "\ufeff" + table(rows=TASKS[1:]),
    "array.json": json.dumps(ROWS),
    "indented.json": "\ufeff" + json.dumps(ROWS, indent=2, ensure_ascii=False).replace("\n", "\r\n"),
    "slime.jsonl": LINES.replace('"answer"', '"label"'),
    "lines.jsonl.gz": gzip.compress(LINES.encode()),
    "table.csv.gz": gzip.compress(table(";").encode("utf-8-sig")),
}
REFUSED = {
    "cyrillic.csv": (table(rows=[*TASKS[1:] * 99, ("Сколько будет два плюс два?", "4")]).encode("cp1251"), "not UTF-8"),
    "short.csv": ("prompt,answer\na,1\nb\n", "line 3 has 1 cells"),
    "long.csv": ("prompt,answer\nWhat is 1,000 + 1?,1001\n", "line 2 has 3 cells"),
    "quote.csv": ('prompt,answer\n"a,1\nb,2\n', "line 2 has a stray quote"),
    "twice.csv": ("prompt,answer,answer\na,1,2\n", "2 columns named 'answer'"),
    "either.csv": ("prompt,answer,label\na,1,2\n", "'answer', 'label'; set data.answer_column"),
    "headless.csv": ("What is 1 + 1?,2\nAnd 2 + 2?,4\n", "no prompt column"),
    "empty-cell.csv": ("prompt,answer\n,2\n", "line 2: 'prompt' is missing"),
    "endless.csv": ("prompt\n" + "a" * (MAX_ROW_CHARS + 1), "longer than the limit"),
    "repr.csv": (table(rows=[(str([{"role": "user", "content": "a"}]), "1")]), "not written as JSON"),
    "cut.json": (json.dumps(ROWS)[:-1], "cut short"),
    "deep.json": ('{"prompt": "a", "more": ' + "[" * 65 + "]" * 65 + "}", "nested too deeply"),
    "key.jsonl": ('{"prompt": "a", "answer": 1, "answer": 2}', "'answer' is there twice"),
    "images.jsonl": ('{"prompt": "a", "images": ["a.png"]}', "text only"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-12], "cannot read"),
    "bomb.jsonl.gz": (gzip.compress(b'{"prompt": "' + b"a" * 4 * MAX_ROW_CHARS, 1), "longer than the limit"),
    "book.xlsx": (b"PK", "save its sheet as CSV"),
    "text.parquet": (LINES, "cannot read"),
}


def read(*sources, **config):
    return read_tasks(sources, DataConfig(train="unused", **config))


def pairs(*sources):
    return [(task.prompt, task.answer) for task in read(*sources)]


def saved(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("name", SAVED)
def test_a_text_file_reads_the_same_however_it_was_saved(tmp_path, name):
    assert pairs(saved(tmp_path / name, SAVED[name])) == TASKS


@pytest.mark.parametrize("name", REFUSED)
def test_what_could_be_misread_is_refused(tmp_path, name):
    content, message = REFUSED[name]
    with pytest.raises(InputError, match=message) as refusal:
        read(saved(tmp_path / name, content))
    assert name in str(refusal.value)


CELLS = st.text(' ,;|\t"\nab1é', min_size=1).filter(str.strip)


@given(st.lists(st.tuples(CELLS, CELLS)), st.sampled_from(",;\t|"))
def test_whatever_a_csv_writer_wrote_is_read_back(rows, delimiter):
    found = csv_rows(io.StringIO(table(delimiter, rows=rows)), "tasks.csv", DataConfig(train="unused"))
    assert [(row["prompt"], row["answer"]) for _, row in found] == rows


def test_a_number_in_json_keeps_its_spelling(tmp_path):
    path = saved(tmp_path / "a.jsonl", "".join(f'{{"prompt": "a", "answer": {n}}}\n' for n in ("1.50", "3", "1e3")))
    assert [str(task.answer) for task in read(path)] == ["1.50", "3", "1e3"]


def test_parquet_saved_datasets_and_several_files_read_the_same(tmp_path):
    (folder := tmp_path / "data [v2]").mkdir()
    datasets.Dataset.from_list(ROWS[:1]).to_parquet(folder / "train-0.parquet")
    saved(folder / "train-1.csv", table(header=("question", "label"), rows=TASKS[1:]))
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    assert pairs(folder / "train-*") == pairs(tmp_path / "saved") == TASKS
    assert [task.id for task in read(folder / "train-*", tmp_path / "saved")] == list(range(6))
    with pytest.raises(InputError, match="may hold held-out tasks too"):
        read(folder)


def test_a_split_is_taken_from_a_dataset_repository(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (repository := tmp_path / "sums").mkdir()
    datasets.Dataset.from_list(ROWS).to_parquet(repository / "train.parquet")
    datasets.Dataset.from_list(ROWS[::-1]).to_parquet(repository / "test.parquet")
    assert pairs(f"hf:{repository}:train") == TASKS and pairs(f"hf:{repository}:test[:1]") == TASKS[-1:]
    with pytest.raises(InputError, match="hf:NAME:SPLIT"):
        read("hf:openai/gsm8k")


def test_verls_parquet_is_read_with_its_nulls(tmp_path):
    messages = [{"role": "user", "content": "2 + 3?"}]
    row = {"data_source": "sums", "prompt": messages, "reward_model": {"style": "rule", "ground_truth": "5"}}
    rows = [row | {"extra_info": {"index": 0}, "images": None}, row | {"extra_info": None, "images": None}]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "train.parquet")
    found = [(task.prompt, task.answer, task.columns["extra_info"]) for task in read(tmp_path / "train.parquet")]
    assert found == [(messages, "5", {"index": 0}), (messages, "5", None)]


def test_the_data_command_shows_the_tasks_as_understood(tmp_path):
    path = saved(tmp_path / "a.csv", "Level;Aufgabe;Lösung\n1;Zwei?;2,0\n")
    refused = CliRunner().invoke(app, ["data", str(path)])
    assert refused.exit_code == 1 and "set data.prompt_column to one of Level, Aufgabe, Lösung" in refused.output
    shown = CliRunner().invoke(app, ["data", str(path), "prompt_column=aufgabe", "data.answer_column=lösung"])
    messages = [{"role": "user", "content": "Zwei?"}]
    assert json.loads(shown.stdout) == {"id": 0, "messages": messages, "answer": "2,0", "columns": {"Level": "1"}}
