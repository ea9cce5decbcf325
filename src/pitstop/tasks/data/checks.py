"""Refuses rows that are well formed but would train the wrong thing.

They come with media that the model cannot see, end with the reply that it should write, or are a sheet's totals.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any

from pitstop.errors import InputError
from pitstop.tasks.data.cells import is_empty, may_hold_media, unseen_error
from pitstop.tasks.data.row_images import IMAGE_COLUMN
from pitstop.tasks.data.table import Columns, plain
from pitstop.tasks.task import Message, Task

_MEDIA_COLUMN = re.compile(
    r"(decoded_)?(image|img|picture|photo|video|audio)s?(_?(path|url|file|filename|bytes|base64|\d+)s?)?"
)
_MEDIA_FILE = re.compile(
    r"""data:(image|audio|video)/.*
    | [^\n]{1,2000}\.(png|jpe?g|gif|webp|bmp|tiff?|svg|wav|mp3|flac|ogg|m4a|mp4|avi|mov|mkv|webm)(\?\S*|["']\])?""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)

_BREAKS_OFF = re.compile(r"(?:[:,=({\[]|<[a-z_]+>|```[a-z]+|\b(?:is|are|be|equals|the|to|that))\s*$")
_CONCLUDES = re.compile(r"\\boxed\{[^{}]+[{}]|^#### *\S|</answer>|\banswer(?: is|:) +\S", re.IGNORECASE | re.MULTILINE)
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3})")
_ZERO_DECIMALS = re.compile(r"(?<=\d)\.0+(?!\d)")

_TOTALS = ("total", "totals", "grand total", "subtotal", "sum", "average")  # how a sheet's last row may start


def check_no_media(places: Sequence[str], columns: Columns, taken: Collection[str], chosen: bool) -> None:
    """Refuses a column that is named for media, and one that holds only such files and that nothing reads.

    The column of images is not among them. If the user has `chosen` that, others may be named like it.
    """
    for name in columns.names:
        named = _MEDIA_COLUMN.fullmatch(plain(name))
        if (name in taken and not named) or (chosen and IMAGE_COLUMN.fullmatch(plain(name))):
            continue
        rows = zip(places, columns.rows, strict=True)
        cells = ((where, row[name]) for where, row in rows if may_hold_media(row.get(name)))
        first = next(cells, None)
        if first is None:
            continue
        where, value = first
        refusal = unseen_error(where, f"{value!r:.60} in {name!r}")
        problem = f"{refusal}. Set data.image_column if these are its images, or else remove the rows and the column"
        if named:
            raise InputError(problem)
        only_files = _is_media_file(value) and all(_is_media_file(other) for _, other in cells)
        if only_files and not columns.is_for_a_reward(name):
            raise InputError(f"{problem}. If it is only for a reward, name it among that reward's parameters")


def _is_media_file(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_media_file, value))
    if isinstance(value, dict):
        return value.keys() == {"bytes", "path"}  # as `datasets` stores an image or a recording
    return isinstance(value, str) and bool(_MEDIA_FILE.fullmatch(value.strip()))


def check_prefills(tasks: Sequence[tuple[str, list[Message], Any]]) -> None:
    """Refuses a last assistant turn that is a reference reply, and not a prefill for the model to continue.

    `tasks` are the location, the messages and the answer of each task of a file that ends with such a turn.
    """
    texts, answers = {turns[-1].get("content") for _, turns, _ in tasks}, {str(answer) for *_, answer in tasks}
    # One text cannot be the reply to tasks whose answers differ.
    shared = len(tasks) > 1 and len(texts) == 1 and (len(answers) > 1 or tasks[0][2] is None)
    for where, turns, answer in tasks:
        text = turns[-1].get("content") or ""
        if turns[-1].get("tool_calls") or all(turn["role"] == "assistant" for turn in turns):
            raise InputError(f"{where}: the messages end with the assistant's reply; end them with what it replies to")
        if turns[-1].get("prefix") is True or shared or _BREAKS_OFF.search(text[-200:]):
            continue
        if is_empty(answer) or _CONCLUDES.search(text) or _states(text, answer):
            raise InputError(
                f"{where}: the messages end with the assistant's reply {text!r:.60}, which would give the answer away; "
                'move it to an answer column. If the model is to continue it, add "prefix": true to that message'
            )


def _states(text: str, answer: Any) -> bool:
    """Tells whether a text contains the answer, or any of a list of answers."""
    if isinstance(answer, list):
        return any(_states(text, each) for each in answer)
    final = _spelled_plainly(str(answer).rpartition("####")[2])
    return bool(re.search(rf"(?<![a-z\d]){re.escape(final)}(?![a-z\d])", _spelled_plainly(text)))


def _spelled_plainly(text: str) -> str:
    """Normalises numbers and letter case. A lone capital stays, since the choice A is not the word "a"."""
    text = _ZERO_DECIMALS.sub("", _THOUSANDS.sub("", text.strip()))
    return re.sub(r"\w{2,}", lambda word: word[0].casefold(), text)


def check_no_totals(last: Task) -> None:
    """Refuses a table's last task if it is a row of totals. The word "sum" to translate has a word as its answer."""
    if str(last.prompt).strip(" :").casefold() in _TOTALS and not str(last.answer or "")[:1].isalpha():
        raise InputError(f"{last.where} is a row of totals ({last.prompt!r}), not a task; remove it")
