"""Takes the images of a conversation through its chat template, and gives them their tokens.

The template gets each image as a part of its message, and writes one token for it. In the text of a prompt, an anchor
with the image's name takes that token's place, so the text tells images apart. Only when the text is tokenised does an
anchor become what the model's processor writes for an image of that size.
"""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pitstop.errors import InputError
from pitstop.images import IMAGE_MARK, NAME_DIGITS, Image
from pitstop.models.huggingface import ModelInfo, gist
from pitstop.models.image_processor import image_text, load_processor, placeholder_count
from pitstop.tasks.chat.thinking import THOUGHT_KEYS
from pitstop.tasks.image_file import MAX_IMAGES, ImageFile, ImageFiles, Size, scaled_size
from pitstop.tasks.task import Message, Task

# Unicode sets these two aside for a program's own use. `codec` and `thinking` use others.
_ANCHOR = "\ufdd4"  # before an image's name
_SPELLED = "\ufdd3"  # stands for the template's token for an image where a message only spells it
ANCHORS = re.compile(f"{_ANCHOR}([0-9a-f]{{{NAME_DIGITS}}})")
_TEXTS = ("content", *THOUGHT_KEYS)


class _Expansion(NamedTuple):
    """Holds what the processor writes for an image: its tokens from the first placeholder to the last, amid text."""

    before: str
    tokens: list[int]
    after: str


class ImageTokens:
    """Knows how one model reads images. Its processor is loaded when the first one comes."""

    def __init__(self, model: ModelInfo, enabled: bool = False, max_pixels: int | None = None) -> None:
        """The arguments are the settings `data.images` and `data.max_image_pixels`."""
        self._model, self._max_pixels = model, max_pixels
        self.enabled = enabled and model.image_token is not None
        self._alike: dict[Any, Size] = {}
        self._expansion = functools.lru_cache(maxsize=1024)(self._expanded)

    def anchored(self, message: Message, files: ImageFiles, where: str) -> Message:
        """Returns a message with anchors for its marks of these images. Any other mark stays text."""
        if not files or message["role"] == "assistant" or not (content := message.get("content")):
            return message
        content = IMAGE_MARK.sub(lambda mark: _ANCHOR + mark[1] if mark[1] in files else mark[0], content)
        if self._model.image_token is None and _ANCHOR in content:
            raise InputError(f"{where} has an image, but the model takes text only; use a vision-language model")
        if not self.enabled and _ANCHOR in content:
            raise InputError(f"{where} has an image, but the run is set up for text only; set data.images = true")
        return message | {"content": content}

    def check_unspelled(self, messages: Sequence[Message]) -> None:
        """Refuses a first prompt that spells the model's own tokens for an image, since its text is not escaped."""
        for token in (load_processor(self._model.name).image_token, self._placeholder):
            if any(token in (message.get("content") or "") for message in messages):
                raise ValueError(f"it has images, and also spells {token}, the model's token for one; remove that")

    def templated(self, messages: Sequence[Message], apply: Callable[[list[Message]], str]) -> str:
        """Applies the chat template, and returns its text with an anchor for each image."""
        if not (self.enabled and any(_ANCHOR in (message.get("content") or "") for message in messages)):
            return apply(list(messages))
        token, names = load_processor(self._model.name).image_token, list[str]()
        first, *rest = apply([_with_parts(message, token, names) for message in messages]).split(token)
        if len(names) > MAX_IMAGES:
            raise ValueError(f"it has {len(names):,} images, and the limit is {MAX_IMAGES}")
        if len(rest) != len(names):
            raise ValueError(
                f"the model's chat template writes {token} {len(rest)} times for {len(names)} images, so the model "
                "would not see each once; put every image in a user message"
            )
        text = first + "".join(_ANCHOR + name + after for name, after in zip(names, rest, strict=True))
        return text.replace(_SPELLED, token)

    def encode(self, text: str, files: ImageFiles, encode: Callable[[str], list[int]]) -> tuple[list[int], list[Image]]:
        """Tokenises a text with `encode`, and returns its tokens and its images with their places among them.

        The text is tokenised as a whole, with one placeholder for each image, so its pieces join as in the processor.
        """
        if not (files and _ANCHOR in text):
            return encode(text), []
        pieces, loaded, seen = ANCHORS.split(text), {}, 0  # `seen` counts placeholders, which a policy may sample too
        for at in range(1, len(pieces), 2):
            seen += pieces[at - 1].count(self._placeholder)
            if file := files.get(pieces[at]):
                image, size = file.for_model(self._max_pixels)
                before, own, after = self._expansion_of(file, size)
                pieces[at], loaded[seen], seen = before + self._placeholder + after, (image, own), seen + 1
        short = encode("".join(pieces))
        places = [at for at, token in enumerate(short) if token == self._model.image_token]
        tokens, images, done = list[int](), [], 0
        for number, (image, own) in loaded.items():
            tokens += short[done : places[number]]
            images.append(image.at(len(tokens), len(tokens) + len(own)))
            tokens += own
            done = places[number] + 1
        return tokens + short[done:], images

    def folded(self, text: str) -> str:
        """Returns a prompt's text for the user to read, with a count in place of each run of placeholders."""
        if not self.enabled:
            return text
        token = self._placeholder
        return re.sub(f"({re.escape(token)}){{2,}}", lambda run: f"[{len(run[0]) // len(token):,} x {token}]", text)

    def unread(self, task: Task) -> Task:
        """Returns a task whose prompt has as many tokens, and is quick to render because no image is read for it."""
        files: ImageFiles = {name: _Unread(file, self._alike_size(file)) for name, file in task.images.items()}
        return replace(task, images=files) if files and self.enabled else task

    def most_tokens(self, task: Task) -> int:
        """Returns a bound on the tokens that a task's images add to its text."""
        marks = IMAGE_MARK.findall(repr((task.prompt, task.answer))) if task.images and self.enabled else []
        files = [task.images[name] for name in marks if name in task.images]
        expansions = (self._expansion_of(file, self._alike_size(file)) for file in files)
        return sum(len(before) + len(tokens) + len(after) for before, tokens, after in expansions)

    def _alike_size(self, file: ImageFile) -> Size:
        """Returns the first size that took as many tokens as this image does, so that few sizes are processed."""
        size = scaled_size(file.size, self._max_pixels)
        try:
            count = placeholder_count(self._model.name, size)
        except ValueError:  # processing it will say why
            return size
        return self._alike.setdefault((count, size[0] > size[1]), size) if count else size

    def _expansion_of(self, file: ImageFile, size: Size) -> _Expansion:
        try:
            return self._expansion(size)
        except (ValueError, ZeroDivisionError) as error:
            raise InputError(
                f"{file.where} has {size[0]} x {size[1]} pixels, which the model's processor refuses: {gist(error)}"
            ) from None

    def _expanded(self, size: Size) -> _Expansion:
        text, placeholder = image_text(self._model.name, size), self._placeholder
        start, stop = text.index(placeholder), text.rindex(placeholder) + len(placeholder)
        tokens = self._model.tokenizer.encode(text[start:stop], add_special_tokens=False)
        return _Expansion(text[:start], tokens, text[stop:])

    @functools.cached_property
    def _placeholder(self) -> str:
        return self._model.tokenizer.convert_ids_to_tokens(self._model.image_token)


class _Unread(ImageFile):
    """Stands for an image while prompts are measured."""

    def __init__(self, file: ImageFile, size: Size) -> None:
        self.where, self.name, self.size = file.where, file.name, size

    def for_model(self, max_pixels: int | None) -> tuple[Image, Size]:
        return Image(b"", self.name), self.size


def in_parts(message: Message) -> Message:
    """Returns a message whose content is a list of parts."""
    content = message.get("content") or ""
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _with_parts(message: Message, token: str, names: list[str]) -> Message:
    """Returns a message whose content is a list of parts if it has images, and adds their names to `names`."""
    message = message | {key: message[key].replace(token, _SPELLED) for key in _TEXTS if message.get(key)}
    if message["role"] == "assistant" or len(pieces := ANCHORS.split(message.get("content") or "")) == 1:
        return message
    names += pieces[1::2]
    parts = [{"type": "image"} if at % 2 else {"type": "text", "text": text} for at, text in enumerate(pieces) if text]
    return message | {"content": parts}
