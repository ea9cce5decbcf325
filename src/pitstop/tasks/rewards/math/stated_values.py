"""Reads the values that English prose states, as against those that it only mentions.

The patterns run on an outline of the text: a copy of the same length in which formulas are blanked out, so that their
commas, dots and letters are not taken for prose.
"""

# ruff: noqa: RUF001

import re
from dataclasses import dataclass
from enum import IntEnum
from typing import Self

from pitstop.tasks.rewards.math.notation import FUNCTIONS, NUMBER_WORDS

_FORMULA, _BRACKETS, _BOLD = "\ue000", "\ue001", "\ue002"  # private characters; the last stands before a bold value

_VALUES = 200  # that are weighed, counted from the end

_PLAIN = str.maketrans("−–’", "--'")
_DELIMITED = re.compile(  # a formula in LaTeX's delimiters, but not what lies between two prices
    r"""\\\((?:(?!\\[()]).)+\\\) | \\\[(?:(?!\\[\[\]]).)+\\\] | \$\$[^$]+\$\$
      | \\begin\{(?:(?!\\begin).)+?\\end\{\w+\*?\}
      | (?<![\\\d])\$(?![\s$])(?:\\\$|[^$\n])++(?<![\s(])\$(?!\d)
      | (?<![\\\d])\$\ (?:\\\w+|(?![a-z]{3})[^$\n])++\$(?!\ ?\d)""",
    re.DOTALL | re.VERBOSE,
)
_WORD = re.compile(  # a word of prose, as against a variable or a function
    rf"(?<![^\s(\"'])(?!(?:{FUNCTIONS})\b)(?:[A-Za-z]{{3,}}|(?i:is|it|to|of|in|as|so|if|on|at|by|or|we|he|no))\b"
    r"(?! ?[+^=] ?\S)|[\u0400-\u04ff\u3040-\u9fff]"
)
SENTENCE_END = re.compile(r"(?<![ap]\.m)(?<!\b(?:Mr|Ms|Dr|Rs|sq))(?<!Mrs)[.!?]{1,3}(?=\s|\Z)|[\n。]|\Z")
HEDGE = re.compile(r"\b(?:or|maybe|perhaps|possibly|alternatively|could|might|guess)\b", re.IGNORECASE)

# A value: terms joined by operators, or a number in words. The word after it may be its unit.
_TERM = (
    rf"(?:[{_FORMULA}{_BRACKETS}{_BOLD}\dπ√∞°%$€£¥₹^_½⅓⅔¼¾²³±]|(?<=\d)[.,:](?=\d)|(?<!\w)\.(?=\d)|(?<=\d)[A-Za-z]+"
    rf"|(?<=\d)!(?= ?[-+*/=]| is)|(?<![A-Za-z'])(?:{FUNCTIONS}|[A-Za-z])(?![A-Za-z']))++"
)
_OPERATOR = r"(?:[-+*/×·÷=≈<>≤≥≠]|<=|>=)"
_OPERATOR_WORDS = "plus|minus|times|x|over|mod|(?:divided|multiplied) by|added to|to the power of"
_SPELLED = rf"(?:{_OPERATOR_WORDS}) (?=[-\d${_FORMULA}])"
_EXPRESSION = re.compile(
    rf"(?<![A-Za-z\d_])(?:{_BOLD}?-|negative |minus )?{_TERM}"
    rf"(?: *{_OPERATOR} *{_BOLD}?-?{_TERM}| {_SPELLED}-?{_TERM}|(?<!\b[aAI]) (?=[{_FORMULA}π√%]|pi\b|\d){_TERM})*+"
    rf"|\b(?i:{NUMBER_WORDS})\b(?![- ](?:of|hundred|thousand|half|thirds?|quarters?|fourths?)\b)"
)
_UNIT = re.compile(
    r" (?!(?:is|are|was|were|and(?! a half)|or|but|to|of|in|on|at|by|for|from|with|as|so|if|we|the|a(?!\.m)|I|because"
    r"|since|which|when|then|plus|minus|equals?|gives|yields|makes|maybe|perhaps)\b)"
    r"([ap]\.m\.?|and a half|(?:square |cubic )?[A-Za-z]+(?:[/-][a-z]+)*)"
)
_NUMBERING = re.compile(  # "1." and "Step 1"
    r"^[ #]*(?:[-*•] |\(?\d{1,2}[.)] (?=\S))|\b(?:step|case|part|question|problem|example|method) \d+",
    re.IGNORECASE | re.MULTILINE,
)
ASSIGNMENT = re.compile(r"\W*[A-Za-z](?:_\S+)? ?=[^=]*")
_QUESTION = re.compile(r"\b(?:how (?:many|much|long|far|old)|what (?:is|was|are|will))\b[^?\n]{0,200}\?", re.I)

# What stands before a value, before its clause, or after it.
_ASSERTS = re.compile(  # "is 5", "we get 5"
    r"(?:[=≈:→是为]|\b(?:is|are|was|were|be|equals?|equal to|gets?|gives?(?: us)?|yields?|makes|leaves|total of"
    r"|(?:comes|simplifies|up|evaluates) to|results in|obtain)|'s)\s*"
    r"(?:(?:about|approximately|roughly|exactly|simply|just|only|indeed|also|now|therefore|then) )?$",
    re.IGNORECASE,
)
_DENIES = re.compile(  # "is not 5", "more than 5", "plus 5"
    r"(?:(?:\bnot|n't|\bnever|\bcannot)(?: be| equal(?: to)?| think it(?: is|'s))?|\b(?:than|nor|instead of|between)"
    r"|[+*/×÷<>≤≥≠]|\w -|\b(?:plus|minus|times|(?:sum|product|difference|root|square|value) of)) ?$",
    re.IGNORECASE,
)
_PREPOSITION = re.compile(  # "for the 5 shirts"
    r"\b(?:in|for|of|after|before|over|per|among|within|by|on|at|from|to|with|during|each|every|all|these|those|the)"
    r"(?: (?:the|all|her|his|their|first|last|next))* $",
    re.IGNORECASE,
)
_CLAUSE = re.compile(
    r"[,;)—](?=\s)|\(|\s(?=(?:because|since|if|when|which|where|after|so|then|to [a-z]+)\b)", re.IGNORECASE
)
_SUBORDINATE = re.compile(r"[\s,;]*(?:\(|(?:as|when|which|after|to|given|with|using)\b)", re.I)
_SUPPOSES = re.compile(r"[\s,;]*(?:if|suppose|assume|assuming|let(?!'s| us| me)|try|given)\b", re.IGNORECASE)
_PLANS = re.compile(  # "To add 0 to 5, we"
    r"^\W*(?:to|first|next|what|how)\b(?!.*, (?:s?he|they|(?-i:[A-Z][a-z]+)) )"
    r"|\b(?:let's|let us|let me|we are given|start(?:ing)? (?:by|with)|asks?|asked)\b"
    r"|(?:^\W*|\b(?:we|I|you)\b[^,]*\b)(?:to find|^find|solve|calculate|compute|add|adding|subtract|multiply|divide)\b",
    re.IGNORECASE,
)
_SETS_TASK = re.compile(  # "Simplify the expression 6/8"
    r"(?:^\W*|\b(?:we|I|you|to|let's|let me|must|will) )(?:solve|simplify|evaluate|expand|factor|convert|write|express)"
    r"(?: (?!get|as|is|gives|we)[a-z]+){0,8}:?\s*$"
    r"|(?:^\W*the (?:problem|question|expression) is|\bequation|\bgiven(?: that)?):? $",
    re.IGNORECASE,
)
_REMARK = re.compile(  # "Check: 5 + 2 = 7"
    r"\W*(?:(?:to |let's |let me |let us |we can |you can |quick |double[- ]|sanity )*(?:check|verif|confirm)"
    r"|note\b|indeed|let me know|(?:I )?hope|feel free"
    r"|(?:this|that)(?:'s| is)? (?:because|why|match|check|consistent|assum))",
    re.IGNORECASE,
)
_CONCLUDES = re.compile(r"\b(?:so|therefore|thus|hence)\b.*\d")
_UNFINISHED = re.compile(r"(?:[,=+*/×-]|\b(?:and|or|the|an?|to|of|by|is|are|with|for|so|then|we|that))\s*$")
_IS_THE_ANSWER = re.compile(r" is (?:the|our|my) (?:final |correct )?(?:answer|result|sum|total|solution)")
_IS_OPERAND = re.compile(  # "5 plus", "5 is a prime"
    r" *(?:[+*×÷=^]|/ *[\d$(])| - *(?:$|\d)|-[a-z]| (?:plus|minus|or more|or less)\b"
    r"| is (?:an?|not|too|wrong|incorrect)\b"
)
_ARITHMETIC = re.compile(rf"[\d)}}] *(?:[-+*×·÷x]|\\times|\\cdot|\\div|{_OPERATOR_WORDS}) *[-(\d\\]")
_NOT_ARITHMETIC = re.compile(
    r"\\(?!times|cdot|div|left|right|[d]?frac)[a-z]|[π√]|sqrt|10\^|\d[a-z]|\b[A-Za-wyz]\b|x\W*$"
)
_CHOICE = re.compile(  # "(B)", "option B", "it is B."
    r"\(([A-J])\)|(?i:option|choice|choose|pick|go with) ([A-J])\b|(?<= )([A-J])\)"
    r"|(?:^|(?<=is )|(?<=or )|(?<=and )|(?<=, ))([A-H])"
    r"(?=[.):,!]| or | and |$| is (?:the )?(?:correct|right|answer)| because| since| [-—(])"
)


@dataclass(frozen=True)
class Prose:
    """Holds a text and its outline, in which each character of a formula is replaced by a placeholder."""

    text: str
    outline: str

    @classmethod
    def of(cls, text: str) -> Self:
        text = re.sub(r"<<[^<>\n]*>>|</?[a-z]{1,10}>|<\|\w+\|>", "", text.translate(_PLAIN))  # calculators and tags
        text = re.sub(r"(?<=[\w)])\*\*(?=\d)", "^", text)
        text = re.sub(r"\*\*(?=-?[\d$€£\\][^*\n:]{0,40}\*\*)", _BOLD, text)
        text = re.sub(r"(?<![\w*)])\*([^\s*]+)\*(?![\w*(])", r"\1", text)
        text = re.sub(r"\*\*|__|`|[\u2600-\u27bf\ufe0f\U0001f300-\U0001faff]", "", text)  # Markdown and emoji
        text = re.sub(r"[^\S\n]+", " ", text)
        outline = _DELIMITED.sub(lambda found: _FORMULA * len(found[0]), text)
        characters, covered = list(outline), 0
        for start, end in sorted(closing_braces(outline).items()):
            if start >= covered and outline[start + 1] != '"':  # JSON is not a formula
                characters[start : end + 1], covered = _FORMULA * (end + 1 - start), end
        outline = re.sub(r"\\(?:[A-Za-z]+|\S)", lambda found: _FORMULA * len(found[0]), "".join(characters))
        for _ in range(3):  # levels of brackets
            outline = re.sub(r"[(\[][^()\[\]\n]*[)\]]", _blank_unless_words, outline)
        return cls(text, outline)

    def __getitem__(self, part: slice) -> "Prose":
        return Prose(self.text[part], self.outline[part])

    def plain(self) -> str:
        return self.text.replace(_BOLD, "").strip().removesuffix(".")


class _Standing(IntEnum):
    """Ranks how firmly a sentence puts a value forward."""

    MENTIONED = 0  # it does not count
    REASON = 1  # after "because", before "so", or in brackets
    CIRCUMSTANCE = 2  # after a preposition
    ASIDE = 3  # in another subordinate clause
    PRESENT = 4
    ASSERTED = 5
    BOLD = 6


@dataclass(frozen=True)
class _Value:
    """Holds a number or a formula that was found in prose, with its position and its unit."""

    start: int
    end: int  # after its unit
    written: str
    unit: str
    is_bold: bool

    def __str__(self) -> str:
        return f"{self.written} \\text{{ {self.unit}}}" if self.unit else self.written


def closing_braces(text: str, start: int = 0) -> dict[int, int]:
    """Maps the position of each opening brace to that of its partner."""
    opened, closing = [], {}
    for brace in re.compile(r"\\.|[{}]").finditer(text, start):
        if brace[0] == "{":
            opened.append(brace.start())
        elif brace[0] == "}" and opened:
            closing[opened.pop()] = brace.start()
    return closing


def has_words(prose: Prose) -> bool:
    return bool(_WORD.search(prose.outline))


def leading_values(prose: Prose) -> tuple[str, ...]:
    """Returns the value or the list of values with which `prose` starts, if it does."""
    lists = _lists(prose)
    if (
        not lists
        or prose.outline[: lists[0][0].start].strip(" \"'")
        or re.match("-[a-z]", prose.text[lists[0][0].end :])
    ):
        return ()
    return tuple(map(str, lists[0]))


def last_stated(prose: Prose) -> tuple[tuple[str, ...], bool]:
    """Returns the firmest value, or list, of the last sentence that states one, and whether the sentence asserts it."""
    prose = Prose(prose.text, _NUMBERING.sub(lambda found: " " * len(found[0]), prose.outline))
    asked = max((found.end() for found in _QUESTION.finditer(prose.outline)), default=0)
    lists = _lists(prose)[-_VALUES:]
    ends = [0, *(found.end() for found in SENTENCE_END.finditer(prose.outline))]
    remarked: tuple[tuple[str, ...], bool] = (), False
    present: tuple[str, ...] = ()  # what a later sentence has without asserting it; only a bold value goes before it
    while lists:
        end = ends.pop()
        start = ends[-1]
        sentence, ranked = prose.outline[start:end], []
        while lists and lists[-1][-1].start >= start:
            values = lists.pop()
            first, last = max(values[0].start, start), values[-1].end
            before, after = prose.outline[max(start, first - 300) : first], prose.outline[last : min(end, last + 300)]
            ranked.append((_standing(values, before, after), last, tuple(map(str, values))))
        if not ranked or sentence.rstrip().endswith("?"):
            continue
        standing, _, written = max(ranked)
        if start < asked and standing < _Standing.ASSERTED:  # it is a part of the question
            continue
        if _REMARK.match(sentence):
            remarked = (written, True) if standing >= _Standing.ASSERTED else remarked
        elif standing == _Standing.BOLD or (standing == _Standing.ASSERTED and not present):
            return written, True
        elif standing > _Standing.MENTIONED:
            present = present or written
            if standing == _Standing.ASSERTED or _CONCLUDES.search(sentence[:300].lower()) or "=" in sentence:
                break
    return (present, False) if present else remarked


def stated_words(text: str, follows_label: bool = False) -> tuple[str, ...]:
    """Returns the choices or the words that the last sentence gives, leaving out closing remarks."""
    text = text.translate(_PLAIN)
    if verdict := re.match(r"\W*(yes|no|true|false)\b[*]*[.,!](?! or\b)", text, re.IGNORECASE):
        return (verdict[1],)
    parts = re.split(r"(?<=[.!?])(?<!\b[A-J]\.)(?<!\b[MD][rs]\.)(?<!Mrs\.) +|\n", text)
    sentences = [part.strip() for part in parts if re.search(r"\w", part) and not _REMARK.match(part)]
    if not sentences or sentences[-1].endswith("?"):
        return ()
    sentence = sentences[-1]
    plain = re.sub(r"[*`$]|\\[()\[\]]|\\[a-z]+\{|[{}]", "", sentence).strip()
    main = re.split(r",? (?:because|since|which|as)\b|, not\b|; ", plain)[0]
    if len(sentences) > 1 and _CHOICE.match(main) and _CHOICE.match(sentences[-2]):
        return ()  # it restates the options
    if choices := list(_CHOICE.finditer(main)):
        is_denied = re.search(r"\b(?:not|incorrect|wrong)\b|n't", main) and not follows_label
        if is_denied or _DENIES.search(main[: choices[0].start()]):
            return ()
        return tuple(choice[choice.lastindex or 0] for choice in choices)
    if len(bold := re.findall(r"\*\*([^*:]+)\*\*", sentence)) == 1 and not re.search(r"\b(?:not|or)\b", main):
        return (bold[0],)
    return (re.split(r"\b(?:is|are|be|was|faces|goes)\b:? ", main)[-1].rstrip("!"),)


def _blank_unless_words(group: re.Match[str]) -> str:
    return group[0] if _WORD.search(group[0]) else _BRACKETS * len(group[0])


def _lists(prose: Prose) -> list[list[_Value]]:
    """Returns the values in order, with those that are listed together in one list."""
    lists: list[list[_Value]] = []
    for found in _EXPRESSION.finditer(prose.outline):
        written = prose[found.start() : found.end()].plain()
        if not re.search(rf"[\dπ√∞½⅓⅔¼¾{_FORMULA}{_BRACKETS}]|^[A-Za-z-]{{3,}}$", found[0]):
            continue
        if re.fullmatch(r"[$(\\ ]*[A-Za-z]?[$)\\ ]*", written) and found.end() < len(prose.outline.rstrip(". \n")):
            continue  # the name of a variable
        if (turned := re.fullmatch(r"(-?[\d.,]+) ?=([^=]+)", written)) and _is_arithmetic(turned[2]):
            written = turned[1]  # as in `11 = 5 + 6`
        unit = _UNIT.match(prose.outline, found.end())
        value = _Value(found.start(), (unit or found).end(), written, unit[1] if unit else "", _BOLD in found[0])
        if lists and _is_listed_with(lists[-1][-1], value, prose.outline):
            lists[-1].append(value)
        else:
            lists.append([value])
    return lists


def _is_listed_with(earlier: _Value, later: _Value, outline: str) -> bool:
    gap = outline[earlier.end : later.start]
    if len(gap) > 40 or _is_arithmetic(earlier.written.rpartition("=")[2]):
        return False
    if "=" in later.written and not ASSIGNMENT.fullmatch(later.written):
        return False
    words = set(re.findall(r"[a-z]+", HEDGE.sub("", gap).lower()))
    if HEDGE.search(gap):  # "90 minutes, or 1.5 hours" says one thing twice
        restates = earlier.unit and later.unit and earlier.unit.rstrip("s") != later.unit.rstrip("s")
        return not restates and words <= {"it", "is", "s", "be", "also", "but", "and", "even", "else", "i", "though"}
    if gap == " " and re.match("hour|minute|f[eo]{2}t|pound|dollar", earlier.unit):  # "3 hours 20 minutes"
        return True
    if re.fullmatch(r",? and | to |[,;] ?", gap):
        return "," not in gap or "and" in gap or not later.unit or later.unit == earlier.unit
    return not (re.search(r"[^\s.!?]", gap) or later.unit or "=" in earlier.written + later.written)


def _standing(values: list[_Value], before: str, after: str) -> _Standing:
    """Judges values by the parts of their sentence that stand `before` and `after` them."""
    last = values[-1]
    result = re.split(r"=|≈|\\approx", last.written)[-1]
    is_equation = result != last.written
    asserted = bool(is_equation or _ASSERTS.search(before[-40:]) or _IS_THE_ANSWER.match(after))
    clause = before[max((found.start() for found in _CLAUSE.finditer(before)), default=0) :]

    is_work = _is_arithmetic(result) or not re.search(r"[\w∞½⅓⅔¼¾]", result) or _IS_OPERAND.match(after)
    is_denied = not is_equation and _DENIES.search(before[-40:])
    is_idiom = last.written.replace("-", "").isalpha() and (  # "the two numbers", "this is one way"
        (last.written.lower() == "one" and last.unit) or (not asserted and (before + after).strip(". \n"))
    )
    is_solved = is_equation and (_is_arithmetic(last.written) or ASSIGNMENT.fullmatch(last.written))
    is_given = (
        (_SUPPOSES.match(clause) and not re.search(r"\b(?:get|equals?|gives?) $", clause))
        or (_SETS_TASK.search(before[-80:]) and not is_solved)
        or (re.search(r"(?:first|second) (?:number )?is $", before) and _UNFINISHED.search(after[-20:]))
    )
    if is_work or is_denied or is_idiom or is_given:
        return _Standing.MENTIONED
    if last.is_bold and not _CONCLUDES.search(after):
        return _Standing.BOLD
    if not asserted and (_PLANS.search(before) or _UNFINISHED.search(after[-20:])):
        return _Standing.MENTIONED
    is_reason = re.search(r"\b(?:because|since|where)\b", clause, re.IGNORECASE) or _CONCLUDES.search(after)
    if is_reason or (before.strip() and re.fullmatch(r"\([^,]*\)", last.written) and not asserted):
        return _Standing.REASON
    if not asserted and _PREPOSITION.search(before[-40:]):
        return _Standing.CIRCUMSTANCE
    if _SUBORDINATE.match(clause) and not is_equation:
        return _Standing.PRESENT if asserted else _Standing.ASIDE
    return _Standing.ASSERTED if asserted else _Standing.PRESENT


def _is_arithmetic(written: str) -> bool:
    """Tells whether it is a sum or product of plain numbers, which is work still to be done and not a value."""
    written = re.sub(r"\\[()\[\]]|\$", "", written)
    return bool(_ARITHMETIC.search(written)) and not _NOT_ARITHMETIC.search(written)
