"""Real chat templates, from the installed `trl`, on a tokenizer of bytes in which their marks are special tokens."""

import functools
import importlib.util
import re
from pathlib import Path

from tests.support.episodes import model_with
from tests.support.models import byte_tokenizer

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
ONLY_TAKE_PARTS = ["idefics3", "llava_next", "smolvlm"]  # they show nothing of a message whose content is a string
FAMILIES = sorted({path.stem for path in FOLDER.glob("*.jinja") if "training" not in path.stem} - {*ONLY_TAKE_PARTS})
_MARKS = re.compile(r"<[|｜][^<>\s]+>|<\w+\|>|</?think>|</?tool_call>|<\w+_of_turn>")  # noqa: RUF001 - DeepSeek's bar


def model_of(chat_template, special=()):
    """Its config lists only <end> as EOS."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<bos>"})
    tokenizer.add_tokens(sorted({*_MARKS.findall(chat_template or ""), *special}), special_tokens=True)
    return model_with(chat_template, tokenizer, context=16384)


@functools.cache
def family(name):
    return model_of((FOLDER / f"{name}.jinja").read_text())


def tokens_of(model, text):
    return model.tokenizer.encode(text, add_special_tokens=False)
