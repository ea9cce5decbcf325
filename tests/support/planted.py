"""Checkpoints that differ from each other in one thing, and a way to run `pitstop verify` on them."""

import json
import re
import shutil
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from pitstop.cli import app
from tests.support.models import TEMPLATE

EPSILON = 2e-6  # too close to the usual 1e-6 for logprobs to show
OTHER_TEMPLATE = TEMPLATE.replace("<start>a:", "<start>a: ")


class Verdict(NamedTuple):
    code: int
    outcomes: dict[str, str]  # by subject
    said: str  # on one line

    @property
    def differing(self):
        return [subject for subject, outcome in self.outcomes.items() if outcome == "DIFFERS"]


def verify(checkpoint, *arguments, token):
    result = CliRunner().invoke(app, ["verify", *map(str, (checkpoint, *arguments))], env={"PITSTOP_TOKEN": token})
    assert result.exception is None or isinstance(result.exception, SystemExit), result.exc_info
    assert token not in result.output
    print(result.output)
    outcomes = dict(re.findall(r"^  (\w+) +(\S+)", result.stdout, re.MULTILINE))
    return Verdict(result.exit_code, outcomes, " ".join(result.output.split()))


def planted(source, folder, *causes):
    """Copies a model, with another `config`, `tokenizer` or `template`."""
    shutil.copytree(source, folder)
    if "config" in causes:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": EPSILON}))
    if "tokenizer" in causes:  # two tokens that no test's text has trade places
        tokenizer = json.loads((folder / "tokenizer.json").read_text())
        ids = tokenizer["model"]["vocab"]
        ids["^"], ids["~"] = ids["~"], ids["^"]
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    if "template" in causes:
        (folder / "chat_template.jinja").write_text(OTHER_TEMPLATE)
    return folder


def with_tensors(source, folder, change):
    """Copies a model, and has `change` edit its tensors."""
    shutil.copytree(source, folder)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def nudge(tensor, *index):
    """Changes the last bit of one weight."""
    tensor.view({2: torch.int16, 4: torch.int32}[tensor.itemsize])[index] ^= 1
