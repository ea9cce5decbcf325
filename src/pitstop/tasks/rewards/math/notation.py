"""Gives the many ways of writing one answer a single form: plain LaTeX, with its units set aside."""

# ruff: noqa: RUF001

import functools
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

FUNCTIONS = "sqrt|pi|(?:arc)?(?:sin|cos|tan)h?|cot|sec(?=\\s?\\()|csc|log|ln|exp"

_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBERS = {word: value for value, word in enumerate(f"{_SMALL} seventeen eighteen nineteen".split())} | {
    word: 10 * value for value, word in enumerate(_TENS.split(), start=2)
}
NUMBER_WORDS = f"(?:(?:{_TENS.replace(' ', '|')})[- ])?(?:{'|'.join(sorted(_NUMBERS, reverse=True))})"
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}

# Units that contradict each other, each with its other spellings. So do two plural nouns.
_UNIT_SPELLINGS = """
    mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre, nm nanometer,
    in inch inches, ft foot feet, yd yard, mi mile mph, mg milligram, g gram, kg kilogram, lb pound, oz ounce,
    ton tonne, ml milliliter millilitre, l liter litre, gal gallon, s sec second, min minute, h hr hour, day, week,
    month, yr year, dollar usd, cent, euro eur, deg degree, rad radian, j joule, w watt, north, south, east, west
"""
_UNITS = {word: line.split()[0] for line in _UNIT_SPELLINGS.split(",") for word in line.split()}
_LONG_UNITS = "|".join(unit for unit in _UNITS if len(unit) > 1)
_TEXT = "\ue003"  # a private character, which stands before what was written as `\text{}`
_UNIT = re.compile(
    rf"""(?: (?<=[\w}})\]%!])\ *(?:/\ *)?{_TEXT}(?![ei]\b)\(?                           # set as text
           | (?<=\d)\ (?=[mgshLNJWVK]\b) | (?<=\d)(?=m(?:\^\{{[23]\}}|/s))              # 5 m and 5m/s, but not 5m
           | (?<=[\d}})])\ ?(?=(?:{_LONG_UNITS}|st|nd|rd|th)s?\b)                       # 5cm and 5th
           | (?<=[\d}})])\ ?(?=(?:[kmMG][WVLJNB]|[kMG]?Hz|Pa)\b|[\u4e00-\u9fff](?<![万亿千百]))
           | (?:(?<=[\d}})\]%])|(?<=\\pi))\ \(?(?=sq\b|[Tt]-[a-z]{{3}}|[A-Za-z]{{3}})     # 5 apples
             (?!(?:{FUNCTIONS}|abc|xyz)\b) )
        (?!squared|cubed|factorial|hal[fv]|(?:third|fourth|fifth|tenth)s?\b(?!\ grade)|is\ |(?:{"|".join(_NUMBERS)})\b)
        (?P<words>[^\W\d_](?:[^\W\d_]|[\ ./'{_TEXT}-]|\^\{{?-?\d\}}?|\\cdot)*+)\)?(?=$|,|\ ?=)""",
    re.VERBOSE,
)

_SYMBOLS = str.maketrans(
    {"−": "-", "–": "-", "—": "-", "×": r"\times ", "·": r"\cdot ", "⋅": r"\cdot ", "÷": r"\div ", "π": r"\pi "}
    | {"∞": r"\infty ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx ", "±": r"\pm ", "∪": r"\cup "}
    | {"∈": r"\in ", "θ": r"\theta ", "°": r"^\circ ", "’": "'", "。": ".", "\u200b": "", "\ufeff": ""}
    | {vulgar: r"\frac{" + unicodedata.normalize("NFKC", vulgar).replace("⁄", "}{") + "}" for vulgar in "½⅓⅔¼¾⅕⅛⅜⅝⅞"}
)
# These rules run in order. They leave to math-verify whatever it reads correctly.
_MARKUP = [
    (r"^(\\?\$[\d.]+)[kK]$", r"\1 thousand"),
    (r"^(\\?\$[\d.]+)M$", r"\1 million"),
    (r"(?<=[\w)])\*\*(?=[\d(])", "^"),  # 2**3
    (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle)(?![a-zA-Z])\.?|\\!\s*|\*\*|`", ""),  # sizes and Markdown
    (r"(?<!\\)\\[()\[\]]|(?:US)?\\?\$|[€£¥₹]|\\(?:euro|pounds)\b", ""),  # delimiters and currencies
    (r"\{,\}", ","),
    (r"(?<!\\)\\[,;: ]|\\q?quad\b|~|\s+", " "),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\varnothing\b|∅", r"\\emptyset"),
    (r" != |(?<=[a-z])!=", r" \\ne "),  # but 5!=120 has a factorial
    (r"\\(?:mathbf|boldsymbol|bm|mathit|underline) *\{((?:[^{}]|\{[^{}]*\})*)\}", r"\1"),
    (r"\\(?:text(?:bf|it|rm|normal)?|mbox|mathrm) *\{ *((?:[^{}]|\{[^{}]*\})*)\}", rf" {_TEXT}\1 "),
    (rf"{_TEXT}(?![^\W\d]|\([a-z]{{2}})", ""),  # \text{12} holds no words
    (r" +", " "),
    (r" (?=[\^,])", ""),
]
_WORDING: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (rf"(?i)^{_TEXT}?(?:(?:final )?answer(?: is)?:?|about|approx(?:imately|\.)?|option|choice|rs\.?|usd) ", ""),
    (r"^[{<]([^{}<>,]*)[}>]$", r"\1"),  # {12} and <12>
    (r"(?<=\d) ?\( ?(?=[mgsL]\)|(?:\w-)?[A-Za-z]{2})([A-Za-z .'/-]+)\^?[23]?\)$", rf" {_TEXT}of \1"),  # 9 (apples)
    (r"(?<=\d)/(?=(?:[a-z]{3,}|hr|kg|lb)$)", f" {_TEXT}per "),  # 5/hr
    (r"^(?:=|\\approx|\+(?=\d)) ?", ""),
    (rf"(?i) ?{_TEXT}?\bper ?cent\b| ?\\?%| \(%\)", "%"),
    (rf"(?i) {_TEXT}?and a half", r" \\frac{1}{2}"),
    (rf"(?i)^{_TEXT}?(?:negative|minus) ", "-"),
    (rf",? {_TEXT}?(?:or|and) |; ?", ", "),  # a list
    (r"√ ?(\d+|[a-z])|(?:√|(?<![\\a-z])sqrt) ?\(([^()]*)\)", r"\\sqrt{\1\2}"),
    (rf"(?<![\\a-zA-Z]){_TEXT}?({FUNCTIONS})(?![a-z])", r"\\\1"),  # 2 pi
    (r"(?i)\binfinity\b", r"\\infty"),
    (r"\^(-?\d+)(?![\d.])", r"^{\1}"),  # 10^33
    (r"(?<![\w.])(\d+(?:\.\d+)?)[eE]\+?(-?\d+)\b", r"\1\\times 10^{\2}"),  # 4.5e33
    (r"(?<=\d) ?(?:x|\*|\\cdot|\\times) ?(?=10\^)", r"\\times "),
    (r"(\d*)\.(\d*)\\(?:overline|bar) ?\{(\d+)\}", lambda found: _repeating(*found.groups())),
    (r"(?<=\d) (\d+)/(\d+)", r"\\frac{\1}{\2}"),  # 2 1/2
    (rf"(?ai)(?<=\d) {_TEXT}?({'|'.join(_SCALES)})\b", lambda found: rf"\times 10^{{{_SCALES[found[1].lower()]}}}"),
    (rf"(?i)(?<=\d) ?{_TEXT}?([ap])\.?m\b\.?", lambda found: f"{found[1].lower()}m"),  # 4 p.m.
]
_GROUPED = re.compile(  # 1,200 and 1 200 and 1.200.000 and 1,20,000
    r"(?<![\d.,])(?:[1-9]\d{0,2}(?:(?:,\d{3})+|(?:[ ']\d{3})+|(?:\.\d{3}){2,})|[1-9]\d?(?:,\d\d)+,\d{3})(?!,?\d)"
)
_DECIMAL_COMMA = re.compile(r"[-−€ ]*(?:(?:\d+|\d{1,3}(?:[. ]\d{3})+),(?!\d{3}\b)\d+|0,\d+)(?:[ %€eE][^,]*)?")
_NUMBER = re.compile(
    r"""(?P<sign>-?)(?: (?P<decimal>\d+\.?\d*|\.\d+)(?:\\times10\^\{(?P<exponent>-?\d{1,3})\})?
                      | (?P<whole>\d*)\\frac\{(?P<above>\d+)\}\{(?P<below>0*[1-9]\d*)\}
                      | (?P<ratio>\d+/0*[1-9]\d*) )""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Written:
    """Holds one answer as plain LaTeX, with its units set aside."""

    latex: str  # without units
    whole: str  # with whatever was taken for a unit, since `2 m` may also be a product
    units: frozenset[str]

    @property
    def compact(self) -> str:
        return self.latex.replace(" ", "")

    @functools.cached_property
    def number(self) -> Fraction | None:
        """Returns the exact value of an integer, a decimal, a fraction, a mixed number or scientific notation."""
        if not (found := _NUMBER.fullmatch(self.compact)):
            return None
        if found["below"]:
            size = int(found["whole"] or 0) + Fraction(int(found["above"]), int(found["below"]))
        else:
            size = Fraction(found["ratio"] or found["decimal"]) * Fraction(10) ** int(found["exponent"] or 0)
        return -size if found["sign"] else size


def readings(text: str) -> list[Written]:
    """Returns the plain form of one answer. `1,5` and `100,200` have two: a list, and a number."""
    if _DECIMAL_COMMA.fullmatch(plain := text.replace("{,}", ",")):
        return [read(text), read(plain.replace(".", "").replace(",", "."))]
    if re.fullmatch(r"\$?[1-9]\d{0,2}(?:,[1-9]\d\d)+\$?", text):
        return [read(text), read(text.replace(",", ", "))]
    return [read(text)]


@functools.lru_cache(maxsize=4096)
def read(text: str) -> Written:
    """Returns one answer in its plain form."""
    units = set()
    if "\\$" in text or text.count("$") == 1:
        units.add("dollar")
    if "€" in text:
        units.add("euro")
    text = re.sub("[⁻⁰¹²³⁴-⁹]+", lambda found: f"^{{{found[0]}}}", text)
    text = re.sub("[₀-₉]+", lambda found: f"_{{{found[0]}}}", text)
    text = unicodedata.normalize("NFKC", text.translate(_SYMBOLS)).replace("−", "-")
    for pattern, replacement in _MARKUP:
        text = re.sub(pattern, replacement, text)
    text = _trimmed(text)
    text = re.sub(rf"(?ai)^((?:negative )?){_TEXT}?({NUMBER_WORDS})(?=$| (?-i:[^A-Z]))", _in_digits, text)
    for pattern, wording in _WORDING:
        text = re.sub(pattern, wording, text)
    if not re.search(r"[(\[]|\\\{", text) or ", " in text or not re.search(r"\d[)\]]|\\\}", text):
        text = _GROUPED.sub(lambda found: re.sub(r"\D", "", found[0]), text)  # but (1,100) is a pair
    text = re.sub(r"(?<=\d)[ ,](?=\d)", ", ", text)
    text, degrees = re.subn(rf"(?:\^ ?\{{? ?\\circ ?\}}?|\\degree)(?: ?{_TEXT}?[CF]\b)?", "", text)
    if degrees:
        units.add("deg")
    for found in _UNIT.finditer(text):
        units.update(_named_unit(re.findall("[a-z]+", found["words"].lower())))
    bare = _UNIT.sub("", text) if re.search(r"[\d\\]", text) else text
    return Written(_trimmed(bare.replace(_TEXT, "")), _trimmed(text.replace(_TEXT, "")), frozenset(units))


def _named_unit(words: list[str]) -> list[str]:
    """Returns the `ft` of "square feet", or the `apples` of "apples". Other words, such as "left", name none."""
    known = [_UNITS[form] for word in words[:2] for form in (word, word.removesuffix("s")) if form in _UNITS]
    return known[:1] or [word for word in words if len(words) == 1 and re.fullmatch(r"\w{2,}[^s]s", word)]


def _repeating(whole: str, once: str, period: str) -> str:
    value = (int(f"0{whole}{once}") + Fraction(int(period), 10 ** len(period) - 1)) / 10 ** len(once)
    return f"{value.numerator}/{value.denominator}"


def _in_digits(found: re.Match[str]) -> str:
    return found[1] + str(sum(_NUMBERS[word] for word in re.split("[- ]", found[2].lower())))


def _trimmed(text: str) -> str:
    text = re.sub(r"""^[ "'“]+|[ .,"”]+$""", "", text)
    if text.count("}") > text.count("{"):
        text = text.removesuffix("}").rstrip(' "')  # the end of a JSON object
    return text.removesuffix("'") if re.fullmatch(r"[\w ]{2,}'", text) else text
