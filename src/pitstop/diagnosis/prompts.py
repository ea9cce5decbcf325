"""Chooses the prompts on which a stale cache is looked for, when the server does not say which it has seen."""

import json
from pathlib import Path
from typing import Any

from pitstop.diagnosis.checkpoint import Checkpoint
from pitstop.diagnosis.text import CHATS, render
from pitstop.errors import InputError
from pitstop.inspection import PROMPT_TOKENS

_MOST = 16


def read_prompts(path: Path, checkpoint: Checkpoint) -> list[list[int]]:
    """Returns the tokens of the file's last distinct prompts. A text counts both as it is and as a user's message.

    A line is plain text, or JSON: a text, a list of messages or of token ids, or an object with one as its `prompt`
    or its `messages`, like a row of a run's `rollouts.jsonl`.
    """
    lines = path.read_text(errors="replace").split("\n")
    prompts: dict[tuple[int, ...], None] = {}
    for number, line in reversed(list(enumerate(lines, 1))):
        if line.strip() and len(prompts) < _MOST:
            if not (found := _tokens_of(_parsed(line), checkpoint)):
                needs = "text, messages or the model's token ids" if checkpoint.tokenizer else "token ids"
                raise InputError(f"line {number} of {path} is not a prompt of this checkpoint; give {needs}")
            prompts |= dict.fromkeys(tuple(tokens[:PROMPT_TOKENS]) for tokens in found)
    if not prompts:
        raise InputError(f"{path} has no prompts")
    return list(map(list, prompts))


def usual_prompts(checkpoint: Checkpoint) -> list[list[int]]:
    """Returns a chat, whose beginning the template may give to every other."""
    return _tokens_of(CHATS[0], checkpoint)


def _parsed(line: str) -> Any:
    try:
        row = json.loads(line)
    except ValueError:
        return line
    if isinstance(row, dict):
        return row.get("prompt", row.get("messages"))
    return row if isinstance(row, str | list) else line


def _tokens_of(prompt: Any, checkpoint: Checkpoint) -> list[list[int]]:
    tokenizer = checkpoint.tokenizer
    if isinstance(prompt, list) and all(type(token) is int for token in prompt):
        found = [prompt]
    elif isinstance(prompt, str | list) and tokenizer:
        chat = render(tokenizer, [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)
        found = [tokenizer.encode(chat, add_special_tokens=False)] if chat else []
        found += [tokenizer.encode(prompt)] if isinstance(prompt, str) else []
    else:
        found = []
    return [tokens for tokens in found if tokens and 0 <= min(tokens) <= max(tokens) < checkpoint.vocabulary]
