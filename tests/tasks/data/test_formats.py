"""The same tasks, saved as tools and people save them, are read the same or refused with the cause."""

import csv
import datetime
import gzip
import io
import json

import datasets
import openpyxl
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from pitstop.cli import app
from pitstop.config.schema import DataConfig
from pitstop.errors import InputError
from pitstop.tasks.data import json_rows
from pitstop.tasks.data.csv_rows import csv_rows
from pitstop.tasks.data.dataset import read_tasks
from pitstop.tasks.data.table import MAX_ROW_CHARS

TASKS = [('Café: 1,5 + 1; "précisément"?\nMerci', "2.50"), ("Who is Bond?", "007"), ("Sodium, twice?", "NA")]
ROWS = [{"prompt": prompt, "answer": answer} for prompt, answer in TASKS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("prompt", "answer"), rows=TASKS, end="\n", **dialect):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=end, **dialect).writerows([header, *rows])
    return text.getvalue()


def workbook(**sheets):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(content)
    return content.getvalue()


HEADER = ("prompt", "answer")
SAVED = {
    "excel-plain.csv": table(end="\r\n").encode("cp1252"),
    "excel-unicode.txt": table("\t", end="\r\n").encode("utf-16"),
    "unicode.csv.gz": gzip.compress(table().encode("utf-16")),
    "book.xlsx": workbook(Notes=[["Ask Ann"]], Tasks=[["Week 3"], [], HEADER, TASKS[0], [], *TASKS[1:]]),
    "lines.txt": LINES,
    "wrapped.json": json.dumps({"version": 2, "authors": [{"name": "Ann"}], "data": ROWS}),
    "lists.json": json.dumps(pandas.DataFrame(ROWS).to_dict("list")),
    **{f"{way}.json": pandas.DataFrame(ROWS).to_json(orient=way) for way in ("columns", "index", "split", "table")},
    "last-comma.csv": table(rows=[(*task, "") for task in TASKS]),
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
    "cyrillic.csv": (table(rows=[("Сколько будет два плюс два?", "4")]).encode("cp1251"), "not UTF-8"),
    "chinese.csv": (table(rows=[("二加二等于几", "4")]).encode("gb18030"), "not UTF-8"),
    "cut-answer.csv": ("prompt,answer,note\n500 + 500?,1,000\n2 + 3?,5,\n", "line 2 seems to have its answer cut"),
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
    "images.jsonl": ('{"prompt": "a", "images": ["a.png"]}', "cannot be read"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-12], "cannot read"),
    "bomb.jsonl.gz": (gzip.compress(b'{"prompt": "' + b"a" * 4 * MAX_ROW_CHARS, 1), "longer than the limit"),
    "book.xlsx": (b"PK", "save its sheet as CSV"),
    "book.ods": (b"PK", "save it as .xlsx or as CSV"),
    "splits.xlsx": (workbook(train=[HEADER, *TASKS], test=[HEADER, *TASKS]), "sheets 'train', 'test'"),
    "formula.xlsx": (workbook(a=[HEADER, ("1 / 0?", "#DIV/0!")]), "row 2 has the error #DIV/0! in B2"),
    "wide.xlsx": (workbook(a=[HEADER, ("a", 1, 2)]), "row 2 has a cell to the right"),
    "splits.json": (json.dumps({"train": ROWS, "test": ROWS}), "tasks under 'train', 'test'"),
    "beside.json": (json.dumps({"system": "Be brief.", "data": ROWS}), "text that the model would not see"),
    "inner.json": (json.dumps({"data": [{"q": "a", "a": 1}]}), "prompt_column to one of q, a"),
    "ragged.json": (json.dumps({"prompt": ["a", "b"], "answer": [1]}), "columns do not make a table"),
    "comma.json": ('[{"prompt": "a",}]', "remove the comma"),
    "root.jsonl": (r'{"prompt": "\sqrt{4}?"}', "double each backslash"),
    "shifted.csv": ("prompt,answer,note\nWhat is 1,000 + 1?,1001,\n", "line 2 has 4 cells"),
    "shifted-spare.csv": ("prompt,answer,note,\nAdd 1,2,3,\nb,2,\n", "line 2 has 4 cells"),
    "shifted-answer.csv": ("prompt,answer,note\na,1,\nb,1,000,\n", "line 3 has 4 cells"),
    "shifted-short.csv": ("prompt,answer,note\nWhat is 1,000 + 1?,1001\n", "line 2 seems to have its prompt cut"),
    "fenced.csv": (f"```csv\n{table()}```\n", "line 7 is the fence"),
    "totals.csv": (table(rows=[*TASKS, ("Total", "9.5")]), "line 6 is a row of totals"),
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


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)
OBJECTS = st.lists(st.dictionaries(st.text(max_size=3), VALUES, max_size=3), max_size=4)


@given(OBJECTS, st.booleans(), st.sampled_from([None, 2]), st.integers(1, 40))
def test_whatever_json_wrote_is_read_back_wherever_a_chunk_ends(rows, as_array, indent, chunk):
    if as_array:
        text, places = json.dumps(rows, indent=indent), [f"a.json, row {n + 1}" for n in range(len(rows))]
    else:
        text, places = "", []
        for row in rows:
            places.append(f"a.json, line {len(text.splitlines()) + 1}")
            text += json.dumps(row, indent=indent) + "\n"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_CHUNK_CHARS", chunk)
        assert list(json_rows.json_rows(io.StringIO(text), "a.json")) == list(zip(places, rows, strict=True))


@given(st.text(st.characters(codec="utf-8", exclude_characters="\r\0\ufeff"), max_size=30))
def test_a_table_in_utf_8_is_never_taken_for_another_encoding(tmp_path_factory, text):
    path = saved(tmp_path_factory.getbasetemp() / "any.csv", table(rows=[(f"a{text}", "1")], quoting=csv.QUOTE_ALL))
    assert pairs(path) == [(f"a{text}", "1")]


@pytest.mark.parametrize(
    "text", ["Café: 6 ÷ 3?", "x² + ½?", "Tom\u2019s £4?", "Wie groß?", "¿Cuántos años?", "naïve", "5 €"]
)
def test_excels_plain_csv_is_read_with_one_accent_to_go_by(tmp_path, text):
    assert pairs(saved(tmp_path / "a.csv", table(rows=[(text, "1")]).encode("cp1252"))) == [(text, "1")]


@pytest.mark.parametrize("notes", [("200", "15"), ("007", "120"), ("120", "", "25")])
def test_a_column_of_numbers_after_the_answer_is_not_taken_for_its_thousands(tmp_path, notes):
    text = "prompt,answer,note\n" + "".join(f"q{n}?,{n + 1},{note}\n" for n, note in enumerate(notes))
    assert [answer for _, answer in pairs(saved(tmp_path / "a.csv", text))] == ["1", "2", "3"][: len(notes)]


@pytest.mark.parametrize("text", ["é", '<meta charset="windows-1251">', '<meta charset="cp1252">é', "\x01\x02\x1b"])
def test_a_short_table_in_utf_8_is_read_whatever_it_quotes(tmp_path, text):
    assert pairs(saved(tmp_path / "a.csv", f"prompt,answer\n{text},1\n")) == [(text, "1")]


def test_a_last_task_that_is_the_word_sum_is_no_row_of_totals(tmp_path):
    words = [("cat", "chat"), ("sum", "somme")]
    assert pairs(saved(tmp_path / "a.csv", table(rows=words))) == words


def test_a_workbooks_values_are_spelled_as_excel_spells_them(tmp_path):
    book = openpyxl.Workbook()
    for value in ("answer", 6, 6.0, 0.1 + 0.2, True, datetime.date(2024, 1, 2), None, 0.07):
        book.active.append(["prompt" if value == "answer" else "a", value])
    book.active["B8"].number_format = "0%"
    book.save(tmp_path / "a.xlsx")
    assert [task.answer for task in read(tmp_path / "a.xlsx")] == ["6", "6", "0.3", "TRUE", "2024-01-02", None, "7%"]


def test_pandas_json_keeps_its_order_its_gaps_and_its_spellings(tmp_path):
    prompts = json.dumps({str(number): f"q{number}" for number in range(12)})
    path = saved(tmp_path / "a.json", f'{{"prompt": {prompts}, "answer": {{"0": 1.50, "1": 3, "2": null}}}}')
    assert [task.prompt for task in read(path)] == [f"q{number}" for number in range(12)]
    assert [str(task.answer) for task in read(path)[:4]] == ["1.50", "3", "None", "None"]


def test_a_single_task_is_not_taken_for_a_wrapper(tmp_path):
    row = {"prompt": "Sort.", "tests": [{"input": "2 1", "output": "1 2"}], "steps": [{"question": "Why?"}]}
    assert [task.columns for task in read(saved(tmp_path / "a.jsonl", json.dumps(row)))] == [row]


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
    with pytest.raises(InputError, match="may hold validation tasks too"):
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
