"""Trains on the quickstart's sums with TRL's GRPOTrainer, and samples from servers that Pitstop refits.

    pitstop serve HuggingFaceTB/SmolLM2-135M-Instruct --engine vllm --python vllm-env/bin/python --port 8000
    pitstop serve HuggingFaceTB/SmolLM2-135M-Instruct --engine sglang --python sglang-env/bin/python --port 8001
    python examples/trl_grpo.py http://127.0.0.1:8000 http://127.0.0.1:8001

Set PITSTOP_TOKEN to one secret for all three.
"""

import argparse
import itertools
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import requests
import torch
from datasets import load_dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

import pitstop
from pitstop.refit import Publisher

HERE = Path(__file__).parent


class Servers(TrainerCallback):
    """Is TRL's `rollout_func`: it brings the servers up to date, and then shares the prompts out among them."""

    def __init__(self, urls, name):
        self.urls, self.name, self.stack = urls, name, ExitStack()

    def on_train_begin(self, args, state, control, model, **_):  # by now the model is on its device, and sharded
        self.publisher = self.stack.enter_context(Publisher(model))
        self.servers = self.stack.enter_context(pitstop.connect(self.urls, self.publisher))

    def on_train_end(self, *_, **__):
        self.stack.close()

    def __call__(self, prompts, trainer):
        refit = self.servers.refit(self.publisher.publish())
        print(f"version {refit.version}: {refit.bytes:,} bytes, stalled {refit.stall_s * 1e3:.0f} ms")
        prompt_ids = trainer.processing_class.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
        with ThreadPoolExecutor(len(prompts)) as pool:
            choices = list(
                pool.map(self.sample, itertools.cycle(self.urls), prompt_ids, itertools.repeat(trainer.args))
            )
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": [choice["token_ids"] for choice in choices],
            "logprobs": [choice["logprobs"]["token_logprobs"] for choice in choices],
        }

    def sample(self, url, prompt_ids, args):
        body = {"model": self.name, "prompt": prompt_ids, "max_tokens": args.max_completion_length, "logprobs": 1}
        body |= {"temperature": args.temperature, "top_p": 1, "top_k": -1, "return_token_ids": True}
        headers = {"Authorization": f"Bearer {os.environ['PITSTOP_TOKEN']}"}
        reply = requests.post(f"{url}/v1/completions", json=body, headers=headers, timeout=600)
        reply.raise_for_status()
        return reply.json()["choices"][0]


def correct(completions, answer, **_):
    """Gives a point if the last number is the answer."""
    return [
        float(re.findall(r"\d+", said[0]["content"])[-1:] == [a]) for said, a in zip(completions, answer, strict=True)
    ]


def brief(completion_ids, **_):
    return [1 - len(tokens) / 16 for tokens in completion_ids]


def as_chat(row):
    return {"prompt": [{"role": "system", "content": ""}, {"role": "user", "content": row["prompt"]}]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("urls", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--out", default=f"{HERE.parent}/runs/trl_grpo")
    given = parser.parse_args()

    config = GRPOConfig(
        given.out,
        max_steps=given.steps,
        learning_rate=2e-5,
        per_device_train_batch_size=32,
        num_generations=8,
        max_completion_length=16,
        bf16=torch.cuda.is_available(),
        gradient_checkpointing=False,
        logging_steps=1,
        log_completions=True,
        num_completions_to_print=2,
        save_strategy="no",
        report_to="none",
    )
    tasks = load_dataset("json", data_files=str(HERE / "addition/train.jsonl"), split="train").map(as_chat)
    servers = Servers(given.urls, given.model)
    trainer = GRPOTrainer(given.model, [correct, brief], config, tasks, callbacks=[servers], rollout_func=servers)
    trainer.train()
    trainer.save_model()
