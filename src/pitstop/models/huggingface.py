"""Opens Hugging Face models, from a folder or the hub."""

import copy
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from pitstop.errors import InputError

_FILES = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
# No worker needs these, but a saved model has them as its source did.
_OTHER_FILES = ["additional_chat_templates/*.jinja", "tokenizer*", "vocab*", "*.py", "README.md", "LICEN?E*", "NOTICE*"]
# Each family has its own name for these settings.
ACTIVE_EXPERTS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
ALL_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")


@dataclass(frozen=True)
class ModelInfo:
    """Holds what the controller needs of a model, which is all but its weights."""

    config: Any  # of its text decoder
    tokenizer: Any
    stop_tokens: list[int]
    wrapper: Any = None  # the config of the whole model, if that has more than a text decoder
    name: str = ""  # its folder, or its name on the hub

    @property
    def image_token(self) -> int | None:
        """Returns the placeholder in whose place the model reads an image, or None if it takes text only."""
        return getattr(self.wrapper, "image_token_id", None)

    @property
    def whole_config(self) -> Any:
        return self.wrapper or self.config

    @property
    def context(self) -> int | None:
        return context_of(self.config)


def context_of(config: Any) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def layer_configs(config: Any) -> list[Any]:
    """Returns each layer's config where they differ, as Gemma 4's do, and otherwise the one that all have."""
    return list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]


def first_count(config: Any, names: Sequence[str]) -> int:
    """Returns the first of these settings that the config has, or 0. Of a value for each layer it takes the largest."""
    value = next(filter(None, (getattr(config, name, None) for name in names)), 0)
    return max(value) if isinstance(value, list) else value


def head_size(layer: Any) -> int:
    """Returns the width of one attention head's queries and keys."""
    heads = first_count(layer, ("num_attention_heads",)) or 1
    return first_count(layer, ("qk_head_dim", "head_dim")) or layer.hidden_size // heads


def in_experts(name: str) -> bool:
    """Tells whether a tensor or a module of this name belongs to an MoE's routed experts."""
    return "experts" in name.split(".")


def has_ambiguous_experts(config: Any) -> bool:
    """Tells whether a model is a Qwen3-VL whose experts have a square matrix.

    Its checkpoints store the experts transposed. Engines always undo that, but transformers goes by the shape.
    """
    text = config.get_text_config()
    return config.model_type == "qwen3_vl_moe" and text.hidden_size / text.moe_intermediate_size in (1, 2)


def check_heads(config: Any, tp: int) -> None:
    """Refuses a `tp` that does not divide the heads. Key-value heads are repeated if they are fewer than the ranks."""
    for layer in layer_configs(config):
        heads = getattr(layer, "num_attention_heads", tp)
        kv_heads = getattr(layer, "num_key_value_heads", None) or heads
        if heads % tp or (kv_heads % tp and tp % kv_heads):
            raise InputError(f"engine.tp = {tp} does not divide {heads} heads and {kv_heads} key-value heads")
        if (recurrent := first_count(layer, ("linear_num_key_heads", "linear_num_heads", "mamba_num_heads"))) % tp:
            raise InputError(f"engine.tp = {tp} does not divide the {recurrent} heads of the model's recurrent layers")


def inspect_model(name: str, tokenizer_name: str | None = None) -> ModelInfo:
    import transformers

    transformers.logging.set_verbosity_error()
    folder = Path(name)
    if folder.is_absolute() and not (folder / "config.json").is_file():
        raise InputError(f"the model folder {name} " + ("has no config.json" if folder.is_dir() else "does not exist"))
    if folder.is_absolute() and not (any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin"))):
        raise InputError(f"the model folder {name} has no weights (*.safetensors)")
    for path in folder.glob("*.safetensors") if folder.is_absolute() else ():
        try:
            safe_open(path, "numpy")
        except (SafetensorError, OSError) as error:
            raise InputError(f"{path} is cut short, or a Git LFS pointer; download it again ({error})") from None
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        what = "cannot be read" if folder.is_absolute() else "is not a folder here, and the hub did not give it"
        raise InputError(f"the model {name} {what}: {gist(error)}") from None
    if type(config) not in auto_class(config)._model_mapping or getattr(config, "is_encoder_decoder", False):
        raise InputError(f"the model {name} ({config.model_type}) is not a causal language model")
    if has_ambiguous_experts(config):
        raise InputError(
            f"the experts of {name} have square matrices, which engines would transpose and transformers would not; "
            "use a Qwen3-VL whose hidden_size is neither its moe_intermediate_size nor twice that"
        )
    tokenizer = _tokenizer_of(name)
    if tokenizer_name:
        own, tokenizer = tokenizer, _tokenizer_of(tokenizer_name)
        _check_same_vocabulary(own, tokenizer, tokenizer_name)
    elif has_tower(config) and "image" not in str(tokenizer.chat_template):  # older models' processors have their own
        own = transformers.utils.cached_file(name, "chat_template.json", _raise_exceptions_for_missing_entries=False)
        with suppress(TypeError, LookupError, ValueError):
            tokenizer.chat_template = json.loads(Path(own).read_bytes())["chat_template"]
    try:
        generation = transformers.GenerationConfig.from_pretrained(name)
    except (OSError, ValueError, TypeError) as error:
        if not isinstance(error, OSError) or (folder / "generation_config.json").exists():
            raise InputError(f"the model {name} has a bad generation_config.json: {gist(error)}") from None
        generation = None

    stop_tokens: set[Any] = set()
    for source in (tokenizer, config.get_text_config(), generation):
        ids = getattr(source, "eos_token_id", None)
        stop_tokens |= set(ids if isinstance(ids, list) else [ids]) - {None}
    text = config.get_text_config()  # an id past its vocabulary is never sampled, and engines refuse it
    sampled = sorted(token for token in stop_tokens if 0 <= token < text.vocab_size)
    return ModelInfo(text, tokenizer, sampled, None if text is config else config, name)


def _tokenizer_of(name: str) -> Any:
    import transformers

    try:
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"the model {name} has no usable tokenizer: {gist(error)}") from None


def _check_same_vocabulary(own: Any, other: Any, name: str) -> None:
    """Refuses a tokenizer that gives the model's words other ids. An instruct version may rename added tokens."""
    theirs, added = other.get_vocab(), own.get_added_vocab()
    if odd := [token for token, index in own.get_vocab().items() if theirs.get(token) != index and token not in added]:
        raise InputError(f"tokenizer = {name} is not the model's: {len(odd):,} tokens differ, such as {min(odd)!r}")


def download_model(name: str) -> str:
    """Returns a local folder with the model's files, so that workers do not each ask the hub."""
    if Path(name).is_dir():
        return name
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        folder = snapshot_download(name, allow_patterns=_FILES, ignore_patterns=["*/*"])
        with suppress(LocalEntryNotFoundError):  # offline, the model is what the cache has of it
            snapshot_download(name, revision=Path(folder).name, allow_patterns=_OTHER_FILES)
    except Exception as error:
        raise InputError(f"cannot download the model {name}: {gist(error)}") from None
    if not any(Path(folder).glob("*.safetensors")):
        raise InputError(f"the model {name} has no safetensors weights; save it to a folder and name that")
    return folder


def weight_files(folder: Path) -> list[Path]:
    """Returns the files that transformers loads the model from. Others may be copies in another format."""
    chosen = json.loads((folder / "config.json").read_bytes()).get("transformers_weights")
    usual = [name + index for name in ("model.safetensors", "pytorch_model.bin") for index in ("", ".index.json")]
    for path in (folder / name for name in ([chosen] if chosen else usual)):
        if path.is_file() and path.suffix == ".json":
            try:
                return sorted({folder / name for name in json.loads(path.read_bytes())["weight_map"].values()})
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise InputError(f"{path} is not an index of tensors: {error!r}") from None
        if path.is_file():
            return [path]
    raise InputError(f"the model folder {folder} has no {chosen or 'model.safetensors, and no index of its parts'}")


def add_tokenizer(tokenizer: Any, folder: Path, replace: bool = False) -> None:
    """Saves the tokenizer beside a trained model. Without `replace`, the source's own files stay if they are there."""
    if replace:
        for pattern in ("*chat_template*.j*", "additional_chat_templates/*", "*_tokens*.json"):  # these would win
            for stale in folder.glob(pattern):
                stale.unlink()
    if replace or not any(
        (folder / name).exists() for name in ("tokenizer.json", *tokenizer.vocab_files_names.values())
    ):
        tokenizer.save_pretrained(folder)


def has_tower(config: Any) -> bool:
    """Says whether a config is that of a wrapper, which has a text model and a tower that encodes images for it."""
    import transformers

    return config.get_text_config() is not config and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def auto_class(config: Any, tower: bool = False) -> Any:
    """Returns the class of transformers that builds a config's model.

    Without `tower`, a wrapper is built as its text model alone where transformers has a class for that, as for Qwen3.5.
    Any other is built whole, and takes text like a causal language model.
    """
    import transformers

    whole = has_tower(config) and (tower or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING)
    return transformers.AutoModelForImageTextToText if whole else transformers.AutoModelForCausalLM


def load_model(folder: str, dtype: str, on_meta: bool = False, tower: bool = False) -> Any:
    """Loads the model into host memory, in eval mode: dropout would make it differ from the policy that sampled.

    `on_meta` checks the names and shapes of the stored tensors as usual, but reads no values, and computes no buffers.
    """
    import transformers

    transformers.logging.disable_progress_bar()
    options = {"device_map": "meta", "use_kernels": False} if on_meta else {}  # no kernel is for that device
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    model, loading = auto_class(config, tower).from_pretrained(
        folder, dtype=dtype, trust_remote_code=False, output_loading_info=True, **options
    )
    if missing := sorted(loading["missing_keys"]):  # transformers would carry on with random values
        raise InputError(f"the weights in {folder} lack {len(missing)} tensors, among them {', '.join(missing[:5])}")
    return model.eval()


def meta_model(config: Any, tower: bool = False) -> Any:
    """Builds a config's model with no memory for its weights."""
    import torch

    with torch.device("meta"):
        return auto_class(config, tower).from_config(copy.deepcopy(config), trust_remote_code=False)


def without_parameters(model: Any, dtype: Any = None) -> Any:
    """Returns a copy with the same buffers and meta parameters. Shared parameters would stay whole after sharding."""
    from torch import nn

    stand_ins = {id(parameter): nn.Parameter(parameter.detach().to("meta", dtype)) for parameter in model.parameters()}
    return copy.deepcopy(model, stand_ins | {id(buffer): buffer for buffer in model.buffers()})


def gist(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
