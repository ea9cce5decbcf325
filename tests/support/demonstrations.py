"""Rows for supervised fine-tuning, a project that trains on them, and TRL's trainer for the same."""

import json
import shutil

from tests.support.models import TEMPLATE

# TRL needs these marks to find the assistant's tokens. They change no text.
MARKED = TEMPLATE.replace(
    "{{ m.content }}<end>",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<end>{% endgeneration %}"
    "{% else %}{{ m.content }}<end>{% endif %}",
)
CONFIG = """
model = "model"
out = "out"
data = { train = "rows.jsonl" }
algorithm = { name = "sft" }
rollout = { prompts = 4 }
trainer = { lr = 3e-3, micro_batch_tokens = 64 }
"""


def chat(*texts):
    """Returns a conversation in which the user and the assistant take turns."""
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]


CHATS = [
    chat("2+2?", "4", "And 3?", "That makes 7."),
    [{"role": "system", "content": "Be brief."}, *chat("Hello!", "Hi.")],
    chat("Count.", "1", "On.", "2, 3", "On.", "4, 5, 6"),
    chat("Count.", "One, two, three."),
]
LAYOUTS = {
    "messages": [{"messages": turns} for turns in CHATS],
    "prompt-completion": [{"prompt": turns[:-1], "completion": turns[-1:]} for turns in CHATS],
    "text": [{"prompt": f"Say {'x' * count}:", "completion": " x" * count} for count in range(1, 5)],
}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_project(folder, model, layout="messages"):
    """TRL applies no template to text, so the model for that layout has none."""
    template = shutil.copytree(model, folder / "model") / "chat_template.jinja"
    if layout == "text":
        template.unlink()
    else:
        template.write_text(MARKED)
    write_rows(folder / "rows.jsonl", LAYOUTS[layout])
    (folder / "run.toml").write_text(CONFIG)
    return folder


def trl_trainer(project, layout="messages", **settings):
    """Returns TRL's trainer, on a CPU, with all the rows as its batch."""
    import datasets
    import trl

    settings |= {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "report_to": "none"}
    settings |= {"assistant_only_loss": layout == "messages", "per_device_train_batch_size": 4, "save_strategy": "no"}
    rows = datasets.Dataset.from_list(LAYOUTS[layout])
    return trl.SFTTrainer(str(project / "model"), trl.SFTConfig(str(project / "trl"), **settings), train_dataset=rows)
