"""Tiny model folders that have what real ones have beside a text model: towers, MTP layers, other names, side files."""

import json
import re
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.models import EOS, byte_tokenizer, random_model

SIDE_FILES = {
    "generation_config.json": '{"eos_token_id": [258], "do_sample": false, "top_p": 0.8}',  # transformers won't save it
    "preprocessor_config.json": '{"image_processor_type": "Qwen2VLImageProcessorFast", "patch_size": 16}',
    "video_preprocessor_config.json": '{"video_processor_type": "Qwen3VLVideoProcessor"}',
    "additional_chat_templates/tool_use.jinja": "{{ messages[0].content }}",
    "LICENSE": "Apache-2.0",
}
NOT_SIDE_FILES = ["consolidated.safetensors", "optimizer.pt", "model-q4.gguf", "adapter/adapter_config.json", ".cache"]
_TEXT = {
    "vocab_size": 512,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "initializer_range": 0.05,
    "eos_token_id": EOS,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}
_QWEN = _TEXT | {
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": _ROPE | {"mrope_interleaved": True},
}
_TOWER = {"hidden_size": 64, "intermediate_size": 128}
_QWEN_TOWER = _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 128, "num_position_embeddings": 16}


def qwen3_5(folder):
    text = _QWEN | {"intermediate_size": 256}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=_QWEN_TOWER)
    transformers.Qwen3_5ForConditionalGeneration(config).bfloat16().save_pretrained(folder)
    _edit(folder, lambda tensors: tensors | {"mtp.fc.weight": torch.randn(128, 256).bfloat16()})


def qwen3_5_moe(folder, stacked=True):
    """The decoder's experts are stacked, and the MTP layer's are not."""
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    text = _QWEN | experts | {"shared_expert_intermediate_size": 32}
    config = transformers.Qwen3_5MoeConfig(text_config=text, vision_config=_QWEN_TOWER)
    transformers.Qwen3_5MoeForConditionalGeneration(config).save_pretrained(folder, save_original_format=not stacked)
    _edit(folder, lambda tensors: tensors | {"mtp.layers.0.mlp.experts.0.down_proj.weight": torch.randn(128, 32)})


def unstacked_qwen3_5_moe(folder):
    """Like Qwen3.5's FP8 releases, it has a matrix for each expert."""
    qwen3_5_moe(folder, stacked=False)


def fp8(folder, build=unstacked_qwen3_5_moe, layers=r"language_model.*mlp.*_proj", block=32):
    build(folder)

    def quantised(tensors):
        for name in [name for name in tensors if re.search(layers, name)]:
            tensors[name] = (tensors[name].float() * 100).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = (0.5 + torch.rand([-(-size // block) for size in tensors[name].shape])) / 100
        return tensors

    _edit(folder, quantised)
    _state_quantization(folder, quant_method="fp8", weight_block_size=[block, block])


def mxfp4(folder):
    """Like gpt-oss, it has its experts' weights in blocks of 32 half bytes, and states no dtype."""
    random_model("gpt_oss", intermediate_size=256).bfloat16().save_pretrained(folder)

    def quantised(tensors):
        for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
            experts, inputs, outputs = tensors.pop(name).shape
            tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(119, 123, (experts, outputs, inputs // 32), dtype=torch.uint8)
        return tensors

    _edit(folder, quantised)
    _state_quantization(folder, drop=["dtype"], quant_method="mxfp4")


def _state_quantization(folder, drop=(), **settings):
    config = {key: value for key, value in json.loads((folder / "config.json").read_text()).items() if key not in drop}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def gemma3(folder):
    tower = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    text = _TEXT | {"intermediate_size": 256}
    config = transformers.Gemma3Config(text_config=text, vision_config=tower, mm_tokens_per_image=4)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(folder, max_shard_size="500KB")


def llama4(folder):
    """Its names have a prefix that the text model's lack."""
    tower = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    tower |= dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 64)
    text = _TEXT | {"intermediate_size": 32, "intermediate_size_mlp": 64, "num_local_experts": 2}
    config = transformers.Llama4Config(text_config=text, vision_config=tower)
    transformers.Llama4ForConditionalGeneration(config).save_pretrained(folder)


def gpt2(folder):
    """As on the hub, it has no prefix, holds its masks, and states no dtype."""
    random_model("gpt2").save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    del config["dtype"]
    (folder / "config.json").write_text(json.dumps(config))
    mask = {"h.0.attn.bias": torch.ones(1, 1, 8, 8).tril()}
    _edit(folder, lambda tensors: {name.removeprefix("transformer."): t for name, t in tensors.items()} | mask)


def tied_with_head(folder):
    """Like Qwen3-0.6B, it stores its tied head."""
    random_model("qwen3", tie_word_embeddings=True).save_pretrained(folder)
    _edit(folder, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()})


def gemma3_with_head(folder):
    """It stores its tied head, and neither that nor the embedding has the model's own name."""
    gemma3(folder)
    tensors = {name: tensor.clone() for name, tensor in tensors_in(folder).items()}
    tensors["language_model.lm_head.weight"] = tensors["language_model.model.embed_tokens.weight"].clone()
    for file in folder.glob("model*.safetensors*"):
        file.unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def experts_with_mtp(folder):
    """Like DeepSeek-V3 and GLM-4.5, it has its MTP layer after the last one."""
    random_model("qwen3_moe", num_hidden_layers=3).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    config["torch_dtype"] = config.pop("dtype")
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}))


def pickled(folder):
    model = random_model("llama")
    model.config.dtype = torch.float32
    model.config.save_pretrained(folder)
    rotary = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.rand(8)}
    torch.save(model.state_dict() | rotary, folder / "pytorch_model.bin")


def save_source(folder, build, clutter=False):
    torch.manual_seed(0)
    build(folder := Path(folder))
    byte_tokenizer().save_pretrained(folder)
    for name, content in (SIDE_FILES | dict.fromkeys(NOT_SIDE_FILES if clutter else (), "stale")).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content)
    return str(folder)


def tensors_in(folder):
    if (pickle := Path(folder, "pytorch_model.bin")).exists():
        return torch.load(pickle)
    return {name: t for file in Path(folder).glob("model*.safetensors") for name, t in load_file(file).items()}


def _edit(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors", {"format": "pt"})
