"""Turns prompts, completions and transcripts into plain messages, and shortens them."""

import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

Message = tuple[str, str]  # a role and a text; plain text has no role
_LEAST = 200  # characters of a message; below that, whole messages are left out instead


def messages_of(given: Any) -> list[Message]:
    """Returns the messages of a prompt, a completion or a transcript. Thinking is a message of its own."""
    if not (isinstance(given, list) and all(isinstance(message, dict) for message in given)):
        return [("", text_of(given))]
    messages = []
    for message in given:
        if thinking := message.get("reasoning_content"):
            messages.append(("thinking", text_of(thinking)))
        messages.append((text_of(message.get("role", ""))[:40], _said(message)))
    return messages


def episode_of(transcript: list[Any], branches: Any) -> list[Message]:
    """Returns an episode's messages, with the model's numbered as turns, and each further branch under a heading."""
    others = _branches_in(branches)
    if not others and len(_replies_in(transcript)) < 2:
        return messages_of(transcript)
    messages = _numbered(transcript, 0)
    for number, (shared, own) in enumerate(others, 2):
        before = len(_replies_in(transcript[:shared]))
        start = f"goes on from turn {before} of the first" if before else "starts anew"
        messages += [(f"branch {number}", start), *_numbered(own, before)]
    return messages


def counts_of(transcript: list[Any], branches: Any) -> dict[str, int]:
    """Counts the turns, the tool calls and the branches of an episode."""
    others = _branches_in(branches)
    replies = _replies_in([*transcript, *(message for _, own in others for message in own)])
    return {"turns": len(replies), "calls": sum(len(_calls_in(each)) for each in replies), "branches": 1 + len(others)}


def text_of(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def length(messages: Sequence[Message]) -> int:
    return sum(len(text) for _, text in messages)


def mentions(messages: Sequence[Message], words: str) -> bool:
    """Says whether any message has those words, in any case."""
    return any(words.lower() in text.lower() for _, text in messages)


def fair_limit(lengths: Sequence[int], room: int) -> int:
    """Returns the highest limit under which texts of these lengths fit in `room`, so that only the longest lose any."""
    for place, each in enumerate(sorted(lengths)):
        if each > (share := room // (len(lengths) - place)):
            return share
        room -= each
    return max(lengths, default=0)


def shortened(messages: list[Message], limit: int, keep: str = "") -> list[Message]:
    """Returns about `limit` characters of the messages, with the first place at which they have the words `keep`."""
    if length(messages) <= limit:
        return messages
    most = max(2, limit // _LEAST)
    if fair_limit([len(text) for _, text in messages], limit) < _LEAST and len(messages) > most:
        messages = _without_middle(messages, most // 2, keep)
    each = max(_LEAST // 2, fair_limit([len(text) for _, text in messages], limit))
    return [(role, _cut(text, each, keep)) for role, text in messages]


def _branches_in(branches: Any) -> list[tuple[int, list[Any]]]:
    found = []
    for branch in branches if isinstance(branches, list) else []:
        match branch:
            case {"shared": int(shared), "messages": list(own)}:
                found.append((shared, own))
    return found


def _replies_in(messages: list[Any]) -> list[dict[str, Any]]:
    return [message for message in messages if isinstance(message, dict) and message.get("role") == "assistant"]


def _numbered(given: list[Any], before: int) -> list[Message]:
    turns = itertools.count(before + 1)
    return [(f"turn {next(turns)}" if role == "assistant" else role, text) for role, text in messages_of(given)]


def _calls_in(message: dict[str, Any]) -> list[Any]:
    return message["tool_calls"] if isinstance(message.get("tool_calls"), list) else []


def _said(message: dict[str, Any]) -> str:
    parts = [text_of(message.get("content") or "")]
    for call in _calls_in(message):
        match call:
            case {"function": {"name": name, "arguments": arguments}}:
                parts.append(f"→ {name}({text_of(arguments)})")
    return "\n".join(filter(None, parts))


def _without_middle(messages: list[Message], ends: int, keep: str) -> list[Message]:
    middle = messages[ends:-ends]
    found = next((place for place, each in enumerate(middle) if keep and mentions([each], keep)), len(middle))
    before, after = (
        [("", _left_out(len(part), "message"))] if part else [] for part in (middle[:found], middle[found + 1 :])
    )
    return [*messages[:ends], *before, *middle[found : found + 1], *after, *messages[-ends:]]


def _cut(text: str, limit: int, keep: str) -> str:
    """Takes the middle out of a text that is too long, since the answer is at its end."""
    if len(text) <= limit:
        return text
    found = re.search(re.escape(keep), text, re.IGNORECASE) if keep else None
    reach = limit // (4 if found else 2)
    kept = [
        (0, reach),
        *([(found.start() - reach, found.end() + reach)] if found else []),
        (len(text) - reach, len(text)),
    ]
    parts, end = [], 0
    for start, stop in kept:
        if start > end:
            parts.append(f"\n{_left_out(start - end, 'character')}\n")
        parts.append(text[max(start, end) : stop])
        end = max(end, stop)
    return "".join(parts)


def _left_out(count: int, noun: str) -> str:
    return f"[… {count:,} {noun}{'' if count == 1 else 's'} left out …]"
