"""Loads reward functions as verl's users write them, and verl's own where it is installed."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest

from pitstop.config.load import config_from_dict
from pitstop.errors import RewardError
from tests.tasks.rewards.test_rewards import TASK, brief_pauses, totals, written  # noqa: F401

VERL = Path(__file__).parents[3] / ".engines/verl"
PACKAGE = {
    "recipe/__init__.py": "import no_such_library",
    "recipe/common.py": "BONUS = 100",
    "recipe/score.py": "raise SystemExit('this is not the folder of that name')",
    "recipe/score/__init__.py": "from .count import count\nSCALE = 10\ndef f(solution_str): return count(solution_str)",
    "recipe/score/count.py": "def count(text): return len(text)",
    "recipe/score/v1.2.py": "from ..common import BONUS\nfrom . import SCALE\nfrom .count import count\n"
    "def f(solution_str): return BONUS + SCALE * count(solution_str)",
    "loose/helper.py": "SCALE = 2",
    "loose/late.py": "def f(solution_str):\n    from . import helper\n    return helper.SCALE * len(solution_str)",
    "own_package/__init__.py": "",
    "own_package/base.py": "BASE = 3",
    "own_package/absolute.py": "from own_package.base import BASE\ndef f(solution_str): return BASE",
}

POOLED = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

def work(text):
    return len(text)

def f(solution_str):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, solution_str).result()
"""


@pytest.fixture(autouse=True)
def verl_not_imported(monkeypatch):
    """A reward's process would inherit what another test has imported."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "verl"]:
        monkeypatch.delitem(sys.modules, name)


@pytest.mark.parametrize(
    ("file", "expected"),
    [("recipe/score/v1.2", 150), ("recipe/score/__init__", 5), ("loose/late", 10), ("own_package/absolute", 3)],
)
def test_a_file_imports_from_its_package_and_runs_no_more_of_it_than_it_uses(tmp_path, file, expected):
    for name, source in PACKAGE.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    assert totals([f"{tmp_path}/{file}.py:f"]) == [expected]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def f(data_source, solution_str, ground_truth, extra_info, level, bonus=1): return level + bonus", 41),
        ("async def f(solution_str, **kwargs): return kwargs['level'] + int(kwargs['ground_truth'])", 47),
        ("def f(*args, **kwargs): return kwargs['level'] + len(kwargs['solution_str'])", 45),
        ("def f(solution_strs, ground_truths, level, **_): return [level + len(s) for s in solution_strs]", 45),
        ("def f(completions, level): return [level]", 40),
    ],
)
def test_arguments_of_the_config_reach_a_function_and_win_over_columns(written, source, expected):  # noqa: F811
    assert totals(written(source), args={"f": {"level": 40}}) == [expected]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({"f": {"bouns": 1}}, "reward.args.f has bouns, but the reward mine.py:f takes only bonus, solution_str"),
        ({"g": {"bonus": 1}}, "reward.args names 'g', but the rewards are: f, exact"),
        ({"exact": {"answer": 1}}, "built in and takes no arguments"),
    ],
)
def test_an_argument_that_nothing_takes_is_refused(written, args, cause):  # noqa: F811
    with pytest.raises(RewardError, match=cause):
        totals([*written("def f(solution_str, bonus=0): return 0"), "exact"], args=args)


def test_geometry_pays_for_the_box_and_a_tenth_for_thinking_before_it():
    replies = ["<think>a</think> \\boxed{7}.", "\\boxed{7}", "<think>a</think>\\boxed{8}", "<think>\\boxed{8}</think>7"]
    tasks = [replace(TASK, columns={"data_source": "hiyouga/geometry3k"})]
    assert totals(["verl"], replies, tasks) == pytest.approx([1, 0.9, 0.1, 0])


def test_an_override_adds_an_argument_to_those_of_the_file():
    settings = {"model": "m", "data.train": "t", "reward": {"args": {"f": {"a": 1}}}}
    config = config_from_dict(settings, ["reward.args.f.b=False", "reward.args.g.method=flexible"])
    assert config.reward.args == {"f": {"a": 1, "b": False}, "g": {"method": "flexible"}}


@pytest.mark.skipif(not VERL.is_dir(), reason="verl is not installed in .engines/verl")
def test_verls_own_scorers_run_without_the_rest_of_verl(monkeypatch):
    monkeypatch.syspath_prepend(VERL)
    monkeypatch.setitem(sys.modules, "ray", None)  # so that `verl/__init__.py` would fail
    folder, replies = VERL / "verl/utils/reward_score", ["#### 7", "Answer: 7", "\\boxed{7}"]
    sources = {"openai/gsm8k": [1, 0, 0], "math_dapo": [-1, 1, 1], "lighteval/MATH": [0, 0, 1]}
    for source, expected in sources.items():
        tasks = [replace(TASK, columns={"data_source": source})]
        assert totals(["verl.utils.reward_score:default_compute_score"], replies, tasks) == expected
        assert totals(["verl"], replies, tasks) == expected
    files = [f"{folder}/__init__.py:default_compute_score", f"{folder}/math_batch.py:compute_score_batched"]
    assert totals(files, replies, tasks) == [0, 0, 2]
    args = {"compute_score": {"format_score": 0.1}}
    assert totals([f"{folder}/gsm8k.py:compute_score"], ["#### 7", "#### 8", "7"], args=args) == [1, 0.1, 0]


def test_a_scorer_of_verls_may_use_a_spawn_pool_without_the_rest_of_verl(tmp_path, monkeypatch):
    """verl's `math_verify` does, and gives 0 if the pool's worker cannot import it."""
    (tmp_path / "verl").mkdir()
    (tmp_path / "verl/__init__.py").write_text("import no_such_library")
    (tmp_path / "verl/pooled.py").write_text(POOLED)
    monkeypatch.syspath_prepend(tmp_path)
    assert totals(["verl.pooled:f"], retries=0) == [5]
