"""Holds what each comparison found, and lays it out for a person."""

import textwrap
from collections.abc import Iterable, Sequence
from enum import Enum
from typing import NamedTuple

_WIDTH = 120


class Outcome(Enum):
    """Says how a comparison ended. They are listed from the least grave to the most."""

    ABSENT = "n/a"  # there is nothing to compare, and nothing depends on it
    SAME = "same"
    UNKNOWN = "unknown"
    DIFFERS = "DIFFERS"


class Finding(NamedTuple):
    """Says what one comparison found, in a sentence and any further lines."""

    subject: str
    outcome: Outcome
    text: str
    details: Sequence[str] = ()


def gravest(outcomes: Iterable[Outcome]) -> Outcome:
    return max([Outcome.SAME, *outcomes], key=list(Outcome).index)


def table(findings: Iterable[Finding]) -> str:
    lines = []
    for subject, outcome, text, details in findings:
        head = f"  {subject:<10} {outcome.value:<8} "
        margin = " " * len(head)
        lines += _wrapped(text, head, margin)
        lines += [line for detail in details for line in _wrapped(detail, f"{margin}- ", f"{margin}  ")]
    return "\n".join(lines)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def _wrapped(text: str, head: str, margin: str) -> list[str]:
    options = {"break_long_words": False, "break_on_hyphens": False}  # so that names and paths can be copied
    return textwrap.wrap(text, _WIDTH, initial_indent=head, subsequent_indent=margin, **options)  # type: ignore[arg-type]
