import json

import pytest
import torch
import transformers

from pitstop.errors import InputError
from pitstop.models.huggingface import inspect_model, load_model
from pitstop.models.random_model import write_random_model
from pitstop.models.storage import stored_tensors
from tests.support.models import EOS, TEMPLATE, byte_tokenizer, save_model


def without_weights(folder, family, **settings):
    """A real model's folder, whose weights cannot be read."""
    transformers.AutoConfig.for_model(family, **settings).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, EOS]}))
    (folder / "model.safetensors.index.json").write_text("not an index")
    (folder / "model-00001-of-00001.safetensors").write_text("not weights")
    return str(folder)


def test_it_has_the_real_tokenizer_and_stop_tokens_and_follows_its_seed(tmp_path):
    real = without_weights(tmp_path / "real", "qwen3", vocab_size=300, quantization_config={"quant_method": "fp8"})
    lines = [write_random_model(real, tmp_path / name, 1, "bfloat16", seed) for seed, name in enumerate("ab")]
    write_random_model(real, tmp_path / "again", 1, "bfloat16", 0)

    assert lines[0] == "1.1M random parameters in 2 layers of width 256, not quantised"
    model = inspect_model(str(tmp_path / "a"))
    assert (model.stop_tokens, model.tokenizer.chat_template) == ([7, EOS], TEMPLATE)
    first, other, again = (stored_tensors(tmp_path / name)["lm_head.weight"] for name in ("a", "b", "again"))
    assert first.dtype == torch.bfloat16 and torch.equal(first, again) and not torch.equal(first, other)


def test_a_model_with_a_vision_tower_keeps_the_class_and_the_files_that_engines_go_by(tmp_path):
    name, tower = "Qwen3_5ForConditionalGeneration", {"hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    settings = {"architectures": [name], "text_config": {"vocab_size": 300}, "vision_config": tower}
    real = without_weights(tmp_path / "real", "qwen3_5", **settings)
    (tmp_path / "real/preprocessor_config.json").write_text("{}")
    write_random_model(real, tiny := tmp_path / "tiny", 1, "float32", 0)

    assert json.loads((tiny / "config.json").read_text())["architectures"] == [name]
    assert (tiny / "preprocessor_config.json").exists() and any("visual" in key for key in stored_tensors(tiny))
    assert load_model(str(tiny), "float32")(torch.tensor([[1, 2]])).logits.isfinite().all()


@pytest.mark.parametrize("ways", [1, 2])  # down_proj would be square, and then gate_up_proj
def test_transformers_reads_qwen3_vls_experts_as_engines_do(tmp_path, ways):
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    real = without_weights(tmp_path / "real", "qwen3_vl_moe", text_config={"vocab_size": 300}, vision_config=tower)
    write_random_model(real, tiny := tmp_path / "tiny", ways, "bfloat16", 0)
    inspect_model(str(tiny))
    model, stored = load_model(str(tiny), "bfloat16"), stored_tensors(tiny)
    for weight in ("gate_up_proj", "down_proj"):
        name = f"model.language_model.layers.0.mlp.experts.{weight}"
        assert torch.equal(model.get_parameter(name), stored[name].mT)


def test_a_qwen3_vl_with_square_experts_is_refused(tmp_path):
    hidden = inspect_model(save_model(tmp_path / "oblong", "qwen3_vl_moe")).config.hidden_size
    with pytest.raises(InputError, match="have square matrices"):
        inspect_model(save_model(tmp_path / "square", "qwen3_vl_moe", moe_intermediate_size=hidden))
