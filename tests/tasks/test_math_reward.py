import json
from pathlib import Path

import pytest

from pitstop.tasks.math_reward import check_answer, math

GSM8K = Path(__file__).parents[3] / "shared/data/gsm8k"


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
        ("#### 1,234,567", "1234567", 1),
        ("#### 1,2", "12", 0),
        ("#### $1,200.00", "1200", 1),
        ("#### 18 dollars", "18", 1),
        ("#### 3/4", 0.75, 1),
        ("The change is -1,200.", "-1200", 1),
        ("\\boxed{1,200}", "1200", 1),
        ("\\boxed{1{,}200}", "1,200", 1),
        ("\\boxed{-\\dfrac{2}{4}}, as 3 shows", "-1/2", 1),
        ("\\boxed{\\frac{1}{3}}", "1/2", 0),
        ("#### Step 1\nAdd them, and the answer is \\boxed{\\frac{1}{2}}", 0.5, 1),
        ("The answer is $\\boxed{2\\sqrt{2}}$", "\\sqrt{8}", 1),
        ("0.00001", 1e-5, 1),
    ],
)
def test_math_compares_final_answers(completion, answer, expected):
    assert math(completion, answer) == expected


@pytest.mark.skipif(not GSM8K.exists(), reason="needs GSM8K in ../shared")
def test_each_gsm8k_solution_scores_one_and_zero_with_its_final_number_changed():
    lines = [line for name in ("train", "test") for line in (GSM8K / f"{name}.jsonl").read_bytes().splitlines()]
    assert len(lines) == 8792
    for solution in (json.loads(line)["answer"] for line in lines):
        check_answer(solution)
        working, _, final = solution.rpartition("#### ")
        number = int(final.replace(",", ""))
        assert math(solution, solution) == math(solution, number) == 1, solution
        for other in {number + 1, number * 10, -number} - {number}:
            assert math(f"{working}#### {other:,}", solution) == 0, solution
