import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pitstop.tasks.rewards.math.reward import check_answer, math

SHARED = Path(__file__).parents[4] / "shared"
GSM8K = SHARED / "data/gsm8k"
CASES = [
    line.split(" ¦ ")
    for line in Path(__file__).with_name("math_cases.txt").read_text(encoding="utf-8").splitlines()
    if line and not line.startswith("# ")
]
SEEDED = settings(derandomize=True, max_examples=150, deadline=None, database=None)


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


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0][:50])
def test_math_judges_what_models_write(case):
    completion, *references = case
    for reference in references:
        check_answer(reference[2:])
    scores = [math(completion.replace("⏎", "\n"), reference[2:]) for reference in references]
    assert [f"{'+' if score else '-'} {each[2:]}" for score, each in zip(scores, references, strict=True)] == references


@pytest.mark.skipif(not (SHARED / "cases/math.jsonl").exists(), reason="needs ../shared")
def test_each_shared_case_gets_its_right_reward():
    for case in map(json.loads, (SHARED / "cases/math.jsonl").read_bytes().splitlines()):
        check_answer(case["answer"])
        assert math(case["completion"], case["answer"]) == case["right"], case


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ("n/a", "empty cell"),
        ("#DIV/0!", "empty cell"),
        ("-", "empty cell"),
        ("n.a.", "empty cell"),
        ("02-Jan", "spreadsheet"),
        ("02. Jan", "spreadsheet"),
        ("Jan-2024", "spreadsheet"),
        ("2024-01-02 00:00:00", "spreadsheet"),
        ("(5%)", "may be negative"),
        ("(5)", "may be negative"),
        ("($1,200)", "may be negative"),
        (["1", "2"], "alternatives or parts"),
        ("\\frac{1}{2", "not closed"),
        ("5 +", "not a number"),
        ("So it is \\boxed{}", "no result"),
        ("She buys 3 apples. Then she has 7.", "mark that with"),
    ],
)
def test_a_reference_that_a_right_answer_would_miss_is_refused(answer, cause):
    with pytest.raises(ValueError, match=cause):
        check_answer(answer)


@pytest.mark.parametrize(
    "completion",
    [
        *(part * 100_000 for part in ["\\boxed{", "<answer>", "Answer: ", "\\(", "1", "1 or ", "$ "]),
        *(f"\\boxed{{{value}}}" for value in ["9^{9^{9^9}}", "99999999!", "1e999999999", "1/0", "\\gcd(9^{9^9}, 2)"]),
    ],
    ids=lambda completion: completion[:24],
)
def test_what_would_take_hours_to_work_out_scores_zero(completion):
    assert math(completion, "7") == 0


def test_math_can_be_called_from_a_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(math, "\\boxed{\\sqrt{44}}", "2\\sqrt{11}").result() == 1


PIECES = (
    r"\boxed{ { } ( ) $ \( \) ** #### Answer: <answer> </answer> the answer is or = + - / , . % 1 20 0.5 A cm \frac"
)
NOISE = st.lists(st.sampled_from([*PIECES.split(), " ", " ", "\n"]) | st.text(max_size=2), max_size=20).map("".join)
FORMS = ["\\boxed{{{}}}", "<answer>{}</answer>", "#### {}", "**Answer:** {}", "The answer is {}.", "So it is {} cm."]


@SEEDED
@given(NOISE, st.sampled_from(["987", "B", "east", "4:30"]))
def test_any_text_gets_a_score_and_none_in_open_thinking(text, answer):
    assert math(text, answer) in (0, 1)
    assert math(f"<think>{text}\\boxed{{{answer}}}", answer) == 0


@SEEDED
@given(NOISE, st.sampled_from(FORMS), st.decimals(-(10**9), 10**9, places=2), st.sampled_from(["f", ",f"]))
def test_a_number_is_read_in_every_form_whatever_was_thought(thought, form, number, style):
    completion = f"<think>{thought}</think>{form.format(format(number, style))}"
    assert math(completion, str(number)) == 1
    assert math(completion, str(number + 1)) == 0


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
        thinking = f"<think>{solution}"
        for after in ["", "</think>", f"</think><answer>{number + 1}</answer>"]:
            assert math(thinking + after, solution) == 0, solution
