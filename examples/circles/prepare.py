"""Draws the tasks of circles.toml beside this file, and saves a SmolVLM there that is quick enough for a CPU.

Every task has the same text, and each answer is as common as the others. So without its image a model gets a quarter.
"""

import json
import random
import shutil
from pathlib import Path

from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw

FOLDER, SIDE = Path(__file__).with_name("made"), 256
COLOURS = ("red", "green", "blue", "orange", "purple", "black")
PROMPT = [
    {"role": "user", "content": "<image>How many circles are there?"},
    {"role": "assistant", "content": "There are "},  # the model goes on from here
]


def drawn(count, draws):
    image = Image.new("RGB", (SIDE, SIDE), "white")
    for x, y in draws.sample([(64, 64), (192, 64), (64, 192), (192, 192)], count):
        x, y, radius = x + draws.randint(-12, 12), y + draws.randint(-12, 12), draws.randint(32, 46)
        ImageDraw.Draw(image).ellipse((x - radius, y - radius, x + radius, y + radius), fill=draws.choice(COLOURS))
    return image


def write_tasks(name, tasks, blank=False):
    draws = random.Random(name)
    (FOLDER / name).mkdir(parents=True, exist_ok=True)
    with (FOLDER / f"{name}.jsonl").open("w") as file:
        for number in range(tasks):
            count, path = 1 + number % 4, f"{name}/{number}.png"
            drawn(0 if blank else count, draws).save(FOLDER / path)
            print(json.dumps({"prompt": PROMPT, "images": [path], "answer": count}), file=file)


def save_model():
    """Its processor would enlarge each image to 17 tiles of 512 pixels, and 1,088 tokens. This copy's makes it 16."""
    source = snapshot_download(
        "HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=["*.json", "*.txt", "model.safetensors"]
    )
    model = shutil.copytree(source, FOLDER / "model", copy_function=shutil.copyfile, dirs_exist_ok=True)
    size = {"longest_edge": SIDE}
    changes = {
        "preprocessor_config.json": {"do_image_splitting": False, "size": size, "max_image_size": size},
        "processor_config.json": {"image_seq_len": (SIDE // 64) ** 2},
    }
    for name, settings in changes.items():
        (model / name).write_text(json.dumps(json.loads((model / name).read_text()) | settings, indent=2))


if __name__ == "__main__":
    write_tasks("train", 160)
    write_tasks("eval", 64)
    write_tasks("blank", 16, blank=True)  # the control: the same questions and answers, with an empty image
    save_model()
