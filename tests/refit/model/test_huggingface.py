"""A transformers model's tensors are published as its family's checkpoints store them."""

from safetensors.torch import load_file

from pitstop.refit import Publisher
from pitstop.refit.model.huggingface import checkpoint_tensors
from tests.support.models import random_model

EXPERTS = "model.language_model.layers.0.mlp.experts.gate_up_proj"


def test_qwen3_vls_experts_are_published_transposed_and_the_model_still_saves_as_it_did(tmp_path):
    model = random_model("qwen3_vl_moe")
    weight = model.get_parameter(EXPERTS)
    with Publisher(model, "shm") as publisher:
        publisher.publish()
    assert [part.shape for part in checkpoint_tensors(model)[EXPERTS]] == [weight.mT.shape]
    model.save_pretrained(tmp_path)
    assert load_file(tmp_path / "model.safetensors")[EXPERTS].shape == weight.shape != weight.mT.shape
