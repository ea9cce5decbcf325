"""Finds a model's thinking, however its family marks it, and rewrites it as `<think>...</think>answer`."""

import re
from collections.abc import Callable, Collection

OPEN, CLOSE = "<think>", "</think>"
THOUGHT_KEYS = ("reasoning_content", "thinking")  # of a message, under which templates look for its thinking
GAP = "\ufdd2"  # stands where a special token was dropped; Unicode sets it aside for a program's own use

# Most families put the thinking between two marks. A pair applies to a model whose vocabulary or template has its end.
_PAIRS = [
    ("[THINK]", "[/THINK]"),  # Mistral
    ("<|channel>thought", "<channel|>"),  # Gemma
    ("<seed:think>", "</seed:think>"),
    ("◁think▷", "◁/think▷"),  # Kimi
    ("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
    ("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    ("<|plamo:begin_think:plamo|>", "<|plamo:end_think:plamo|>"),
    ("<thought>", "</thought>"),  # EXAONE
    ("Here is my thought process:", "Here is my response:"),  # Granite 3.2
]
_NAMED_END = re.compile(r"</[^<>\s]*think[^<>\s]*>")  # a token such as </mm:think> or </ifm|think_fast>

CHANNEL_HEADER = (
    r"(?:<\|end\|>|<\|eom\|>)?(?:<\|start\|>assistant)?(?: ?to=[^\s<]{1,200})?"
    r"(?:<\|channel\|>[^<]*)?(?:<\|constrain\|>[^<]*)?<\|message\|>"
)

# The others write a reply in channels, each under a header. Here are a token that only such a family has, its headers,
# and what marks a header as one of thinking.
_CHANNELS = [
    (
        "<|message|>",  # gpt-oss and Muse
        CHANNEL_HEADER,
        r"<\|channel\|>analysis|to=self\b|\A(?!.*to=).*<\|channel\|>commentary",
    ),
    ("<|content_thinking|>", r"<\|content_(?:thinking|text|invoke_tool_\w+)\|>", "thinking"),  # Inkling
    ("<|close|>", r"<\|(?:open|close)\|>(?:think|response|message)<\|sep\|>", r"open\|>think"),  # Kimi K3
]
_RECIPIENT = re.compile(r"to=(?!user\b)[^\s<]+")
_GLUE = re.compile(rf"(?<=[^\s{GAP}]){GAP}+(?=[^\s{GAP}])")


class ThinkingMarks:
    """Knows the marks of one model, from its added tokens and the source of its chat template."""

    def __init__(self, tokens: Collection[str], template: str) -> None:
        pairs = [(OPEN, CLOSE), *(pair for pair in _PAIRS if pair[1] in tokens or pair[1] in template)]
        pairs += [(token.replace("/", "", 1), token) for token in tokens if _NAMED_END.fullmatch(token)]
        self._opens, self._closes = {start for start, _ in pairs}, {end for _, end in pairs}
        marks = [re.escape(mark) for mark in sorted(self._opens | self._closes)]
        self._thinking_header: re.Pattern[str] | None = None
        for sign, header, thinking in _CHANNELS:
            if sign in tokens or sign in template:
                marks.append(header)
                self._thinking_header = re.compile(thinking)
                break
        self._marks = re.compile(f"({'|'.join(marks)})")

    def before_marks(self, text: str) -> str:
        """Returns the text up to its first mark, or all of it."""
        return self._marks.split(text, maxsplit=1)[0]

    def unclosed(self, reply: str) -> str:
        """Returns the thinking that the start of a reply leaves open, from its mark on, or else nothing."""
        marks = list(self._marks.finditer(reply))
        return reply[marks[-1].start() :] if marks and self._opens_thinking(marks[-1][0]) else ""

    def unclosed_mark(self, reply: str) -> str:
        """Returns only the mark of the thinking that `unclosed` finds."""
        found = self._marks.match(self.unclosed(reply))
        return found[0] if found else ""

    def just_opened(self, prompt: str) -> str:
        """Returns the opening mark with which a prompt ends, and any white space after it, or else nothing."""
        opened = self.unclosed(prompt[-200:])
        return "" if self._marks.sub("", opened).strip() else opened

    def split(self, reply: str) -> tuple[str, str]:
        """Splits a reply after its last closing mark. The first part is empty if it has none."""
        end = max((reply.rfind(mark) + len(mark) for mark in self._closes if mark in reply), default=0)
        return reply[:end], reply[end:]

    def first_thought_end(self, reply: str) -> int:
        """Returns where the thinking with which a reply starts is first closed, or 0 if it starts with none."""
        if not reply.lstrip().startswith(tuple(self._opens)):
            return 0
        return min((reply.find(mark) + len(mark) for mark in self._closes if mark in reply), default=0)

    def apart(self, reply: str) -> tuple[str, str] | None:
        """Returns the thinking between the two marks with which a reply starts, and the rest. Another gives None."""
        thought, rest = self.split(reply)
        if not thought.lstrip().startswith(tuple(self._opens)):
            return None
        return self._marks.sub("", thought).strip(), rest.lstrip("\n")

    def between_marks(self, change: Callable[[str], str], reply: str) -> str:
        """Changes the text of a reply, and leaves its marks as they are."""
        return "".join(piece if at % 2 else change(piece) for at, piece in enumerate(self._marks.split(reply)))

    def channels(self, reply: str) -> tuple[str, str] | None:
        """Returns the thinking and the answer of a reply in channels, without headers. Another reply gives None."""
        pieces = self._marks.split(reply)
        if all(mark in self._opens or mark in self._closes for mark in pieces[1::2]):
            return None
        thought, answer, thinking = "", pieces[0], False
        for mark, piece in zip(pieces[1::2], pieces[2::2], strict=True):
            if mark in self._opens or mark in self._closes:
                piece = mark + piece
            else:
                thinking = self._opens_thinking(mark)
            if thinking:
                thought += piece
            else:
                answer += piece
        return thought, answer

    def rewritten(self, text: str, begun: str = "", dropped: Collection[str] = ()) -> str:
        """Returns a reply with `<think>` and `</think>` as its marks, and without the special tokens in `dropped`.

        `begun` is the start of the reply that the prompt held. If that left the thinking open, the result starts
        with `<think>`.
        """
        opened = self.unclosed(begun)
        thinking = bool(opened)
        first, *rest = self._marks.split(text)
        parts = [OPEN + _leading_space(self._marks.sub("", opened)) if opened else "", _without(dropped, first)]
        for mark, piece in zip(rest[::2], rest[1::2], strict=True):
            opens = self._opens_thinking(mark)
            if mark in self._opens or mark in self._closes or opens != thinking:
                parts.append(OPEN if opens else CLOSE)
            elif piece and next(filter(None, reversed(parts)), OPEN) not in (OPEN, CLOSE):  # two channels of one kind
                parts.append("\n")
            if not opens and (recipient := _RECIPIENT.search(mark)):  # the name of the tool that is called
                parts.append(recipient[0] + "\n")
            parts.append(_without(dropped, piece))
            thinking = opens
        reply = "".join(parts)
        return reply.lstrip() if reply.lstrip().startswith(OPEN) else reply  # GLM starts with a line break

    def _opens_thinking(self, mark: str) -> bool:
        if mark in self._opens or mark in self._closes:
            return mark in self._opens
        return bool(self._thinking_header and self._thinking_header.search(mark))


def thought_and_answer(reply: str) -> tuple[str, str]:
    """Splits a rewritten reply into its thinking and the rest. Thinking that is never closed runs to the end."""
    if not reply.startswith(OPEN):
        return "", reply
    thought, closed, answer = reply.rpartition(CLOSE)
    if not closed:
        thought, answer = answer, ""
    return thought.replace(OPEN, "").replace(CLOSE, "\n").strip(), answer.lstrip()


def _without(dropped: Collection[str], text: str) -> str:
    """Removes special tokens, and leaves a line break wherever two words would otherwise become one.

    A space would not do: `12 345` is a way to write 12345.
    """
    for token in dropped:
        text = text.replace(token, GAP)
    return _GLUE.sub("\n", text).replace(GAP, "")


def _leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]
