"""Compares a server's tokenizer and chat template with a checkpoint's, by what the server makes of texts and chats."""

import itertools
from collections.abc import Sequence
from typing import Any

from pitstop.diagnosis.findings import Finding, Outcome
from pitstop.diagnosis.openai_server import OpenAIServer
from pitstop.errors import UnreachableError, WorkerError

_BATCH = 1024  # token ids in one request
_TEXTS = [
    "Hello, world! It's 12345.678 o'clock.",
    "  two spaces,\ta tab,\n\ntwo newlines \r\nand a space at the end ",
    "def f(x):\n    return x ** 2  # SQUARE",
    "naïve café, cafe\u0301, Straße, привет, 你好世界, こんにちは, مرحبا, \ufb01, 🙂",
]
_QUESTION = {"role": "user", "content": "What is 17 times 3? Think it through, and then give the number alone."}
CHATS = [
    [_QUESTION],
    [{"role": "system", "content": "You are a careful assistant."}, _QUESTION],
    [_QUESTION, {"role": "assistant", "content": "It is 51."}, {"role": "user", "content": " And 17 times 4?\n"}],
]


async def check_tokenizer(server: OpenAIServer, tokenizer: Any, vocabulary: int) -> Finding:
    """Has the server decode every token id, and encode all that text again, which tries the merges."""
    ids = sorted(index for index in tokenizer.get_vocab().values() if index < vocabulary)
    batches = [ids[start : start + _BATCH] for start in range(0, len(ids), _BATCH)]
    for batch in batches:
        if await server.decode(batch) != tokenizer.decode(batch):
            return Finding("tokenizer", Outcome.DIFFERS, await _other_decoding(server, tokenizer, batch))
    for text, special in [*itertools.product(_TEXTS, (False, True)), *((tokenizer.decode(b), False) for b in batches)]:
        ours, theirs = tokenizer.encode(text, add_special_tokens=special), await server.encode(text, special)
        if ours != theirs:
            start = _shared(ours, theirs)
            ours, theirs = ours[start : start + 4], theirs[start : start + 4]
            what = "it adds other special tokens to a text" if special else "it splits text otherwise"
            words = f"{theirs} on the server, where the checkpoint's has {ours} {tokenizer.convert_ids_to_tokens(ours)}"
            return Finding("tokenizer", Outcome.DIFFERS, f"{what}: {words}")
    return Finding("tokenizer", Outcome.SAME, f"all {len(ids):,} token ids decode alike, and their text encodes alike")


async def _other_decoding(server: OpenAIServer, tokenizer: Any, ids: list[int]) -> str:
    while len(ids) > 1:
        halves = ids[: len(ids) // 2], ids[len(ids) // 2 :]
        if not (wrong := [half for half in halves if await server.decode(half) != tokenizer.decode(half)]):
            break
        ids = wrong[0]
    theirs, ours = await server.decode(ids), tokenizer.decode(ids)
    which = f"token {ids[0]} is" if len(ids) == 1 else f"tokens {ids[0]} to {ids[-1]} are"
    return f"{which} {_contrast(theirs, ours)}"


async def check_template(server: OpenAIServer, tokenizer: Any, source: str | None) -> Finding:
    """Has the server render a few chats. `source` is its template's text, if it shows that."""
    if not tokenizer.chat_template:
        return Finding("template", Outcome.ABSENT, "the checkpoint has no chat template")
    rendered = [(chat, text) for chat in CHATS if (text := render(tokenizer, chat)) is not None]
    for chat, ours in rendered:
        roles = ", ".join(message["role"] for message in chat)
        expected = await server.encode(ours, special_tokens=False)  # with its own tokenizer, which is judged apart
        try:
            tokens = await server.encode_chat(chat)
        except UnreachableError:
            raise
        except WorkerError as error:
            outcome = Outcome.DIFFERS if "template" in str(error) else Outcome.UNKNOWN
            return Finding("template", outcome, f"the server does not render a chat ({roles}): {error}")
        if tokens != expected:
            contrast = _contrast(await server.decode(tokens), await server.decode(expected))
            return Finding("template", Outcome.DIFFERS, f"a chat ({roles}) becomes {contrast}")
    if source is None or not isinstance(tokenizer.chat_template, str):
        text = f"{len(rendered)} chats render alike. Tool calls were not tried, and the template's text is not shown"
        return Finding("template", Outcome.SAME if rendered else Outcome.UNKNOWN, text)
    if (theirs := source.strip()) != (ours := tokenizer.chat_template.strip()):
        text = f"{len(rendered)} plain chats render alike, but the template's text has {_contrast(theirs, ours)}"
        return Finding("template", Outcome.DIFFERS, text)
    return Finding("template", Outcome.SAME, f"it has the same text, and {len(rendered)} chats render alike")


def render(tokenizer: Any, chat: list[dict[str, str]]) -> str | None:
    """Returns the prompt for a chat, or None if there is no template or it refuses the chat."""
    try:
        return tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    except Exception:  # a template may raise anything
        return None


def _contrast(theirs: str, ours: str) -> str:
    """Quotes both texts from shortly before they part."""
    start = max(0, _shared(theirs, ours) - 20)
    theirs, ours = (
        ("..." if start else "") + repr(text[start : start + 70]) + ("..." if text[start + 70 :] else "")
        for text in (theirs, ours)
    )
    return f"{theirs} on the server, and {ours} in the checkpoint"


def _shared(one: Sequence[Any], other: Sequence[Any]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))
