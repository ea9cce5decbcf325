"""Runs `own_trainer.py` as a process, and checks what servers sampled meanwhile against the versions that it saved."""

import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from tests.support.cluster import ROOT, VLLM_PYTHON
from tests.support.models import load, logprobs_of
from tests.support.own_trainer import said
from tests.support.warm import WARM


@dataclass
class Script:
    """Describes one run of the script, and keeps the lines that it printed."""

    model: str
    out: Path
    urls: Any
    ranks: int
    steps: int
    options: list[str]
    env: dict[str, str]
    lines: list[dict] = field(default_factory=list)

    def run(self):
        """Every rank must report each version, and then the NaN that only the last rank has."""
        factory = "--factory" in self.options
        python = VLLM_PYTHON if factory and Path(VLLM_PYTHON).exists() else sys.executable
        command = [python, "-m", "tests.support.own_trainer", self.model, self.out, *self.urls, *self.options]
        command += [f"--ranks={self.ranks}", f"--steps={self.steps}"]
        result = subprocess.run(command, cwd=ROOT, env=self.env | WARM, capture_output=True, text=True, timeout=400)
        assert result.returncode == 0, result.stdout + result.stderr
        self.lines = said(result.stdout)
        for rank in range(self.ranks):
            lines = [line for line in self.lines if line["rank"] == rank]
            if factory:
                assert "rms_norm_eps is 0.5" in lines.pop(0)["error"]
                assert "would be infinite in its dtype" in lines.pop(0)["error"]
            assert "a NaN or an infinity in model.norm.weight" in lines.pop()["error"]
            assert [line.get("version") for line in lines] == list(range(1, self.steps + 1)), lines

    def check(self, samples, request, spanning=True, tolerance=1e-3):
        """Each token must be its own version's, and no other's. `spanning` includes samples that a refit divided."""
        assert set(samples[-1].versions) == {self.steps}
        models = {version: load(self.out / str(version)) for version in range(1, self.steps + 1)}
        for sample in (each for each in samples if spanning or len(set(each.versions)) == 1):
            for version, model in models.items():
                with torch.no_grad():
                    ours = logprobs_of(model, request.prompt.tolist(), sample.tokens, request.params.temperature)
                gaps = (ours - torch.tensor(sample.logprobs)).abs()
                if set(sample.versions) <= models.keys() - {version}:
                    assert gaps.max() > tolerance
                elif version in sample.versions:
                    assert gaps[torch.tensor(sample.versions) == version].max() < tolerance
