"""What the controller refuses, plans and checks in a run with images."""

import numpy as np
import pytest
import transformers

from pitstop.controller import gap_cause
from pitstop.controller.preflight.vision import check_vision, largest_image, tower_line
from pitstop.errors import InputError
from pitstop.models.huggingface import inspect_model
from pitstop.models.size import ModelSize
from pitstop.trainers.fsdp.adapter import Fsdp
from tests.support.cluster import config_for
from tests.support.vision import trajectories_in

IMAGES = {"train": "unused", "images": True}


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("qwen3_vl", {"trainer": {"backend": "megatron"}}, "reads none; set trainer.backend to fsdp"),
        ("qwen3_vl", {"engine": {"backend": "megatron"}}, "reads none; set engine.backend to vllm or builtin"),
        ("gemma3", {"engine": {"backend": "sglang"}}, "and not with gemma3; set engine.backend to vllm or builtin"),
        ("qwen3_vl", {"engine": {"backend": "vllm", "quantization": "fp8"}}, "remove engine.quantization"),
        ("gemma4", {}, "can take only text here; the families that take images are .*qwen3_vl"),
    ],
)
def test_what_cannot_read_images_is_refused_with_what_can(family, settings, message, model_folder):
    model = inspect_model(model_folder(family))
    check_vision(config_for(model.name, **settings), model)
    with pytest.raises(InputError, match=message):
        check_vision(config_for(model.name, data=IMAGES, **settings), model)


def test_the_plan_counts_a_tower_as_trained_frozen_or_idle(model_folder):
    described = transformers.AutoConfig.for_model("qwen3_vl", text_config={"num_hidden_layers": 2})
    size, plain = ModelSize.of(described, image=1024), ModelSize.of(described)
    settings = [{"data": IMAGES}, {"data": IMAGES, "trainer": {"freeze_tower": True}}, {}]
    configs = [config_for("unused", dtype="bfloat16", **each) for each in settings]
    trained, frozen, idle = map(Fsdp.footprint, configs, (size, size, plain), 3 * [0])
    assert size.tower > 4e8 and trained.optimizer - frozen.optimizer == 8 * size.tower
    assert frozen.optimizer == idle.optimizer and trained.weights - frozen.weights == 2 * size.tower
    larger = Fsdp.footprint(configs[0], ModelSize.of(described, image=4096), 0)
    assert larger.activations.nbytes(1, 1, 0) > 15e9 > frozen.activations.nbytes(1, 1, 0)
    assert [tower_line(config).partition(",")[0] for config in configs] == ["trained", "frozen", ""]

    model = inspect_model(model_folder("qwen3_vl"))
    scaled = config_for(model.name, data=IMAGES | {"max_image_pixels": 128 * 128})
    assert [largest_image(config, model, []) for config in (configs[0], scaled, configs[2])] == [64, 16, 0]


def test_a_failing_sample_is_examined_with_whole_images(model_folder, monkeypatch):
    turns = trajectories_in(model_folder("qwen3_vl"))[3]
    for scored in range(2, len(turns.tokens)):
        monkeypatch.setattr(gap_cause, "_SCORED", scored)
        beginning = gap_cause._beginning(turns)
        placeholders = np.flatnonzero(beginning.tokens == turns.tokens[turns.images[0].start])
        assert placeholders.tolist() == [at for image in beginning.images for at in range(image.start, image.stop)]
