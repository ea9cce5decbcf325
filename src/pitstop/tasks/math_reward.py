"""The built-in `math` reward."""

import functools
import logging
import re
from decimal import Decimal
from typing import Any

_NUMBER = re.compile(r"-?\d[\d,]*(\.\d+)?")


def math(completion: str, answer: Any) -> float:
    """1 if the completion's final answer equals `answer` mathematically, else 0.

    Either may be a worked solution that ends in `#### N` or has its result in `\\boxed{}`.
    """
    from math_verify import verify

    if completion.strip() == _result(answer):  # math-verify finds no answer in a bare word or symbol
        return 1.0
    return float(verify(_reference(_result(answer)), _final(completion)))


def check_answer(answer: Any) -> None:
    """Raises ValueError for an answer that no completion could match, which would otherwise be a silent zero."""
    text = _result(answer)
    if not (
        _NUMBER.fullmatch(text)
        or (text not in ("NaN", "") and not isinstance(answer, dict | list) and _reference(text))
    ):
        raise ValueError(f"the answer {answer!r:.60} is not a number or a mathematical expression")


def _result(answer: Any) -> str:
    text = format(Decimal(repr(answer)), "f") if isinstance(answer, float) else str(answer)
    return text.rpartition("####")[2].strip()


@functools.lru_cache(maxsize=4096)
def _reference(text: str) -> list[Any]:
    return _parse(text if "$" in text or "\\boxed" in text else f"${text}$") or _parse(text)


def _final(completion: str) -> list[Any]:
    _, marked, after = completion.rpartition("####")
    first_line = after.strip().partition("\n")[0]
    # Four hashes also start a Markdown heading, so they mark the answer only on the last line.
    return (marked and first_line == after.strip() and _parse(first_line)) or _parse(completion)


def _parse(text: str) -> list[Any]:
    from math_verify import parse

    logging.getLogger("math_verify").setLevel(logging.ERROR)
    return parse(text)
