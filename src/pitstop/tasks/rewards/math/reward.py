"""The built-in `math` reward: it finds the completion's final answer, and then compares that with the reference.

math-verify compares formulas. What it gets wrong is compared here: it reads a word as a product of letters and a time
as a ratio, drops a number's base and its unit, and rounds small numbers to zero.
"""

import ast
import dataclasses
import functools
import logging
import re
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from typing import Any

from pitstop.tasks.rewards.math.final_answer import after_thinking, final_answer, marked_answer
from pitstop.tasks.rewards.math.notation import Written, read, readings
from pitstop.tasks.rewards.math.stated_values import Prose, closing_braces, last_stated

_LONGEST = 1000  # characters of one answer
_LARGEST = 20_000  # exponent or factorial that is worked out
_CPU_S = 2.0  # for one parse or comparison

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_REFUSED = {
    r"(?i)|n[/.]?a\.?|nan|null|<na>|tbd|todo|#[a-z/0]+[!?]?|[-\u2013\u2014?._*#\s]+": "marks an empty cell",
    rf"(?i)\d\d?(?:-|\. ?){_MONTH}(?:-\d+)?|{_MONTH}-\d+|[-\d/]+[ T]0?0:00:00": (
        "is a date that a spreadsheet made; type it as text"
    ),
    r"\((?:[$€£][\d,]+|\d+|[\d,]+(?=\.\d\d\)))(?:\.\d+)?%?\)": "may be negative, as in accounts; drop the brackets",
}
_CHOICE = re.compile(r"\(?([A-Ja-d])\)?|(?:\(([A-J])\)|([A-J])[.):](?= )) ?(?!,|.*\b[A-J][.)])(.+)")  # (B) 12
_WORDS = re.compile(r"(?=.*(?:[^\W\d_]{3}|[A-Z]{2})|(?i:no)$)[^\W\d_](?:[^\W\d_]|[ '.,-])*")
_RELATION_OR_LIST = re.compile(r"[=<>,]|\\(?:[lgn]eq?|[lg]t|in)\b")
_SOLVED = re.compile(r"(?:\\?[A-Za-z]+(?:_\S+)? ?|[^A-Za-z=<>]+)=[^=,]*")  # x = 12, or 5 + 7 = 12
_SPACING = re.compile(r" |(?<=[a-z]{3}),")
_TIME = re.compile(r"([01]?\d|2[0-4])(?::([0-5]\d(?::[0-5]\d)?)|(?=[ap]m))([ap]m)?")
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d?/\d\d?/\d{4}")
_BASED = re.compile(r"\(?(\d[\dA-F.]*|[A-F][\dA-F]+)\)?_\{?(\w+)\}?")  # 31_5


class _TooSlow(BaseException):
    """Interrupts a parse or a comparison. It is not an Exception, so as to pass sympy's and math-verify's handlers."""


def math(completion: str, answer: Any) -> float:
    """Returns 1 if the completion's final answer equals `answer`, else 0."""
    references = _references(_text_of(answer))
    reply = after_thinking(completion)
    if reply is None:
        return 0.0
    if reply.strip() == _text_of(answer):
        return 1.0
    reference = references[0]
    found = final_answer(reply, in_words=bool(_WORDS.fullmatch(reference.latex) or _CHOICE.fullmatch(reference.latex)))
    if len(references) > 1 and not found.values:
        found = final_answer(reply)
    if not found.values or sum(map(len, found.values)) > _LONGEST:
        return 0.0
    given = [read(value) for value in found.values]
    if not found.asserted and _may_restate_the_question(given[-1], reference):
        return 0.0
    # A list is right if it says the same thing several times, or if the reference is that list.
    whole = readings(", ".join(found.values))
    return float(
        any(
            any(_equal(each, value) for value in whole) or (len(given) > 1 and all(_equal(each, v) for v in given))
            for each in references
        )
    )


def check_answer(answer: Any) -> None:
    """Raises ValueError for an answer that a right completion would not match, which would be a silent zero."""
    reference = _references(_text_of(answer))[0]
    is_plain = reference.number is not None or _TIME.fullmatch(reference.compact) or _DATE.fullmatch(reference.compact)
    if not (is_plain or re.search(r"[^\W\d]|:", reference.latex) or _parsed(reference.latex) is not None):
        raise ValueError(f"the answer {answer!r:.60} is not a number or a mathematical expression")


def _text_of(answer: Any) -> str:
    if isinstance(answer, str) and re.fullmatch(r"""\s*\[(['"]).*\1\]\s*""", answer):  # a list in a cell of a table
        with suppress(ValueError, SyntaxError):
            answer = ast.literal_eval(answer.strip())
    if isinstance(answer, list | tuple) and len(answer) == 1:
        answer = answer[0]
    if isinstance(answer, list | tuple) and answer:
        raise ValueError(
            f"the answer {answer!r:.60} may list alternatives or parts; keep one, or join the parts with commas"
        )
    if answer is None or isinstance(answer, list | tuple | dict):
        raise ValueError(f"the answer {answer!r:.60} is not a number or a mathematical expression")
    return str(answer).strip()


@functools.lru_cache(maxsize=4096)
def _references(answer: str) -> list[Written]:
    """Returns the ways in which a reference can be read. Raises ValueError if there is none."""
    text = answer
    if "####" in text:
        text = text.rpartition("####")[2].strip()
    if re.search(r"(?i)\\boxed|\\fbox|<answer>|answer(?::| is)", text):
        text = ", ".join(marked_answer(text) or marked_answer(text, in_words=True) or ())
    for pattern, problem in _REFUSED.items():
        if re.fullmatch(pattern, text):
            raise ValueError(f"the answer {answer!r:.60} {problem if text else 'has no result'}")
    if len(text) > _LONGEST or re.search(r"[a-z]{3}.*(?:\w{4}[.!?]\s|\n)\s*[A-Z][a-z]* ", Prose.of(text).outline):
        raise ValueError(f"the answer {answer!r:.60} is too long to be a result; mark that with \\boxed{{}} or ####")
    if len(re.findall(r"(?<!\\)\{", text)) > len(closing_braces(text)):
        raise ValueError(f"the answer {answer!r:.60} has a brace that is not closed")
    if (choice := _CHOICE.fullmatch(read(text).whole)) and choice[4]:
        return [read(choice[2] or choice[3]), read(choice[4])]
    if re.match(r"[A-Za-z]{2,} ", text) and len(re.findall(r"\d+(?:[.,]\d+)*", text)) == 1:  # "She has 7 apples."
        return [read(text), *map(read, last_stated(Prose.of(text))[0])]
    return readings(text)


def _may_restate_the_question(given: Written, reference: Written) -> bool:
    """Tells whether a whole number is wanted, and the completion merely has something like `12/4` or `2^5`."""
    is_whole = reference.number is not None and reference.number.denominator == 1
    return (
        is_whole
        and "=" not in given.latex
        and bool(re.search(r"[/^!]|\\(?!times 10)", re.sub(r"10\^", "10", given.latex)))
    )


def _equal(reference: Written, given: Written) -> bool:
    if reference.units and given.units and not reference.units & given.units:
        return False
    if reference.compact == given.compact or _SPACING.sub("", reference.whole) == _SPACING.sub("", given.whole):
        return bool(reference.compact)
    wanted, chosen = _CHOICE.fullmatch(reference.whole), _CHOICE.fullmatch(given.whole)
    if wanted and chosen:
        return (wanted[1] or "").upper() == (chosen[1] or chosen[2] or chosen[3]).upper()
    if chosen and chosen[4]:
        return _equal(reference, read(chosen[4]))
    if "\\approx" in reference.latex:
        return any(_equal(side, given) for side in _exact_and_rough(reference))
    if "\\approx" in given.latex:
        return any(_equal(reference, side) for side in _exact_and_rough(given))
    if re.fullmatch(r"[^<>]*=[^=]*", given.latex) and not _RELATION_OR_LIST.search(reference.latex):  # x = 5 for 5
        results = {given.latex.rpartition("=")[2], given.whole.rpartition("=")[2]}
        is_list = re.search(r"=.*,.*=", given.latex)
        return not is_list and any(_equal(reference, read(result)) for result in results)
    if _SOLVED.fullmatch(reference.latex) and "=" not in given.latex:
        return _equal(read(reference.whole.partition("=")[2]), given)
    for compare in (_as_percentages, _as_words, _as_times, _as_ratios, _as_based, _as_numbers):
        if (verdict := compare(reference, given)) is not None:
            return verdict
    return _as_formulas(reference, given)


def _exact_and_rough(value: Written) -> list[Written]:
    """Returns the two sides of `1/3 \\approx 0.33`. Those of `11 \\approx 12` are two guesses, and neither counts."""
    sides = value.whole.split("\\approx")
    exact, rough = read(sides[0]), read(sides[-1])
    if exact.number is not None and rough.number is not None and abs(exact.number - rough.number) >= 1:
        return []
    return [rough, exact]


# Each of these returns None if the two answers are not of its kind.


def _as_percentages(reference: Written, given: Written) -> bool | None:
    """25% equals 0.25, and also 25, since a question that asks for a percentage often has its answer so."""
    wanted, found = (dataclasses.replace(each, latex=each.latex.removesuffix("%")) for each in (reference, given))
    if (wanted, found) == (reference, given) or "%" in wanted.latex + found.latex:
        return None
    wanted, found = read(wanted.latex), read(found.latex)
    if reference.latex.endswith("%") and given.latex.endswith("%"):
        return _equal(wanted, found)
    if reference.latex.endswith("%"):
        return _equal(wanted, found) or _equal(_hundredth(wanted), found)
    is_share = wanted.number is not None and 0 < abs(wanted.number) < 1
    return (not is_share and _equal(wanted, found)) or _equal(wanted, _hundredth(found))


def _hundredth(value: Written) -> Written:
    return read(rf"\frac{{{value.latex}}}{{100}}" if value.number is None else str(value.number / 100))


def _as_words(reference: Written, given: Written) -> bool | None:
    texts = reference.latex, given.latex
    if not any(_WORDS.fullmatch(text) or _DATE.fullmatch(text) for text in texts):
        return None
    wanted, found = (re.sub(r"^(?:the|an?) (?=\w\w)|[ .,']|(?<=\w\w)-(?=\w\w)", "", text.casefold()) for text in texts)
    return wanted == found


def _as_times(reference: Written, given: Written) -> bool | None:
    wanted, found = _TIME.fullmatch(reference.compact), _TIME.fullmatch(given.compact)
    if wanted and found:
        hours = [
            int(time[1]) % 12 + {"am": 0, "pm": 12}[time[3]] if time[3] else int(time[1]) for time in (wanted, found)
        ]
        is_open = (wanted[3] is None) != (found[3] is None) and int(wanted[1]) == int(found[1])  # 4:30 and 4:30 pm
        return (wanted[2] or "00") == (found[2] or "00") and (hours[0] == hours[1] or is_open)
    if not (time := wanted or found):
        return None
    other = given if wanted else reference
    if time[2] in (None, "00"):
        return other.number == int(time[1])
    ratio = f"{time[1]}/{time[2]}"  # 7:12 may be a ratio, since it is in lowest terms
    return not time[3] and str(other.number) == ratio


def _as_ratios(reference: Written, given: Written) -> bool | None:
    """`6:8` equals `3:4`. `25:50` may be a duration, so it is not scaled, and `1:2:3` is not a chain of divisions."""
    texts = reference.compact, given.compact
    if not all(re.fullmatch(r"\d+(?::\d+)+", text) for text in texts):
        return False if any(re.fullmatch(r"\d+(?::\d+){2,}", text) for text in texts) else None
    wanted, found = (list(map(int, text.split(":"))) for text in texts)
    if all(re.search(r":\d\d$", text) for text in texts) or not (any(wanted) and any(found)):
        return wanted == found
    return [part * sum(found) for part in wanted] == [part * sum(wanted) for part in found]


def _as_based(reference: Written, given: Written) -> bool | None:
    """A base may be left out, as a unit may, but not changed."""
    wanted, found = _BASED.fullmatch(reference.compact), _BASED.fullmatch(given.compact)
    if wanted and found:
        return wanted.groups() == found.groups()
    if wanted or found:
        return (wanted[1] if wanted else reference.compact) == (found[1] if found else given.compact)
    return None


def _as_numbers(reference: Written, given: Written) -> bool | None:
    if reference.number is None or given.number is None:
        is_list = any(re.fullmatch(r"[\d.]+(?:, [\d.]+)+", each.latex) for each in (reference, given))
        return False if is_list and (reference.number, given.number) != (None, None) else None
    difference = abs(reference.number - given.number)
    return difference == 0 or difference < max(_rounding(reference), _rounding(given))


def _rounding(value: Written) -> Fraction:
    """Returns how far a decimal may be from what it means: 0.333333 is a third, but 0.33 and 0.000001 are exact."""
    decimal = re.fullmatch(r"-?(\d*)\.(\d{6,})", value.compact)
    if not decimal or value.number is None or len((decimal[1] + decimal[2]).strip("0")) < 5:
        return Fraction(0)
    return max(Fraction(1, 10 ** len(decimal[2])), abs(value.number) / 10**15)  # a float has no more digits


def _as_formulas(reference: Written, given: Written) -> bool:
    for pattern in (r"(?<![\\A-Za-z])(?<!begin\{)(?<!end\{)[A-Za-z]{4,}", r"(?<![\w}])\d+_\{?(\d+)"):  # words, bases
        if set(re.findall(pattern, reference.latex.lower())) != set(re.findall(pattern, given.latex.lower())):
            return False
    wanted, found = _parsed(reference.latex), _parsed(given.latex)
    if wanted is None or found is None:
        return False
    from math_verify import verify

    with suppress(_TooSlow, Exception), _cpu_limit():  # sympy raises errors of every kind for what has no value
        if _is_huge(wanted) or _is_huge(found):
            return bool(wanted == found)
        if getattr(wanted, "is_number", False) and getattr(found, "is_number", False):
            values = wanted.doit().evalf(30), found.doit().evalf(30)
            if all(value.is_finite and value.is_number for value in values):
                difference, rounding = abs(values[0] - values[1]), max(_rounding(reference), _rounding(given))
                if rounding or (difference > abs(values[0]) / 10**12 and values[0] != 0):
                    return bool(difference < rounding)
        zeros = re.findall(r"\.(0*)\d", f"{reference.latex} {given.latex}")
        places = 30 if "10^" in reference.latex + given.latex else 6 + max(map(len, zeros), default=0)
        return bool(
            verify(wanted, found, places, numeric_precision=100, allow_set_relation_comp=True, timeout_seconds=None)
        )
    return False


def _is_huge(formula: Any) -> bool:
    """Tells whether a formula is too large to work out. Inner terms go first, so no tower of powers is evaluated."""
    if any(map(_is_huge, getattr(formula, "args", ()))):
        return True
    kind = type(formula).__name__
    sizes = formula.args[-1:] if kind in ("Pow", "exp", "factorial", "binomial", "gamma") else ()
    return any(size.is_number and abs(size.evalf()) > _LARGEST for size in sizes)


@functools.lru_cache(maxsize=4096)
def _parsed(latex: str) -> Any:
    """Returns the whole of `latex` as a sympy object, or None. math-verify is given nothing to search or to strip."""
    from math_verify import LatexExtractionConfig, parse

    logging.getLogger("math_verify").setLevel(logging.ERROR)
    normalization = dataclasses.replace(LatexExtractionConfig().normalization_config, units=False, boxed="none")
    config = LatexExtractionConfig(boxed_match_priority=-1, normalization_config=normalization)
    formula = "$" + latex.replace("%", "\\%") + "$"
    with suppress(_TooSlow), _cpu_limit():
        return next(iter(parse(formula, [config], "no_fallback", "first_match", parsing_timeout=None)), None)
    return None


@contextmanager
def _cpu_limit() -> Iterator[None]:
    """Raises _TooSlow by CPU time. math-verify's own limit is by the clock, so a busy host would change rewards."""

    if threading.current_thread() is not threading.main_thread():  # only that one gets signals; a run always uses it
        yield
        return

    def interrupt(*_: object) -> None:
        raise _TooSlow

    handler = signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, _CPU_S, _CPU_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
