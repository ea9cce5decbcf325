"""Turns sampled tokens into the text that rewards and environments read."""

from typing import Any

from pitstop.protocols import Sample
from pitstop.tasks.chat.thinking import CLOSE, GAP, OPEN, Thinking

TAGS = (OPEN, CLOSE, "<answer>", "</answer>")  # rewards look for these, so they stay even where they are special tokens
_BREAK = "\ufdd0"  # keeps text that only spells a special token from being taken for it


class Completions:
    def __init__(self, tokenizer: Any, thinking: Thinking) -> None:
        self._tokenizer, self._thinking = tokenizer, thinking
        special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        spelled = {number: tokenizer.decode([number]) for number in special | set(tokenizer.all_special_ids)}
        self._special = {number: text for number, text in spelled.items() if text and text not in TAGS}
        self._known = set(tokenizer.get_vocab().values())  # a model's padded vocabulary has more, which spell nothing

    def text(self, sample: Sample, begun: str = "") -> str:
        """Returns a sample's text. `begun` is the start of the reply that the prompt held."""
        tokens = sample.tokens[:-1] if sample.stopped else sample.tokens
        cuts = [at for at, token in enumerate(tokens) if token in self._special or token not in self._known]
        dropped = sorted({self._special[tokens[at]] for at in cuts if tokens[at] in self._special}, key=len)[::-1]
        pieces = []
        for start, end in zip([0, *(at + 1 for at in cuts)], [*cuts, len(tokens)], strict=True):
            piece = self._decode(tokens[start:end], first=start == 0)
            for token in dropped:
                piece = piece.replace(token, token[0] + _BREAK + token[1:])
            pieces += [piece, self._special.get(tokens[end], GAP) if end < len(tokens) else ""]
        return self._thinking.rewritten("".join(pieces), begun, dropped).replace(_BREAK, "")

    def _decode(self, tokens: list[int], first: bool) -> str:
        """Decodes later pieces behind a special token, as SentencePiece drops the space with which a text starts."""
        if first or not self._special:
            return self._tokenizer.decode(tokens)
        number, spelled = next(iter(self._special.items()))
        return self._tokenizer.decode([number, *tokens]).removeprefix(spelled)
