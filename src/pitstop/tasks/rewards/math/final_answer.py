"""Finds a completion's final answer. The module `reward` judges it."""

# ruff: noqa: RUF001

import re
from dataclasses import dataclass, replace
from itertools import pairwise

from pitstop.tasks.rewards.math.stated_values import (
    ASSIGNMENT,
    HEDGE,
    SENTENCE_END,
    Prose,
    closing_braces,
    has_words,
    last_stated,
    leading_values,
    stated_words,
)

_SEARCHED = 20_000  # characters of prose, counted from the end
_ANSWER_LENGTH = 2_000  # characters that are read after a label
_MARKS = 64  # of each kind, counted from the end

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?: *\{| +(?P<bare>[^\s${]+))")
_TAG = re.compile(r"<answer>((?:(?!</?answer>).)*)(?:</answer>|\Z)", re.DOTALL | re.IGNORECASE)
_LABEL = re.compile(  # a label such as `Answer:`, or a phrase such as "the answer is"
    r"""(?: (?P<label> (?<!\#)\#{4}(?!\#) | \b(?:answers?|ans)["']?\ ?(?:[:=]|[-—]\ ) | 答案[:：]
                     | ^[\#\ ]*(?:final\ )?answer\ *$ )
          | (?:\b(?:the|my|our|final|correct)\ )?(?:(?:final|correct)\ )?
            (?: \banswers?(?:\ to\ [^\n?]{1,80}?)? | (?<=correct\ )(?:option|choice) )\ (?:is|are)\b(?::|\.\.\.)?
          | 答案[是为] )
        \s*(?P<rough>(?:approximately|about|roughly)\ )?(?:(?:simply|just|indeed|therefore|thus|then|still)\ )?""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_NOT_MEANT = re.compile(  # what stands before a label that is only supposed, or that names another's answer
    r"(?:\b(?:if|whether|suppose|assume|otherwise,?|(?:check|verify|confirm)(?:ing)?|hope|wrong|incorrect|other)"
    r"|(?:not|n't) think)(?: that)?(?: (?:the|our|my|this))? $",
    re.IGNORECASE,
)
# It opens its sentence, or follows a word of doubt there: "some say 5, but that is wrong" takes nothing back.
_RETRACTION = re.compile(
    r"""[.!?\n}$][\ ,*]{0,4}
        (?: (?:but|wait|hmm|oh|no|oops|sorry|actually|however|on\ second|I\ think)\b[^.!?\n]{0,80}?(?<!if\ )\b )?
        (?: (?:that|this)(?:['’]s|\ is|\ was)\ (?:wrong|incorrect|not\ right|not\ correct|a\ mistake)\b
          | I\ (?:made\ an?\ (?:mistake|error)|miscounted|miscalculated) | scratch\ that | correction: )
      | \b(?: wait,?\ no\b(?=[.,!:]) | no,?\ wait\b | I\ meant?\ (?=[-\d$\\])
            | (?:actually|no|sorry|oops),?\ (?=(?:it['’]s|it\ is|it\ should\ be|there\ are)\ [-\d$\\*]|[-\d.]+$) )""",
    re.IGNORECASE | re.VERBOSE,
)
_CORRECTION = re.compile(r"\b(?:wait|hmm|no|actually|rather|wrong|instead|sorry|mistake|so|thus|therefore)\b", re.I)
_OTHER_GUESS = re.compile(r"(?:\\\)|[ $,(])*or (?:maybe |perhaps |possibly )?")
_NUMBERED = re.compile(r"\d{1,2}[.)] \S")
_BULLET = re.compile(rf"[-*•] |{_NUMBERED.pattern}")
_GLOSS = re.compile(r"^([-$\d.,/%]+) \([^A-Za-z\\]*\d ?[-+*/×÷][^A-Za-z\\]*\)$")  # as in `12 (3 * 4)`
_CHOICE = re.compile(r"\W*[A-J]\W*")


@dataclass(frozen=True)
class FinalAnswer:
    """Holds the values that a completion gives as its answer, as they are written."""

    values: tuple[str, ...] = ()  # several for a list: the parts of one answer, or guesses
    asserted: bool = True  # False for a value that merely occurs, and so may be a part of the question


@dataclass(frozen=True)
class _Mark:
    """Holds one box, answer tag or label: where it is in the reply, and the values that it gives."""

    kind: str
    start: int
    end: int
    values: tuple[str, ...]


def after_thinking(completion: str) -> str | None:
    """Returns what follows the last `</think>`, or None if the thinking never closes."""
    reply = completion.rpartition("</think>")[2]
    return None if "<think>" in reply else reply


def final_answer(reply: str, in_words: bool = False) -> FinalAnswer:
    """Returns the last answer that `reply` marks, or else the value that it states last.

    `in_words` says that a word or the letter of a choice is wanted, not a number or a formula.
    """
    working, hashes, number = reply.rpartition("\n#### ")
    if hashes and "####" not in working and re.fullmatch(r"-?[\d,]+\s*", number):  # GSM8K's form, read quickly
        return FinalAnswer((number.strip(),))
    reply = _RETRACTION.split(reply)[-1]
    if (marked := marked_answer(reply, in_words)) is not None:
        return FinalAnswer(marked)
    if in_words:
        return FinalAnswer(stated_words(reply[-_SEARCHED:]))
    prose = Prose.of(reply[-_SEARCHED:])
    labels = list(re.finditer(r"(?im)^[# ]*(?:final )?answer:", prose.outline))
    return FinalAnswer(*last_stated(prose[labels[-1].end() :] if labels else prose))


def marked_answer(reply: str, in_words: bool = False) -> tuple[str, ...] | None:
    """Returns what the last box, answer tag or label holds, with any that are listed beside it. None if unmarked."""
    marks = sorted([*_boxes(reply), *_tags(reply, in_words)], key=lambda mark: (mark.end, -mark.start))
    rest = reply[marks[-1].end :] if marks else reply
    if labelled := _labelled(rest[-_SEARCHED:], in_words, follows_mark=bool(marks)):
        return labelled
    return _listed(marks, reply) if marks else None


def _boxes(reply: str) -> list[_Mark]:
    boxes = list(_BOX.finditer(reply))[-_MARKS:]
    closing = closing_braces(reply, boxes[0].start()) if boxes else {}
    marks = []
    for box in boxes:
        if box["bare"]:
            marks.append(_Mark("box", *box.span(), (box["bare"],)))
        elif box.end() - 1 not in closing:  # it was cut off, and what it holds so far is no answer
            marks.append(_Mark("box", box.start(), len(reply) if box is boxes[-1] else box.end(), ()))
        elif content := reply[box.end() : closing[box.end() - 1]].strip():
            end = closing[box.end() - 1] + 1
            other = _OTHER_GUESS.match(reply, end)
            others = leading_values(Prose.of(reply[other.end() : other.end() + 200])) if other else ()
            if not _BOX.search(content):
                marks.append(_Mark("box", box.start(), end, (content, *(v for v in others if not _BOX.search(v)))))
    return marks


def _tags(reply: str, in_words: bool) -> list[_Mark]:
    marks = []
    for tag in list(_TAG.finditer(reply))[-_MARKS:]:
        if content := tag[1].strip():
            prose = Prose.of(content[:_ANSWER_LENGTH])
            is_prose = "\n" in prose.outline or (has_words(prose) and not (in_words and len(content.split()) <= 3))
            is_bare = not (is_prose or _BOX.search(content) or _LABEL.search(content))
            marks.append(_Mark("tag", *tag.span(), (content,) if is_bare else final_answer(content, in_words).values))
    return marks


def _labelled(text: str, in_words: bool, follows_mark: bool) -> tuple[str, ...]:
    """Returns what follows the last `Answer:`, `####` or "the answer is" that gives an answer."""
    prose = Prose.of(text)
    marks: list[_Mark] = []
    for label in list(_LABEL.finditer(prose.outline))[-_MARKS:]:
        rest = prose[label.end() : label.end() + _ANSWER_LENGTH]
        if ("\n" in label[0] and _BULLET.match(rest.outline)) or (label[0] == "#### " and _NUMBERED.match(rest.text)):
            continue
        end = SENTENCE_END.search(rest.outline)
        assert end
        sentence = rest[: end.end()]
        is_last = not rest.outline[end.end() :].strip()
        if "?" in end[0] or _NOT_MEANT.search(prose.outline[max(label.start() - 30, 0) : label.start()]):
            continue
        if label["label"]:
            values = _after_label(label["label"], sentence, is_last, in_words)
        elif (marks or follows_mark) and (label["rough"] or (in_words and _is_long(sentence))):
            continue  # it remarks on the answer that has been given
        else:
            values = _after_phrase(sentence, in_words)
        if values:
            values += _further_guesses(rest[end.end() :], in_words)
            marks.append(_Mark((label["label"] or "phrase").lower(), label.start(), label.end() + end.end(), values))
    return _listed(marks, prose.outline) if marks else ()


def _after_label(label: str, sentence: Prose, is_last: bool, in_words: bool) -> tuple[str, ...]:
    """Returns the values after a label. `####` as a heading, or `Answer:` before a worked solution, gives none."""
    whole = _GLOSS.sub(r"\1", sentence.plain())
    is_working = "=" in whole and not ASSIGNMENT.fullmatch(whole)
    is_heading = label == "####" and has_words(sentence) and (not is_last or (whole[:1].isupper() and not in_words))
    if is_heading or (is_working and not is_last):
        return ()
    if in_words:
        return stated_words(sentence.text, follows_label=True)
    if not has_words(sentence):
        return (whole,) if re.search(r"\w|\\|∞", whole) else ()
    if leading_values(sentence):
        return last_stated(Prose.of(f"is {sentence.text}"))[0]
    return (whole,) if is_last and re.fullmatch(r"[A-Za-z]+(?:[ -][A-Za-z]+){0,2}", whole) else ()


def _after_phrase(sentence: Prose, in_words: bool) -> tuple[str, ...]:
    """Returns the values after "the answer is". A remark such as "the answer is correct" gives none."""
    whole = _GLOSS.sub(r"\1", sentence.plain()).rstrip("!")
    if in_words:
        is_remark = re.match(r"correct|right|as follows|consistent|reasonable|[-\d]", whole)
        return () if is_remark else stated_words(sentence.text, follows_label=True)
    if has_words(sentence):
        values = leading_values(sentence)
        goes_on = re.match(r"[^,=]* [-+*/×x] [^,=]*=", sentence.outline) and not re.search("because|since|\\(", whole)
        return last_stated(sentence)[0] if values and goes_on else values
    return (whole,) if re.search(r"\w|\\|∞", whole) and not _CHOICE.fullmatch(whole) else ()


def _is_long(sentence: Prose) -> bool:
    return len(sentence.text.split()) > 3 and not _CHOICE.fullmatch(sentence.text.split()[0])


def _further_guesses(rest: Prose, in_words: bool) -> tuple[str, ...]:
    """Returns the 12 of "The answer is 11. Or maybe 12."."""
    if re.fullmatch(r"(?:\n?-?\d++)+\s*", rest.text):  # one on each line
        return tuple(rest.text.split())
    hedge = re.match(rf"\s*(?:(?:{HEDGE.pattern}|it|is|be|also)[ ,]+)+", rest.outline, re.IGNORECASE)
    if not (hedge and HEDGE.search(hedge[0])):
        return ()
    guess = rest[hedge.end() :]
    return tuple(re.findall(r"^\W*([A-J]|yes|no)\W*$", guess.text)) if in_words else leading_values(guess)


def _listed(marks: list[_Mark], text: str) -> tuple[str, ...]:
    """Returns the values of the last mark, and of those before it that form a list with it."""
    last = marks[-1]
    same = [mark for mark in marks if mark.kind == last.kind]
    for earlier, later in reversed(list(pairwise(same))):
        if not (later.values and _continues_list(text[earlier.end : later.start])):
            break
        last = replace(last, values=earlier.values + last.values)
    return tuple(dict.fromkeys(last.values))


def _continues_list(gap: str) -> bool:
    if len(gap) > 80 or _CORRECTION.search(gap):
        return False
    words = set(re.findall(r"(?<![\\A-Za-z])[A-Za-z]{2,}", gap)) - {"and"}
    is_hedged = HEDGE.search(gap.rpartition(". ")[2])
    is_next_step = "=" in gap and not re.search(r",|\band\b", gap)
    return bool(is_hedged) or not (words or is_next_step)
