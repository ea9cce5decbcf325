"""The built-in `math` reward."""

import functools
import logging
import re
from decimal import Decimal
from typing import Any

_NUMBER = re.compile(r"-?\d[\d,]*(\.\d+)?")
_WHOLE = re.compile(r"-?(\d+|[1-9]\d{0,2}(,\d{3})+)")


def math(completion: str, answer: Any) -> float:
    """1 if the completion's final answer equals `answer` mathematically, else 0.

    Either may be a worked solution that ends in `#### N` or has its result in `\\boxed{}`.
    """
    expected, marked = _result(answer), _marked(completion)
    if completion.strip() == expected:  # math-verify finds no answer in a bare word or symbol
        return 1.0
    if _WHOLE.fullmatch(expected) and _WHOLE.fullmatch(marked):  # parsing takes a thousand times as long
        return float(Decimal(expected.replace(",", "")) == Decimal(marked.replace(",", "")))
    from math_verify import verify

    return float(verify(_reference(expected), (marked and _parse(marked)) or _parse(completion)))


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


def _marked(completion: str) -> str:
    """Four hashes also start a Markdown heading, so they mark the answer only on the last line."""
    _, hashes, after = completion.rpartition("####")
    return after.strip() if hashes and "\n" not in after.strip() else ""


def _parse(text: str) -> list[Any]:
    from math_verify import parse

    logging.getLogger("math_verify").setLevel(logging.ERROR)
    return parse(text)
