"""Finds, by trial conversations, how a chat template marks the start and the end of a turn."""

import re
from collections.abc import Callable
from typing import Any

from pitstop.tasks.chat.codec import TAGS
from pitstop.tasks.chat.thinking import THOUGHT_KEYS, ThinkingMarks
from pitstop.tasks.task import Message

Render = Callable[[list[Message], bool], str]  # (messages, whether to ask for a reply) -> text

_SYSTEM, _QUESTION, _THOUGHT, _ANSWER = "Trial system.", "Trial question.", "Trial thought.", "Trial answer."
# gpt-oss, GLM and Gemma end a reply that calls a tool with another token than one that answers.
_AFTER_CALLS = ("<|call|>", "<|observation|>", "<|tool_response>")
_FIRST_MARK = re.compile(r"<[^<>]+>|\[[^\[\]]+\]|\S+")


class TurnMarks:
    """Knows the text and the tokens with which one chat template starts and ends a turn."""

    def __init__(self, tokenizer: Any, thinking: ThinkingMarks, render: Render) -> None:
        self._tokenizer, self._thinking, self._render = tokenizer, thinking, render
        template = str(tokenizer.chat_template)
        self._controls = {
            number: token.content
            for number, token in tokenizer.added_tokens_decoder.items()
            if token.special or (token.content.strip() and token.content in template)
        }
        question = {"role": "user", "content": _QUESTION}
        asked, unasked = self._try_render([question], True), self._try_render([question], False)
        answer = {"role": "assistant", "content": _ANSWER}
        between = self._try_render([question, answer, question], True).partition(_ANSWER)[2].partition(_QUESTION)[0]
        self.end_of_turn, self.stop_tokens = self._endings(question, answer, between)
        self.call_stops = [token for token, text in self._controls.items() if text in _AFTER_CALLS and text in template]
        self._ends = [self._controls[token] for token in self.end_of_turn]

        # The header is what asks the assistant for a reply, such as `<|im_start|>assistant` or `[/INST]`.
        request = asked.removeprefix(unasked) if asked.startswith(unasked) else ""
        words = thinking.before_marks(request.strip() or asked.partition(_QUESTION)[2]).split()
        self._header = re.compile(r"\s*".join(map(re.escape, words)) or "(?!)")

        bos = tokenizer.bos_token or ""
        self._bos = bos if asked.startswith(bos) else ""
        instructed = self._try_render([{"role": "system", "content": _SYSTEM}, question], True)
        before_user = asked.partition(_QUESTION)[0].removeprefix(self._bos)
        before_system = instructed.partition(_SYSTEM)[0].removeprefix(self._bos)
        firsts = [_FIRST_MARK.search(before_user), _FIRST_MARK.search(before_system)]
        # A default system turn may hide the start of a user's turn, which then shows only after a reply.
        later = [mark for mark in _FIRST_MARK.findall(between) if mark in self._controls.values()]
        later = [mark for mark in later if mark not in [*self._ends, bos, *TAGS] and mark in before_user]
        self._starts = tuple({found[0] for found in firsts if found} | set(later[:1]))
        self._bare_system = bool(instructed) and not before_system.strip()  # as DeepSeek's, which has no mark

    def header_end(self, text: str, last: bool = True) -> int | None:
        """Returns where the last header of an assistant's turn ends, or the first."""
        ends = [found.end() for found in self._header.finditer(text)]
        return ends[-1 if last else 0] if ends else None

    def has_marks(self, text: str) -> bool:
        """Tells whether a text has anything with which the template starts a turn."""
        return any(mark in text for mark in self._starts) or bool(self._header.search(text))

    def already_rendered(self, text: str) -> str | None:
        """Returns a prompt that already holds the template, with the one BOS that it needs. Another gives None."""
        start = text.lstrip()
        has_bos = bool(self._bos) and start.startswith(self._bos)
        marked = start.removeprefix(self._bos).lstrip().startswith(self._starts)
        if not (has_bos or marked or (self._bare_system and any(mark in text for mark in self._starts))):
            return None
        at = self.header_end(text)
        if at is not None and not any(mark in text[at:] for mark in [*self._ends, *self._starts]):
            # Text after the header is a prefill only where the start leaves no doubt. Else it may quote a dialogue.
            certain = has_bos or (marked and start.startswith(("<", "[")))
            if certain or not self._thinking.before_marks(text[at:]).strip():
                return text if has_bos else self._bos + text
        if marked and (has_bos or any(end in text for end in self._ends)):
            raise ValueError(
                "it already holds the chat template, but does not end in an open turn of the assistant's; "
                "render it with add_generation_prompt=True, or give its messages instead"
            )
        return None

    def _endings(self, question: Message, answer: Message, between: str) -> tuple[list[int], list[int]]:
        """Returns the tokens that close a reply, and the token at which to stop one, if there is one.

        `between` is what the template writes between a reply and the next question.
        """
        thought = self._try_render([question, answer | dict.fromkeys(THOUGHT_KEYS, _THOUGHT)], False)
        # A token that also ends the thinking, such as gpt-oss's <|end|>, does not end the turn.
        inside = self._controls_in(thought.partition(_THOUGHT)[2].partition(_ANSWER)[0])
        after = self._try_render([question, answer], False).partition(_ANSWER)[2]
        closing = [token for token in self._controls_in(after) if token not in inside][:1]
        following = self._controls_in(between)[:1]
        if closing:  # gpt-oss closes the last reply with one token, and earlier ones with another
            return closing + following, closing
        return [], [token for token in following if token not in inside]  # GLM's reply ends where the next turn starts

    def _controls_in(self, text: str) -> list[int]:
        tokens = self._tokenizer.encode(text, add_special_tokens=False)
        return [token for token in tokens if token in self._controls and self._controls[token] not in TAGS]

    def _try_render(self, messages: list[Message], ask: bool) -> str:
        """Renders a trial, or returns nothing if the template refuses it. It may still take the user's messages."""
        try:
            return self._render(messages, ask)
        except Exception:
            return ""
