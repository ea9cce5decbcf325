"""Converts between text and tokens, and keeps text that only spells a control token from becoming one."""

import itertools
import json
import re
from typing import Any

from pitstop.errors import InputError
from pitstop.tasks.chat.thinking import CLOSE, GAP, OPEN, ThinkingMarks

# Unicode sets these two aside for a program's own use.
_BREAK = "\ufdd0"  # keeps text that only spells a control token from being taken for it
MARK = "\ufdd1"  # a token that only EscapingCodec's copy of the tokenizer has

TAGS = (OPEN, CLOSE, "<answer>", "</answer>")  # rewards look for these, so they stay even where they are special tokens

_CUT_NOTE = "\n[cut]"
_MAX_TOKEN_CHARS = 64  # bounds the work on a huge tool result


class EscapingCodec:
    """Encodes and decodes the text of a conversation, in which a message may spell a control token.

    Such text is escaped with a break after its first character. The tokenizer looks for control tokens first and then
    normalises, so a copy of it whose normaliser drops the breaks gives the tokens of the plain text.
    """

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
        any_control = "|".join(map(re.escape, self.controls.values())) or "(?!)"
        self._control_start = re.compile(f"(?={any_control})(.)", re.DOTALL)

    def escape(self, value: Any) -> Any:
        """Escapes the control tokens that a text spells, or that any text in a message does."""
        if isinstance(value, str):
            return self._control_start.sub(rf"\1{_BREAK}", _without_surrogates(value).replace(MARK, ""))
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list) else value

    def encode(self, text: str, first: bool = False) -> list[int]:
        """Tokenises a text. Only one that is `first` in its context gets the space that SentencePiece starts with."""
        tokens = self._copy.encode_batch_fast([text if first else MARK + text], add_special_tokens=False)[0].ids
        return tokens if first else tokens[1:]

    def decode(self, tokens: list[int]) -> str:
        """Decodes tokens, keeping control tokens and the leading space that SentencePiece would drop."""
        return self._copy.decode([self._mark, *tokens], skip_special_tokens=False).replace(MARK, "")

    def decode_escaped(self, tokens: list[int]) -> str:
        """Decodes tokens, and escapes the text between the real control tokens."""
        return "".join(
            "".join(map(self.controls.__getitem__, run)) if control else self.escape(self.decode(list(run)))
            for control, run in itertools.groupby(tokens, self.controls.__contains__)
        )

    def shorten(self, text: str, limit: int) -> str:
        """Cuts a text to at most `limit` tokens, which include a note of the cut if there is room for one."""
        start = self.escape(text[: limit * _MAX_TOKEN_CHARS])
        spans = self._copy.encode(start, add_special_tokens=False).offsets
        if len(spans) <= limit and len(text) <= limit * _MAX_TOKEN_CHARS:
            return _without_surrogates(text)
        room = limit - len(self.encode(_CUT_NOTE))
        keep, note = (room, _CUT_NOTE) if room > 0 else (limit, "")
        return start[: spans[keep][0] if keep < len(spans) else None].replace(_BREAK, "") + note


class CompletionDecoder:
    """Turns sampled tokens into the text that rewards and environments read."""

    def __init__(self, tokenizer: Any, thinking: ThinkingMarks) -> None:
        self._tokenizer, self._thinking = tokenizer, thinking
        special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        spelled = {number: tokenizer.decode([number]) for number in special | set(tokenizer.all_special_ids)}
        self._special = {number: text for number, text in spelled.items() if text and text not in TAGS}
        self._known = set(tokenizer.get_vocab().values())  # a model's padded vocabulary has more, which spell nothing

    def decode(self, tokens: list[int], begun: str = "") -> str:
        """Returns a reply's text, without special tokens and with its thinking in `<think>`.

        `begun` is the start of the reply that the prompt held.
        """
        cuts = [at for at, token in enumerate(tokens) if token in self._special or token not in self._known]
        dropped = sorted({self._special[tokens[at]] for at in cuts if tokens[at] in self._special}, key=len)[::-1]
        pieces = []
        for start, end in zip([0, *(at + 1 for at in cuts)], [*cuts, len(tokens)], strict=True):
            piece = self._decode_piece(tokens[start:end], first=start == 0)
            for token in dropped:
                piece = piece.replace(token, token[0] + _BREAK + token[1:])
            pieces += [piece, self._special.get(tokens[end], GAP) if end < len(tokens) else ""]
        return self._thinking.rewritten("".join(pieces), begun, dropped).replace(_BREAK, "")

    def _decode_piece(self, tokens: list[int], first: bool) -> str:
        """Decodes later pieces behind a special token, as SentencePiece drops the space with which a text starts."""
        if first or not self._special:
            return self._tokenizer.decode(tokens)
        number, spelled = next(iter(self._special.items()))
        return self._tokenizer.decode([number, *tokens]).removeprefix(spelled)


def _without_surrogates(text: str) -> str:
    """Replaces lone surrogates, which neither a tokenizer nor a log accepts."""
    return text.encode(errors="replace").decode()
