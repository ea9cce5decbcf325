"""The vision towers of tiny multimodal models, with the tokens and the processor's files that each family has."""

import json
from pathlib import Path
from typing import NamedTuple

_NORMALISED = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "do_normalize": True, "do_convert_rgb": True}
_WIDTHS = {"hidden_size": 64, "intermediate_size": 128}
_SIGLIP = _WIDTHS | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 56, "patch_size": 14}


class Tower(NamedTuple):
    """Holds what a wrapper has beside its text model."""

    settings: dict  # of the wrapper's config
    tokens: dict[str, str]  # by the tokenizer's attribute; their ids follow the text's, in this order
    ids: dict[str, str]  # the config's settings that hold one of those ids
    image: str  # what the chat template writes for an image
    files: dict[str, dict]

    def template(self):
        """Is the text models' template, and also takes a message in parts."""
        parts = "{% for p in m.content %}{% if p.type == 'text' %}{{ p.text }}{% else %}IMAGE{% endif %}{% endfor %}"
        return (
            "{% for m in messages %}<start>{{ m.role[0] }}:{% if m.content is string %}{{ m.content }}{% else %}"
            + parts.replace("IMAGE", self.image)
            + "{% endif %}<end>{% endfor %}{% if add_generation_prompt %}<start>a:{% endif %}"
        )

    def save_processor(self, folder):
        for name, settings in self.files.items():
            Path(folder, name).write_text(json.dumps(settings))


def _qwen(deepstack):
    """An image takes a token for each 32 x 32 pixels, and is scaled to between 4 and 64 tokens."""
    vision = _WIDTHS | {"num_heads": 2, "out_hidden_size": 128, "num_position_embeddings": 16}
    vision["depth"] = max(2, len(deepstack))
    patches = _NORMALISED | {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2}
    patches |= {"size": {"shortest_edge": 64 * 64, "longest_edge": 256 * 256}, "processor_class": "Qwen3VLProcessor"}
    tokens = {
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
    }
    return Tower(
        {"vision_config": vision | {"deepstack_visual_indexes": deepstack, "initializer_range": 0.05}},
        tokens,
        {f"{name}_id": name for name in tokens},
        "<|vision_start|><|image_pad|><|vision_end|>",
        {
            "preprocessor_config.json": patches | {"image_processor_type": "Qwen2VLImageProcessorFast"},
            "video_preprocessor_config.json": patches | {"video_processor_type": "Qwen3VLVideoProcessor"},
        },
    )


def _older_qwen():
    """Qwen2.5-VL's attends within windows, and has an older processor."""
    tower = _qwen([])
    vision = _WIDTHS | {"depth": 2, "num_heads": 2, "out_hidden_size": 128, "patch_size": 14, "window_size": 56}
    vision |= {"fullatt_block_indexes": [1], "initializer_range": 0.05}
    renamed = json.dumps(tower.files).replace("Qwen3VLProcessor", "Qwen2_5_VLProcessor").replace("Qwen3VL", "Qwen2VL")
    files = {name: settings | {"patch_size": 14} for name, settings in json.loads(renamed).items()}  # as SGLang assumes
    return tower._replace(settings={"vision_config": vision}, files=files)


def _files(processor, settings, image_processor, image_settings):
    named = {"processor_class": processor}
    of_images = named | _NORMALISED | image_settings | {"image_processor_type": image_processor}
    return {"processor_config.json": named | settings, "preprocessor_config.json": of_images}


def _for_text(vision):
    """No test shows this tower an image."""
    return Tower({"vision_config": _WIDTHS | vision}, {}, {}, "", {})


TOWERS = {
    "kimi_k25": _for_text({"num_hidden_layers": 1, "num_attention_heads": 2, "pos_emb_height": 4, "pos_emb_width": 4}),
    "gemma4": _for_text({"num_hidden_layers": 1, "position_embedding_size": 16}),
    "qwen3_5": _qwen([]),
    "qwen3_5_moe": _qwen([]),
    "qwen3_vl": _qwen([0]),
    "qwen3_vl_moe": _qwen([0, 1, 2]),  # SGLang assumes three
    "qwen2_5_vl": _older_qwen(),
    "gemma3": Tower(
        {"vision_config": _SIGLIP | {"vision_use_head": False}, "mm_tokens_per_image": 4},
        {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"},
        {"boi_token_index": "boi_token", "eoi_token_index": "eoi_token", "image_token_index": "image_token"},
        "<start_of_image>",
        _files(
            "Gemma3Processor", {"image_seq_length": 4}, "Gemma3ImageProcessor", {"size": {"height": 56, "width": 56}}
        ),
    ),
    "mistral3": Tower(
        {"vision_config": _SIGLIP | {"model_type": "pixtral", "head_dim": 32}},
        {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"},
        {"image_token_index": "image_token"},
        "[IMG]",
        _files(
            "PixtralProcessor",
            {"patch_size": 14, "spatial_merge_size": 2},
            "PixtralImageProcessorFast",
            {"patch_size": 14, "size": {"longest_edge": 56}},
        ),
    ),
    "idefics3": Tower(
        {"vision_config": _SIGLIP, "scale_factor": 2, "pad_token_id": 256},
        {
            "fake_image_token": "<fake_token_around_image>",
            "image_token": "<image>",
            "global_image_token": "<global-img>",
            "end_of_utterance_token": "<end_of_utterance>",
        },
        {"image_token_id": "image_token"},
        "<image>",
        _files(
            "Idefics3Processor",
            {"image_seq_len": 4},
            "Idefics3ImageProcessor",
            {"do_image_splitting": False, "size": {"longest_edge": 56}, "max_image_size": {"longest_edge": 56}},
        ),
    ),
}
