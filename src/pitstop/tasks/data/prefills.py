"""Tells a prefill, which the model continues, from a reference reply, which it must not be shown."""

import re
from collections.abc import Sequence
from typing import Any

from pitstop.errors import InputError
from pitstop.tasks.data.cells import is_empty
from pitstop.tasks.task import Message

_BREAKS_OFF = re.compile(r"(?:[:,=({\[]|<[a-z_]+>|```[a-z]+|\b(?:is|are|be|equals|the|to|that))\s*$")
_CONCLUDES = re.compile(r"\\boxed\{[^{}]+[{}]|^#### *\S|</answer>|\banswer(?: is|:) +\S", re.IGNORECASE | re.MULTILINE)
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3})")
_ZERO_DECIMALS = re.compile(r"(?<=\d)\.0+(?!\d)")


def check_prefills(tasks: Sequence[tuple[str, list[Message], Any]]) -> None:
    """Takes the place, the messages and the answer of each task of a file that ends with an assistant turn."""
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
    if isinstance(answer, list):
        return any(_states(text, each) for each in answer)
    final = _spelled_plainly(str(answer).rpartition("####")[2])
    return bool(re.search(rf"(?<![a-z\d]){re.escape(final)}(?![a-z\d])", _spelled_plainly(text)))


def _spelled_plainly(text: str) -> str:
    """Leaves a lone capital as it is, since the choice A is not the word "a"."""
    text = _ZERO_DECIMALS.sub("", _THOUSANDS.sub("", text.strip()))
    return re.sub(r"\w{2,}", lambda word: word[0].casefold(), text)
