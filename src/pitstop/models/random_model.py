"""Writes a tiny random model that can stand in for a real one. It never reads or downloads the real weights."""

import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from pitstop.errors import InputError
from pitstop.models.huggingface import auto_class, head_size, layer_configs
from pitstop.models.shrink import shrunk_config
from pitstop.refit.layout.blocks import BLOCK
from pitstop.refit.model.huggingface import published_conversions

# These say how text becomes tokens and when a reply ends. Engines want a vision model's processor even for text.
_SIDE_FILES = ["tokenizer*", "vocab*", "merges.txt", "*_tokens*.json", "*.model", "*.tiktoken", "tekken.json"]
_SIDE_FILES += ["chat_template.*", "additional_chat_templates/*", "generation_config.json", "*processor_config.json"]


def write_random_model(
    name: str, folder: Path, ways: int, dtype: str, seed: int, quantization: str | None = None
) -> str:
    """Writes a Hugging Face folder with the architecture and the tokenizer of `name`, and describes it in a line.

    For an engine with a `quantization`, each rank gets enough heads to fill whole blocks.
    """
    import transformers

    transformers.logging.disable_progress_bar()
    real = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if quantization:
        ways *= BLOCK // math.gcd(BLOCK, *map(head_size, layer_configs(real.get_text_config())))
    config = shrunk_config(real, ways)
    vars(config).pop("transformers_weights", None)
    with _on_one_thread(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = auto_class(config, tower=True).from_config(config, dtype=getattr(torch, dtype), trust_remote_code=False)
        save_as_published(model, folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    source = _side_files_of(name)
    for path in {path for pattern in _SIDE_FILES for path in source.glob(pattern) if path.is_file()}:
        (folder / path.relative_to(source)).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / path.relative_to(source))

    text = config.get_text_config()
    line = f"{model.num_parameters() / 1e6:,.1f}M random parameters in {text.num_hidden_layers} layers"
    line += f" of width {text.hidden_size}"
    return f"{line}, not quantised" if getattr(real, "quantization_config", None) else line


def save_as_published(model: Any, folder: Path) -> None:
    """Saves a model that was built from a config under the names that its family has on the hub.

    Left to itself, transformers would drop the prefix of a tower's names, without which SGLang cannot load Gemma 3.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping

    if model.config.get_text_config() is not model.config:
        conversions = get_model_conversion_mapping(model, add_legacy=False)
        # A text model's own prefix is for loading it without its wrapper.
        model._weight_conversions = [
            each for each in conversions if getattr(each, "prefix_to_remove", "vision_model") == "vision_model"
        ]
    if published := published_conversions(model):
        model._weight_conversions = published
    model.save_pretrained(folder)


def _side_files_of(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=_SIDE_FILES))
    except Exception as error:
        raise InputError(f"cannot download the tokenizer of {name}: {error}") from None


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """Keeps OpenMP from starting its threads here. A later fork that used torch, as a reward may, would hang."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
