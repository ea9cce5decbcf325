"""A work of benchmarks.step or small_step in TRL's GRPOTrainer. It writes its rows with Pitstop's names.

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
from trl.generation import vllm_generation

from benchmarks.workloads import noise
from pitstop.models.flops import ModelFlops, peak_flops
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


def now():
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


class MeasuredTrainer(GRPOTrainer):
    """Keeps what the metrics need of each micro-batch. That waits for nothing, and takes a few small kernels."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.lengths, self.gaps, self.seconds = [], [], {}
        self.add_callback(Meter(self))
        if self.use_vllm:
            self._time("generate", "time/generation")
            self._time("sync_weights", "time/refit")

    def _time(self, method, key):
        function = getattr(self.vllm_generation, method)

        def timed(*arguments, **options):
            began, result = now(), function(*arguments, **options)
            self.seconds[key] = now() - began
            return result

        setattr(self.vllm_generation, method, timed)

    def _get_per_token_logps_and_entropies(self, *arguments, **options):
        outputs = super()._get_per_token_logps_and_entropies(*arguments, **options)
        self._logprobs = outputs[0].detach()
        return outputs

    def _compute_loss(self, model, inputs):
        loss, sampled = super()._compute_loss(model, inputs), inputs["completion_mask"]
        self.lengths.append(torch.stack([inputs["prompt_mask"].sum(1), sampled.sum(1)], 1))
        if "sampling_per_token_logps" in inputs:
            self.gaps.append(((self._logprobs - inputs["sampling_per_token_logps"]).abs() * sampled).sum())
        return loss


class Meter(TrainerCallback):
    """Writes a row for each step. Training is all of a step but vLLM's generation and its update of the weights."""

    def __init__(self, trainer):
        self._trainer, self._flops = trainer, ModelFlops.of(trainer.model.config)
        self._peak = peak_flops(torch.cuda.get_device_name()) if ON_GPU else None

    def on_step_begin(self, *_, **__):
        self._trainer.lengths, self._trainer.gaps, self._began = [], [], now()

    def on_step_end(self, *_, **__):
        self._seconds = now() - self._began

    def on_log(self, args, state, control, logs, **_):
        if "reward" in logs:
            row = {"step": state.global_step, "time/step": self._seconds, "groups/tied": logs["frac_reward_zero_std"]}
            append("metrics", row | (self._parts() if self._trainer.use_vllm else {}))

    def _parts(self):
        pairs, seconds = torch.cat(self._trainer.lengths).tolist(), self._trainer.seconds
        lengths, sampled = list(map(sum, pairs)), sum(count for _, count in pairs)
        training = self._seconds - sum(seconds.values())
        parts = seconds | {
            "time/train": training,
            "tokens/generated_per_s": sampled / seconds["time/generation"],
            "tokens/trained_per_s": sum(lengths) / training,
            "logprob_gap/mean": sum(self._trainer.gaps).item() / sampled,
        }
        if self._peak:
            parts["mfu"] = self._flops.training(lengths, targets=sampled) / training / self._peak
        return parts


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
        learning_rate=CONFIG["trainer"].get("lr", 1e-6),
        lr_scheduler_type="constant",
        max_steps=STEPS,
        seed=SEED,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    if SETTINGS.get("use_vllm") and not ON_GPU:  # TRL has no way to pass these on
        from benchmarks.peers.vllm_alone import ON_CPU

        vllm_generation.LLM = partial(vllm_generation.LLM, **ON_CPU)
    dataset = Dataset.from_list(tasks("train"))
    rewards = [correct, stops] if IS_QUICKSTART else [noise]
    trainer = MeasuredTrainer(CONFIG["model"], rewards, usual(**SETTINGS), dataset)
    trainer.train()
    if IS_QUICKSTART:
        evaluate(trainer, STEPS)


if __name__ == "__main__":
    main()
