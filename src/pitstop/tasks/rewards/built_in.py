"""Defines the rewards that a config can name without a file."""

import re
from collections.abc import Callable
from typing import Any

import torch

from pitstop.config.schema import Config, names_a_model
from pitstop.errors import RewardError
from pitstop.tasks.data.gym import generator_of
from pitstop.tasks.rewards.judge import Judge
from pitstop.tasks.rewards.math import reward as math_reward
from pitstop.tasks.rewards.math.final_answer import after_thinking
from pitstop.tasks.rewards.model import RewardModel, RewardModelInfo
from pitstop.tasks.rewards.verl_sources import by_data_source

NAMES = ("math", "exact", "regex", "regex:PATTERN", "length", "gym", "verl", "judge")
AnswerCheck = Callable[[Any], object]  # raises ValueError for an answer that no completion could match


def is_built_in(spec: str) -> bool:
    return spec in NAMES or spec.startswith("regex:") or names_a_model(spec)


def built_in(spec: str, config: Config) -> tuple[Callable[..., Any], AnswerCheck | None]:
    """Returns a built-in reward, and the check of its answers if it has one."""
    if spec.startswith("regex:"):
        return _matching(spec.removeprefix("regex:"))
    if spec == "judge":
        return Judge(config), None
    if names_a_model(spec):
        return RewardModel(RewardModelInfo.of(spec, config, torch.cuda.device_count())), None
    table: dict[str, tuple[Callable[..., float], AnswerCheck | None]] = {
        "math": (math_reward.math, math_reward.check_answer),
        "exact": (exact, _accepted),
        "regex": (lambda completion, answer: float(bool(_matches(_compiled(answer), completion))), _compiled),
        "length": (lambda completion_tokens: -completion_tokens / config.rollout.max_tokens, None),
        "gym": (gym_score, None),
        "verl": (by_data_source, None),
    }
    return table[spec]


def exact(completion: str, answer: Any) -> float:
    """Returns 1 if what follows the thinking is the answer, or one of a list of answers, else 0."""
    reply = after_thinking(completion)
    return float(reply is not None and reply.strip() in _accepted(answer))


def gym_score(completion: str, question: str, metadata: dict[str, Any], gym: str, answer: Any = None) -> float:
    """Scores a reply with reasoning-gym's scorer for its task. Some tasks have many solutions, and so no answer."""
    dataset = generator_of(gym)
    from reasoning_gym.utils import extract_answer

    reply = after_thinking(completion)
    if reply is None:
        return 0.0
    given = extract_answer(reply) or reply.strip()
    return dataset.score_answer(given, {"question": question, "answer": answer, "metadata": metadata})


def _accepted(answer: Any) -> list[str]:
    answers = answer if isinstance(answer, list) else [answer]
    if not (answers and all(isinstance(each, str | int | float) for each in answers)):
        raise ValueError(f"the answer {answer!r:.60} is not text, a number or a list of them")
    return [str(each).strip() for each in answers]


def _matching(text: str) -> tuple[Callable[..., float], AnswerCheck | None]:
    """Returns the reward `regex:PATTERN`. A group named `answer` is compared with the task's answer."""
    try:
        pattern = _compiled(text)
    except ValueError as error:
        raise RewardError(f"reward.functions: {error}") from None
    if "answer" not in pattern.groupindex:
        return lambda completion: float(bool(_matches(pattern, completion))), None

    def captures_answer(completion: str, answer: Any) -> float:
        captured = [found["answer"] for found in _matches(pattern, completion) if found["answer"] is not None]
        return exact(captured[-1], answer) if captured else 0.0

    return captures_answer, _accepted


def _matches(pattern: re.Pattern[str], completion: str) -> list[re.Match[str]]:
    """Searches what follows the thinking, or the whole completion if the pattern names a thinking tag."""
    if re.search(r"think\\?>", pattern.pattern):
        return list(pattern.finditer(completion))
    reply = after_thinking(completion)
    if reply is None:
        return []
    return list(pattern.finditer(reply if reply == completion else reply.lstrip()))


def _compiled(pattern: Any) -> re.Pattern[str]:
    try:
        if pattern == "" or "\b" in str(pattern):
            raise re.error("it is empty or has a control character; in TOML, put it in 'single quotes'")
        return re.compile(str(pattern), re.DOTALL)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"{pattern!r:.60} is not a regular expression ({error})") from None
