"""Finds LaTeX whose backslash was read as an escape: in JSON and TOML, "\\times" is a tab followed by "imes"."""

import re

_LETTERS = {"\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_COMMAND = re.compile(r"[\b\f\n\r\t](?:[a-z][a-zA-Z]*|Vert|(?<=[\b]))")

# No word starts with what is left of these commands.
_CERTAIN = re.compile(
    r"""[\b]
    | \f(?:rac|orall|lat|rown)(?![a-zA-Z]) | \f[a-z]+\{
    | \r(?:ho|ight(?:arrow|leftharpoons)?|angle|ceil|floor|brace|brack|[vV]ert|m)(?![a-zA-Z])
    | \t(?:imes|heta|ilde|riangle(?:q|left|right|down)?|herefore|ext(?:bf|it|rm|tt|sf|normal|style))(?![a-zA-Z])
    | \t(?:ext[a-z]*|ag|frac|binom)\ ?\{(?!\s*\n) | \tfrac\d\d
    | \n(?:abla(?!\ [a-z]{2})|otin|ewline|subseteq|[lg]eq(?=\ ?[\d\\]))(?![a-zA-Z])
    | \not\\
    """,
    re.VERBOSE,
)
# What is left of these may also start a line or a cell ("e) 5", "u = 3", "an apple"), so their neighbours decide.
_DOUBTFUL = re.compile(r"(?:\n(?:eq?|u|eg|mid|ot|i)|\t(?:o|op|anh?|au))(?![a-zA-Z])")
_OPERAND = r"(?:- ?)?(?:\d+(?![\d:])|[a-zA-Z](?![a-zA-Z:])|[\\\b\f{])"
_AFTER_AN_OPERAND = re.compile(r"(?:\b[a-zA-Z]|[\d)}|]) $")
_BEFORE_AN_OPERAND = re.compile(f" {_OPERAND}")
_UNEQUAL = re.compile(rf"(?<![.:;,\n])\neq(?: {_OPERAND}|[\\\b\f])(?! ?=)|(?<=\b[a-zA-Z])\neq-?\d+(?![\w:,(]| ?=)")
_FUNCTION = re.compile(r"(?<![\t\n])\t(?:anh?(?: ?[(^\\]| \d+(?:°|\^| deg)| x\b))")
_OPENS_MATH = re.compile(r"(?:(?<![$\w])\$(?![$\d ])[^$]*|(?<![$\w])\$|\\\((?:(?!\\\)).)*)$")
_CLOSES_MATH = re.compile(r"(?![.):])[^$\n]*(?:\$(?![\w({])|\\\))")
_REACH = 80  # characters on each side


def eaten_command(text: str) -> str | None:
    """Returns a command of the text that lost its backslash, as it was typed. Real tabs and newlines give None."""
    for mark in _COMMAND.finditer(text):
        at = mark.start()
        if any(pattern.match(text, at) for pattern in (_CERTAIN, _UNEQUAL, _FUNCTION)) or _is_in_a_formula(text, at):
            return f"\\{_LETTERS[text[at]]}{mark[0][1:20]}"
    return None


def _is_in_a_formula(text: str, at: int) -> bool:
    if not (found := _DOUBTFUL.match(text, at)):
        return False
    before, after = text[max(at - _REACH, 0) : at].rpartition("\n")[2], text[found.end() : found.end() + _REACH]
    if _AFTER_AN_OPERAND.search(before) and _BEFORE_AN_OPERAND.match(after):
        return True
    return bool(_OPENS_MATH.search(before) and _CLOSES_MATH.match(after))
