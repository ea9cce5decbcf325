"""LaTeX that lost a backslash to JSON is refused, and real tabs and newlines are not."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pitstop.config.load import config_from_dict
from pitstop.config.schema import DataConfig
from pitstop.errors import InputError
from pitstop.escapes import eaten_command
from pitstop.tasks.data.dataset import read_tasks

EATEN = {
    r"\frac": r"What is \frac{1}{2}?",
    r"\times": r"2\times3",
    r"\boxed": r"Put it in \boxed{}.",
    r"\beta": r"Find \beta.",
    r"\neq": r"Given x \neq 0, divide.",
    r"\ne": r"Let $ab\ne c^2$.",
    r"\nu": r"The frequency $\nu$ is known.",
    r"\nabla": r"Find \nabla f.",
    r"\rho": r"The density is \rho.",
    r"\right": r"(1, 2\right)",
    r"\theta": r"Find \theta_1.",
    r"\tan": r"Find \tan x.",
    r"\to": r"As x \to 0",
    r"\text": r"5\text{ cm}",
    r"\tfrac": r"\tfrac12",
}
HONEST = [
    "name\tage\nAnn\t3\r\nBob\t4",
    "item\ttimes\nfruit\tan apple\nfrom\to\tto",
    "Pay $5 or $6?\nd) $5\ne) $6",
    "Solve:\neq 1: x + y = 2\neq2: x = y\nequal roots\nu = 3\ne = 2",
    "def f(x):\n\tfrac = x\n\text = 1\n\top = 2\neq = f(x)\neqs = [eq]\neq1, eq2 = eqs",
    "$$\nu = x^2\n$$",
    "It is \nnot so, \ni think\nnew line\nnothing",
    "end of page\fNext page\ffrom here",
]


@pytest.mark.parametrize("command", EATEN)
@pytest.mark.parametrize(
    "row", ['"prompt": "%s"', '"prompt": "a", "answer": ["%s"]', '"prompt": [{"role": "user", "content": "%s"}]']
)
def test_a_lost_backslash_is_an_error_that_names_the_line_and_the_command(tmp_path, row, command):
    (path := tmp_path / "a.jsonl").write_text('{"prompt": "a"}\n{' + row % EATEN[command] + "}")
    with pytest.raises(InputError) as refusal:
        read_tasks(path, DataConfig(train="unused"))
    assert "line 2" in str(refusal.value) and f"write {command} as \\{command}" in str(refusal.value)


@pytest.mark.parametrize("text", [*HONEST, *EATEN.values()])
def test_real_whitespace_and_doubled_backslashes_are_read(tmp_path, text):
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"prompt": text, "answer": text}))
    [task] = read_tasks(path, DataConfig(train="unused"))
    assert task.prompt == task.answer == text


WORDS = st.sampled_from(["equal", "times", "an", "apple", "to", "open", "not", "use", "right", "text", "12", "x", "Eq"])


@given(st.lists(st.tuples(WORDS, st.sampled_from(["\t", "\n", "\r\n", " \n", ". "]))))
def test_words_between_tabs_and_newlines_are_never_taken_for_latex(pairs):
    assert eaten_command("".join(word + space for word, space in pairs)) is None


def test_a_configs_prompt_is_held_to_the_same():
    with pytest.raises(InputError, match=r"data.prompt_template .* where \\times was meant"):
        config_from_dict({"model": "m", "data": {"train": "a", "prompt_template": "{a} \times {b}"}})
