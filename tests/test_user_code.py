import sys

import pytest

from pitstop.errors import InputError
from pitstop.user_code import load_function
from tests.tasks.rewards.test_rewards import totals

POOLED = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from beside_the_reward import FACTOR

def work(text):
    return FACTOR * len(text)

def f(completion):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, completion).result()
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    (tmp_path / "my_package").mkdir()
    (tmp_path / "my_package/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "my_package"
    for name in [name for name in sys.modules if name.startswith("my_package")]:
        del sys.modules[name]


@pytest.mark.parametrize("file", ["rewards.py", "__init__.py"])
@pytest.mark.parametrize(
    ("line", "cause"),
    [("import no_such_library", "No module named 'no_such_library'"), ("from os import nope", "cannot import name")],
)
def test_a_module_that_fails_to_import_shows_the_cause_and_the_line(package, file, line, cause):
    (package / file).write_text(f"\n{line}\n")
    with pytest.raises(InputError, match=rf"(?s){cause}.*{file}, line 2: {line}"):
        load_function("my_package.rewards:f", "tool")


def test_a_missing_module_is_named(package):
    with pytest.raises(InputError, match=r"No module named 'my_package\.rewards'"):
        load_function("my_package.rewards:f", "reward")


@pytest.mark.parametrize("spec", ["my_package.rewards.Judge:f", "my_package.rewards:Judge:f"])
def test_a_function_may_belong_to_a_class(package, spec):
    (package / "rewards.py").write_text("class Judge:\n    f = staticmethod(lambda: 3)")
    assert load_function(spec, "reward")() == 3


def test_a_reward_may_use_a_spawn_pool_whatever_its_file_is_called(tmp_path):
    folder = tmp_path / "my run v1.2"
    folder.mkdir()
    (folder / "beside_the_reward.py").write_text("FACTOR = 2")
    (folder / "math.py").write_text(POOLED)
    assert totals([f"{folder}/math.py:f"], ["seven"]) == [10]


def test_files_of_one_name_stay_apart_and_each_is_run_once(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "rewards.py").write_text(f"def f(): return {name!r}")
    first, second, again = (load_function(f"{tmp_path}/{name}/rewards.py:f", "reward") for name in "aba")
    assert (first(), second()) == ("a", "b") and again is first
