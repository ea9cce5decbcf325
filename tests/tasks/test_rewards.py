import asyncio

import pytest

from pitstop.errors import RewardError
from pitstop.tasks.dataset import Task
from pitstop.tasks.math_reward import math
from pitstop.tasks.rewards import Reward, load_rewards

TASK = Task(0, "tasks.jsonl, line 1", "What?", "7", {"question": "What?", "level": 3})


@pytest.fixture
def score(tmp_path):
    def score(source, task=TASK):
        (tmp_path / "mine.py").write_text(source)
        reward = Reward(f"{tmp_path}/mine.py:f")
        reward.check([task])
        return asyncio.run(reward(task, "seven", stopped=True))

    return score


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def f(level, completion): return level * len(completion)", 15),
        ("async def f(*, answer, prompt, stopped): return stopped and prompt == 'What?' and answer == '7'", 1),
        ("def f(completion, weight=2, **rest): return weight * rest['level']", 6),
    ],
)
def test_a_reward_gets_the_arguments_it_declares(score, source, expected):
    assert score(source) == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(completion): return float('nan')", "mine.py:f returned nan"),
        ("def f(completion): pass", "mine.py:f returned None"),
        ("def f(completion): return '1'", "returned '1'"),
        (
            "def f(completion):\n    return int(completion)",
            r"(?s)mine.py:f raised ValueError.*line 2: return int.*'seven'",
        ),
        ("def f(completions): return 1", "takes completions, which .* a reward can take completion, prompt"),
        ("def g(completion): return 1", "has no function 'f'; it has g"),
        ("import no_such_module", "raised ModuleNotFoundError"),
        ("def f(:", "raised SyntaxError"),
    ],
)
def test_a_bad_reward_is_an_error_that_names_it(score, source, message):
    with pytest.raises(RewardError, match=message):
        score(source)


@pytest.mark.parametrize(
    ("specs", "message"),
    [(["maths"], "unknown reward 'maths'; use math"), (["/no/such.py:f"], "does not exist"), (["math"] * 2, "two")],
)
def test_a_reward_that_cannot_be_found_is_named(specs, message):
    with pytest.raises(RewardError, match=message):
        load_rewards(specs)


@pytest.mark.parametrize("answer", [None, "", "Working.\n#### ", float("nan"), ["1", "2"]])
def test_math_refuses_any_task_without_a_usable_answer(answer):
    with pytest.raises(RewardError, match="line 2"):
        Reward("math").check([TASK, Task(1, "tasks.jsonl, line 2", "What?", answer, {})])


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("3 + 4 = 7", "7", 1),
        ("3 + 4 = 8", 7, 0),
        ("", "7", 0),
        (" B\n", "B", 1),
        ("So she has 1200 apples.", "Half of 2,400 is <<2400/2=1200>>1200\n#### 1,200", 1),
        ("It costs $5 and then $6.\n#### -3", "#### -3", 1),
        ("#### 3", "#### -3", 0),
        ("#### Step 1\nAdd them, and the answer is \\boxed{\\frac{1}{2}}", 0.5, 1),
        ("The answer is $\\boxed{2\\sqrt{2}}$", "\\sqrt{8}", 1),
        ("0.00001", 1e-5, 1),
    ],
)
def test_math_compares_final_answers(completion, answer, expected):
    assert math(completion, answer) == expected
