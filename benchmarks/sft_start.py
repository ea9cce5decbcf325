"""CPU seconds and memory from a file of conversations to a run that can start, beside TRL's SFTTrainer.

python -m benchmarks.sft_start [ROWS]
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import datasets
import psutil
import transformers
import trl

from pitstop.config.load import config_from_dict
from pitstop.controller.preflight.plan import make_plan
from pitstop.controller.resume.identity import identity
from tests.support.models import random_model

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write(folder, count):
    """Writes conversations of two questions and two replies, and a tiny model with a real tokenizer."""
    tokenizer, draws = transformers.AutoTokenizer.from_pretrained(TOKENIZER), random.Random(0)
    tokenizer.save_pretrained(folder / "model")
    random_model(vocab_size=len(tokenizer)).save_pretrained(folder / "model")
    words = sorted(word[1:] for word in tokenizer.get_vocab() if word[0] == "Ġ" and word[1:].isalpha())
    with (folder / "rows.jsonl").open("w") as file:
        for _ in range(count):
            sizes = [("user", 50), ("assistant", 150)] * 2
            turns = [{"role": role, "content": " ".join(draws.choices(words, k=size))} for role, size in sizes]
            print(json.dumps({"messages": turns}), file=file)


def measure(who, folder):
    memory = psutil.Process().memory_info
    before, began = memory().rss, time.process_time()

    def report():
        print(f"{who}: {time.process_time() - began:.1f} s, holding {(memory().rss - before) / 1e6:.0f} MB")

    if who == "TRL":
        rows = datasets.Dataset.from_json(str(folder / "rows.jsonl"), cache_dir=folder / "cache")
        settings = trl.SFTConfig(str(folder / "trl"), use_cpu=True, bf16=False, report_to="none")
        _trainer = trl.SFTTrainer(str(folder / "model"), settings, train_dataset=rows)
        return report()
    settings = {"model": folder / "model", "out": folder / "out", "data.train": folder / "rows.jsonl"}
    with closing(make_plan(config_from_dict(settings | {"algorithm.name": "sft"}))) as plan:
        identity(plan)
        report()
        began = time.process_time()
        tokens = sum(len(plan.prompter.episode(task).segments[0].tokens) for task in plan.tasks[:500])
        return print(f"a worker renders {tokens / (time.process_time() - began):,.0f} tokens/s")


def main(count):
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), count)
        print(f"{count:,} rows, {Path(folder, 'rows.jsonl').stat().st_size / 1e6:.0f} MB", flush=True)
        for who in ("Pitstop", "TRL"):
            subprocess.run([sys.executable, "-m", "benchmarks.sft_start", who, folder], check=True)


if __name__ == "__main__":
    datasets.disable_progress_bars()
    match sys.argv[1:]:
        case [who, folder]:
            measure(who, Path(folder))
        case given:
            main(int(given[0]) if given else 20_000)
