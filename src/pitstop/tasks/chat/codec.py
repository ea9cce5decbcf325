"""Text to tokens and back, where text that only spells a control token must not become one.

Such text is escaped with a break after its first character. The tokenizer looks for control tokens first and then
normalises, so a copy of it whose normaliser drops the breaks gives the tokens of the plain text.
"""

import itertools
import json
import re
from typing import Any

from pitstop.errors import InputError

# Unicode sets these two aside for a program's own use.
_BREAK = "\ufdd0"
MARK = "\ufdd1"  # a token of the copy alone

_CUT = "\n[cut]"
_MAX_TOKEN_CHARS = 64  # bounds the work on a huge tool result


class Codec:
    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError("an environment needs a tokenizer with a tokenizer.json, and the model's has none")
        layout = json.loads(tokenizer.backend_tokenizer.to_str())
        template = str(tokenizer.chat_template)
        self.controls: dict[int, str] = {}
        for token in layout["added_tokens"]:
            # Qwen's <tool_call> and <think> are not special, but the template gives them their meaning.
            if token["special"] or (token["content"].strip() and token["content"] in template):
                token["normalized"] = False
                self.controls[token["id"]] = token["content"]
        unbreak = {"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}
        normalizer = {"type": "Sequence", "normalizers": list(filter(None, [unbreak, layout["normalizer"]]))}
        changes = {"normalizer": normalizer, "truncation": None, "padding": None}
        self._copy = type(tokenizer.backend_tokenizer).from_str(json.dumps(layout | changes))
        self._copy.add_special_tokens([MARK])
        self._mark = self._copy.token_to_id(MARK)
        self._spelled = re.compile(f"(?={'|'.join(map(re.escape, self.controls.values())) or '(?!)'})(.)", re.DOTALL)

    def escape(self, value: Any) -> Any:
        """Of text, or of all the text in a message."""
        if isinstance(value, str):
            return self._spelled.sub(rf"\1{_BREAK}", _valid(value).replace(MARK, ""))
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list) else value

    def encode(self, text: str, first: bool = False) -> list[int]:
        """Unless it is `first` in its context, the text does not get the space that SentencePiece starts with."""
        tokens = self._copy.encode(text if first else MARK + text, add_special_tokens=False).ids
        return tokens if first else tokens[1:]

    def decode(self, tokens: list[int]) -> str:
        """With its control tokens, and with the leading space that SentencePiece drops from the start of a text."""
        return self._copy.decode([self._mark, *tokens], skip_special_tokens=False).replace(MARK, "")

    def decode_escaped(self, tokens: list[int]) -> str:
        return "".join(
            "".join(map(self.controls.__getitem__, run)) if control else self.escape(self.decode(list(run)))
            for control, run in itertools.groupby(tokens, self.controls.__contains__)
        )

    def shorten(self, text: str, limit: int) -> str:
        """At most `limit` tokens, among them a note of the cut if there is room for one."""
        start = self.escape(text[: limit * _MAX_TOKEN_CHARS])
        spans = self._copy.encode(start, add_special_tokens=False).offsets
        if len(spans) <= limit and len(text) <= limit * _MAX_TOKEN_CHARS:
            return _valid(text)
        room = limit - len(self.encode(_CUT))
        keep, note = (room, _CUT) if room > 0 else (limit, "")
        return start[: spans[keep][0] if keep < len(spans) else None].replace(_BREAK, "") + note


def _valid(text: str) -> str:
    """Without lone surrogates, which neither a tokenizer nor a log accepts."""
    return text.encode(errors="replace").decode()
