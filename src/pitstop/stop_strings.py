"""Says where a stop string ends a reply: with the first token after which the reply's own tokens spell that string.

That token is kept whole, in the text as in the tokens. Each engine applies this rule to stop generating, and the
rollout worker applies it again to what comes back, so the result is the same on an engine that stops late or never.
"""

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from pitstop.trajectory import Sample

MOST_STRINGS, MOST_CHARACTERS = 32, 256

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # as SentencePiece names them
_NO_TEXT = b"\xff"  # no UTF-8 has this byte, so no stop string reaches across it


class Spelling(dict[int, bytes]):
    """Gives the bytes that a token adds to a text, which may be part of a character. Special tokens are spelled out."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def __missing__(self, token: int) -> bytes:
        self[token] = spelled = self._spell(token) if token in self._names else _NO_TEXT
        return spelled

    def token_of(self, text: str) -> int | None:
        """Returns the token that spells exactly this text, if there is one."""
        encoded = self._tokenizer.encode(text, add_special_tokens=False)
        named = [self._vocabulary[text]] if text in self._vocabulary else []
        return next((token for token in [*encoded, *named] if self[token] == text.encode()), None)

    @functools.cached_property
    def _vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        return {token: name for name, token in self._vocabulary.items()}

    @functools.cached_property
    def _lead(self) -> list[int]:
        """Returns tokens to decode another behind, since SentencePiece drops the space with which a text starts."""
        return self._tokenizer.encode("a", add_special_tokens=False)

    def _spell(self, token: int) -> bytes:
        decode = functools.partial(self._tokenizer.decode, clean_up_tokenization_spaces=False)
        text, name = decode([*self._lead, token]).removeprefix(decode(self._lead)), self._names[token]
        if "\ufffd" in text:  # it holds part of a character, which only its name shows
            if byte := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(byte[1])
            if set(name) <= _byte_alphabet().keys():
                return bytes(map(_byte_alphabet().__getitem__, name))
        return text.encode()


class StopMatch(NamedTuple):
    """Says which stop string ends a reply, and after how many of its tokens."""

    string: str
    length: int


class StopStrings:
    """Finds stop strings in sampled tokens. It keeps no state, so a request may be retracted or repeated at will."""

    def __init__(self, strings: Sequence[str], spelling: Spelling) -> None:
        self._strings, self._spelling = [string.encode() for string in strings], spelling
        self._last_bytes = frozenset(string[-1] for string in self._strings)
        self._longest = max(map(len, self._strings), default=0)

    def find(self, tokens: Sequence[int], start: int = 0) -> StopMatch | None:
        """Returns the first match in a reply's tokens. Those before `start` are known to complete none."""
        for place in range(start, len(tokens)):
            if not self._last_bytes.isdisjoint(self._spelling[tokens[place]]):
                text = self._text_ending_with(tokens, place)
                if ends := [(text.find(string) + len(string), string) for string in self._strings if string in text]:
                    return StopMatch(min(ends)[1].decode(), place + 1)
        return None

    def _text_ending_with(self, tokens: Sequence[int], place: int) -> bytes:
        """Returns the bytes of one token, behind as many earlier ones as a string that ends in it can take."""
        text = self._spelling[tokens[place]]
        wanted = len(text) + self._longest - 1
        while place and len(text) < wanted:
            place -= 1
            text = self._spelling[tokens[place]] + text
        return text


def cut_at_stop(sample: Sample, strings: Sequence[str], spelling: Spelling) -> tuple[Sample, str | None]:
    """Returns a sample without what was sampled after its first stop string, and that string if it has one."""
    if strings and (found := StopStrings(strings, spelling).find(sample.tokens.tolist())):
        return sample.stopped_after(found.length), found.string
    return sample, None


def checked_strings(given: object, name: str) -> tuple[str, ...]:
    """Returns one stop string or a list of them as a tuple, or raises ValueError. `name` is what the user calls it."""
    strings = [given] if isinstance(given, str) else given
    if not isinstance(strings, list | tuple) or not all(isinstance(string, str) for string in strings):
        raise ValueError(f"{name} is a string or a list of strings, not {given!r:.60}")
    if len(strings) > MOST_STRINGS:
        raise ValueError(f"{name} has {len(strings)} strings, and may have {MOST_STRINGS}")
    for string in strings:
        if not string:
            raise ValueError(f"{name} has an empty string, which would end every reply at once")
        if len(string) > MOST_CHARACTERS:
            raise ValueError(f"{name} has a string of {len(string)} characters, and the limit is {MOST_CHARACTERS}")
        if string.encode(errors="replace").decode() != string:
            raise ValueError(f"{name} has {string!a:.60}, which is not valid Unicode")
    return tuple(map(str.__str__, strings))  # a subclass could not be sent


@functools.cache
def _byte_alphabet() -> dict[str, int]:
    """Returns the byte for which each character stands in the names of byte-level BPE's tokens."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {character: byte for byte, character in bytes_to_unicode().items()}
