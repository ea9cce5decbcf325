"""Defines the reward `verl`, which asks for the form of answer and pays what verl does for each `data_source`."""

import re
from typing import Any

from pitstop.tasks.rewards.math.reward import math
from pitstop.tasks.rewards.math.stated_values import closing_braces

_TAIL = 300  # the characters at the end of a reply in which an answer of GSM8K's or DAPO's counts
_BOXED = ("lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500")
_NOT_MATH = re.compile(r"codecontests|apps|codeforces|taco|searchR1_.*")
_THOUGHT_AND_BOX = re.compile(r"<think>(?>.*?</think>)(?>.*?\\boxed\{).*\}", re.DOTALL)


def by_data_source(data_source: Any, solution_str: str, ground_truth: Any) -> float:
    """Scores a reply by the rule of its task's source. A source that has none is scored by `math`."""
    source, tail = str(data_source), solution_str[-_TAIL:]
    if source == "openai/gsm8k":
        numbers = re.findall(r"#### (-?[\d.,]+)", tail, re.ASCII)
        return float(bool(numbers) and numbers[-1].replace(",", "") == str(ground_truth))
    if source in _BOXED:
        return _agrees(_last_box(solution_str), ground_truth)
    if source == "hiyouga/geometry3k":
        return 0.9 * _agrees(_last_box(solution_str), ground_truth) + 0.1 * bool(_THOUGHT_AND_BOX.match(solution_str))
    if source in ("math", "math_dapo", "math_dapo_reasoning") or source.startswith("aime"):
        labelled = re.findall(r"answer\s*:\s*(.+)", tail, re.IGNORECASE)
        return 2 * _agrees(labelled[-1] if labelled else _last_box(tail[-100:]), ground_truth) - 1
    if _NOT_MATH.fullmatch(source):
        raise ValueError(
            f"there is no built-in rule for the data_source {source}; install verl, and name its own "
            "verl.utils.reward_score:default_compute_score in reward.functions"
        )
    return math(solution_str, ground_truth)


def _last_box(text: str) -> str | None:
    opening = text.rfind("\\boxed{") + len("\\boxed")
    closing = closing_braces(text, opening).get(opening) if "\\boxed{" in text else None
    return None if closing is None else text[opening + 1 : closing]


def _agrees(given: str | None, answer: Any) -> float:
    return 0.0 if given is None else math(f"\\boxed{{{given}}}", answer)
