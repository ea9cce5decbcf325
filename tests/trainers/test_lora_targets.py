"""LoRA adapts the layers that the config asks for."""

import pytest
import transformers

from pitstop.config.schema import TrainerConfig
from pitstop.errors import InputError
from pitstop.trainers.lora_targets import adapter_of


def test_a_frozen_router_gets_no_adapter():
    model = transformers.AfmoeConfig(num_hidden_layers=2, num_dense_layers=1)  # its router has a linear layer
    trained, frozen = (adapter_of(TrainerConfig(lora_rank=2, freeze_router=each), model) for each in (False, True))
    assert trained.layers.keys() - frozen.layers.keys() == {"model.layers.1.mlp.router.gate"}
    with pytest.raises(InputError, match="lora_targets has gate,"):
        adapter_of(TrainerConfig(lora_rank=2, freeze_router=True, lora_targets=["gate"]), model)
