"""Scores episodes with a reward model: a Hugging Face model for sequence classification."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from pitstop.config.schema import Config, RewardModelConfig
from pitstop.errors import RewardError
from pitstop.models.huggingface import context_of, gist
from pitstop.tasks.task import Message

Encoding = dict[str, list[int]]  # one text's `input_ids`, and whatever else the model takes for each token
_NO_LIMIT = 10**9  # a tokenizer that knows of no limit states one above this


@dataclass(frozen=True)
class RewardModelInfo:
    """Holds all that is known of a reward model without its weights."""

    name: str
    settings: RewardModelConfig
    config: Any
    tokenizer: Any
    gpu: int | None  # of the controller's machine
    dtype: torch.dtype
    label: int | None  # whose probability is the reward, if it has several

    @classmethod
    def of(cls, name: str, config: Config, gpus: int) -> Self:
        """Reads and checks the model's config and tokenizer, for a machine with so many GPUs."""
        import transformers

        transformers.logging.set_verbosity_error()
        settings, is_folder = config.reward_model, Path(name).is_absolute()
        if is_folder and not Path(name, "config.json").is_file():
            raise RewardError(f"the reward model {name} is not a folder with a config.json")
        try:
            described = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except Exception as error:
            what = "cannot be read" if is_folder else "is not a folder here, and the hub did not give it"
            raise RewardError(f"the reward model {name} {what}: {gist(error)}") from None
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers makes an empty one of no files
            raise RewardError(f"the reward model {name} has no tokenizer files")
        kinds = described.architectures or []
        if kinds and not any(kind.endswith("ForSequenceClassification") for kind in kinds):
            raise RewardError(
                f"the reward model {name} is a {kinds[0]}, and not a model for sequence classification. To have a "
                "language model grade the replies, serve it and use the reward judge"
            )
        gpu = _gpu_of(config, gpus)
        own = described.dtype if gpu is not None and described.dtype else torch.float32
        dtype = own if settings.dtype == "auto" else getattr(torch, settings.dtype)
        return cls(name, settings, described, tokenizer, gpu, dtype, _label_of(name, described, settings.label))

    @property
    def device(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"

    @property
    def limit(self) -> int:
        """Returns the most tokens that the model can read."""
        limits = context_of(self.config), self.tokenizer.model_max_length, _NO_LIMIT
        return min(int(limit) for limit in limits if limit and limit > 0)

    def __str__(self) -> str:
        text = f"{self.name}, {str(self.dtype).removeprefix('torch.')} on {self.device}"
        if self.label is not None:
            text += f", probability of {self.settings.label}"
        if self.limit < _NO_LIMIT:
            cut = self.settings.truncate
            text += f"; an episode of over {self.limit:,} tokens " + (f"is cut at its {cut}" if cut else "fails")
        return text


class RewardModel:
    """Is a reward function in TRL's form. Making one loads the model."""

    def __init__(self, info: RewardModelInfo) -> None:
        import transformers

        transformers.logging.disable_progress_bar()
        try:
            self._model, loading = transformers.AutoModelForSequenceClassification.from_pretrained(
                info.name, dtype=info.dtype, device_map=info.device, trust_remote_code=False, output_loading_info=True
            )
        except Exception as error:
            raise RewardError(
                f"the reward model {info.name} cannot be loaded on {info.device}: {gist(error)}"
            ) from None
        if missing := sorted(loading["missing_keys"]):  # transformers has filled them with random numbers
            raise RewardError(f"the reward model {info.name} has no weights for {', '.join(missing[:3])}")
        self._info, self._text_config = info, self._model.config.get_text_config()
        self._text_config.use_cache = False
        self._own_pad = getattr(self._text_config, "pad_token_id", None)
        info.tokenizer.truncation_side = "left" if info.settings.truncate == "start" else "right"
        # In a fork, torch has one thread for each operation. So on a CPU, whole passes run side by side.
        self._threads = len(os.sched_getaffinity(0)) if info.gpu is None else 1
        self._pads = self._ignores_padding()

    def __call__(
        self, prompts: list[list[Message]], completions: list[list[Message]], log_extra: Callable[..., None]
    ) -> list[float]:
        info, pairs = self._info, list(zip(prompts, completions, strict=True))
        encodings = [self._encoded(*pair) for pair in pairs]
        too_long = [_length(each) > info.limit for each in encodings]
        if info.settings.truncate:
            log_extra("truncated", too_long)
            for index in (index for index, is_long in enumerate(too_long) if is_long):
                encodings[index] = self._encoded(*pairs[index], truncation=True, max_length=info.limit)
        elif any(too_long):
            raise ValueError(
                f"an episode has {max(map(_length, encodings)):,} tokens, and the model reads up to {info.limit:,}; "
                'lower rollout.max_tokens, or set reward_model.truncate to "start" or "end"'
            )
        logits = self._logits(encodings)
        if info.label is None:
            return logits[:, 0].tolist()
        apart = info.config.problem_type == "multi_label_classification"
        return (logits.sigmoid() if apart else logits.softmax(-1))[:, info.label].tolist()

    def _encoded(self, prompt: list[Message], completion: list[Message], **cut: Any) -> Encoding:
        """Uses the model's chat template. Without one, an encoder gets a pair of texts, and a decoder one text."""
        tokenizer = self._info.tokenizer
        if tokenizer.chat_template:
            texts = [tokenizer.apply_chat_template(prompt + completion, tokenize=False)]
        elif tokenizer.sep_token:
            texts = [_text_of(prompt), _text_of(completion)]
        else:
            texts = [_text_of(prompt) + _text_of(completion)]
        special = not tokenizer.chat_template  # a template writes its own
        return dict(tokenizer(*texts, add_special_tokens=special, return_attention_mask=True, **cut))

    def _logits(self, encodings: Sequence[Encoding]) -> torch.Tensor:
        """Returns a row for each text. Texts of like length share a pass."""
        self._choose_pad(encodings)
        lengths = list(map(_length, encodings))
        tokens = min(self._info.settings.batch_tokens, math.ceil(sum(lengths) / self._threads))
        passes = list(_passes(lengths, tokens, self._pads))
        logits = torch.empty(len(encodings), self._info.config.num_labels)
        try:
            with ThreadPoolExecutor(self._threads) as threads:
                found = threads.map(self._forward, ([encodings[index] for index in each] for each in passes))
                for each, rows in zip(passes, found, strict=True):
                    logits[each] = rows
        finally:
            torch.cuda.empty_cache()  # or what it keeps of passes of every shape would outgrow the memory plan
        return logits

    def _choose_pad(self, encodings: Sequence[Encoding]) -> None:
        """Gives a model without a pad token one that ends no text. A decoder scores the last token that is no pad."""
        if self._own_pad is None:
            last = {each["input_ids"][-1] for each in encodings}
            self._text_config.pad_token_id = min(set(range(len(last) + 1)) - last)

    @torch.inference_mode()
    def _forward(self, encodings: Sequence[Encoding], extra_pads: int = 0) -> torch.Tensor:
        width, inputs = max(map(_length, encodings)) + extra_pads, {}
        for name in encodings[0]:
            pad = self._text_config.pad_token_id if name == "input_ids" else 0
            rows = [each[name] + [pad] * (width - _length(each)) for each in encodings]
            inputs[name] = torch.tensor(rows, device=self._info.device)
        return self._model(**inputs).logits.float().cpu()

    def _ignores_padding(self) -> bool:
        """Finds out whether padding leaves a score as it is. A few families, such as XLNet, read the last position."""
        texts = [self._encoded([{"role": "user", "content": "Hi."}], [{"role": "assistant", "content": "Hello."}])]
        self._choose_pad(texts)
        rounding = 1e-4 if self._info.dtype == torch.float32 else 0.05
        return torch.allclose(self._forward(texts), self._forward(texts, extra_pads=3), rounding, rounding)


def _passes(lengths: Sequence[int], tokens: int, pads: bool) -> Iterator[list[int]]:
    """Yields the indices of the texts in each pass, longest first. With its padding, a pass has at most `tokens`."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        width = lengths[batch[0]] if batch else 0
        if batch and ((len(batch) + 1) * width > tokens or (lengths[index] < width and not pads)):
            yield batch
            batch = []
        batch.append(index)
    yield batch


def _text_of(messages: list[Message]) -> str:
    return "\n\n".join(message["content"] for message in messages if message.get("content"))


def _length(encoding: Encoding) -> int:
    return len(encoding["input_ids"])


def _gpu_of(config: Config, gpus: int) -> int | None:
    """Returns the model's GPU. The last is the default, because a run takes them from the first."""
    device = config.reward_model.device
    if device == "cpu" or (device == "auto" and (config.device == "cpu" or not gpus)):
        return None
    gpu = int(device.partition(":")[2] or gpus - 1)
    if not 0 <= gpu < gpus:
        raise RewardError(f"reward_model.device is {device}, and the controller's machine has {gpus} GPUs")
    return gpu


def _label_of(name: str, config: Any, label: str | None) -> int | None:
    if config.num_labels == 1:
        return None
    indices = {text: index for index, text in config.id2label.items()}
    if label not in indices:
        raise RewardError(f"the reward model {name} has several labels; set reward_model.label to one of {[*indices]}")
    return indices[label]
