"""A work of benchmarks.step in TRL's GRPOTrainer. It writes metrics.jsonl and eval.jsonl with Pitstop's names.

python -m benchmarks.peers.trl_grpo CONFIG OUT DEVICE STEPS SEED SETTINGS

Gradient checkpointing is off, which is TRL's fastest way. As in Pitstop, the master weights are float32, and a GPU
computes in bfloat16.
"""

import json
import statistics
import sys
import time
import tomllib
from functools import partial
from pathlib import Path

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.long_prompts import noise
from pitstop.tasks.rewards.math.reward import math

FILE, OUT, ON_GPU = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3] == "cuda"
STEPS, SEED, SETTINGS = map(json.loads, sys.argv[4:])
CONFIG = tomllib.loads(FILE.read_text())
IS_QUICKSTART = FILE.stem == "quickstart"


def tasks(split):
    rows = map(json.loads, (FILE.parent / CONFIG["data"][split]).read_text().splitlines())
    system = [{"role": "system", "content": CONFIG["data"]["system"]}] if "system" in CONFIG["data"] else []
    return [row | {"prompt": [*system, {"role": "user", "content": row["prompt"]}]} for row in rows]


def append(name, row):
    with (OUT / f"{name}.jsonl").open("a") as file:
        print(json.dumps(row), file=file)


class Meter(TrainerCallback):
    def on_step_begin(self, *_, **__):
        self.began = time.perf_counter()

    def on_step_end(self, *_, **__):
        if ON_GPU:
            torch.cuda.synchronize()
        self.seconds = time.perf_counter() - self.began

    def on_log(self, args, state, control, logs, **_):
        if "reward" in logs:
            tied = logs["frac_reward_zero_std"]
            append("metrics", {"step": state.global_step, "time/step": self.seconds, "groups/tied": tied})


def evaluate(trainer, step):
    validation, tokenizer = tasks("eval"), trainer.processing_class
    inputs = tokenizer.apply_chat_template(
        [task["prompt"] for task in validation], add_generation_prompt=True, padding=True, return_tensors="pt"
    ).to(trainer.model.device)
    with torch.no_grad():
        tokens = trainer.model.eval().generate(
            **inputs, max_new_tokens=CONFIG["rollout"]["max_tokens"], do_sample=False, use_cache=True
        )
    texts = tokenizer.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    accuracy = statistics.fmean(math(text, task["answer"]) for text, task in zip(texts, validation, strict=True))
    append("eval", {"step": step, "rewards/math": accuracy})


def main():
    def correct(completions, answer, **_):
        return [math(turns[0]["content"], each) for turns, each in zip(completions, answer, strict=True)]

    def stops(completion_ids, **_):
        return [float(tokens[-1] == trainer.processing_class.eos_token_id) for tokens in completion_ids]

    rollout = CONFIG["rollout"]
    usual = partial(
        GRPOConfig,
        output_dir=str(OUT),
        use_cpu=not ON_GPU,
        bf16=ON_GPU,
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        per_device_train_batch_size=rollout["prompts"]
        * rollout["samples"]
        // SETTINGS.get("gradient_accumulation_steps", 1),
        num_generations=rollout["samples"],
        max_completion_length=rollout["max_tokens"],
        learning_rate=CONFIG["trainer"]["lr"],
        lr_scheduler_type="constant",
        max_steps=STEPS,
        seed=SEED,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    dataset = Dataset.from_list(tasks("train"))
    rewards = [correct, stops] if IS_QUICKSTART else [noise]
    trainer = GRPOTrainer(CONFIG["model"], rewards, usual(**SETTINGS), dataset, callbacks=[Meter()])
    trainer.train()
    if IS_QUICKSTART:
        evaluate(trainer, STEPS)


if __name__ == "__main__":
    main()
