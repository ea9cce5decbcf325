"""Judges a run from its files: by recomputing logprobs with plain transformers, and by counting its prompts."""

import json
from collections import Counter, defaultdict
from contextlib import suppress

import torch
from safetensors.torch import load_file

from tests.support.models import logprobs_of, random_model

TOLERANCE = 1e-3


@torch.no_grad()
def audit_tokens(scratch):
    """Each token is recomputed under the version that labels it and, as a control, under the one before."""
    by_version, counts = defaultdict(list), Counter()
    for line in (scratch / "replies.jsonl").read_bytes().splitlines():
        with suppress(ValueError):  # a kill has cut it short
            life, request, samples = json.loads(line)
            for sample in samples:
                counts["samples across a refit"] += len(set(sample["versions"])) > 1
                for version in set(sample["versions"]):
                    by_version[life, version].append((request, sample))
    model = random_model()

    def gaps(life, version, labelled):
        loaded = model.load_state_dict(load_file(scratch / f"weights/{life}-{version}/model.safetensors"), False)
        assert loaded.missing_keys == ["lm_head.weight"]  # which is tied
        for request, sample in by_version[life, labelled]:
            ours = logprobs_of(model, request["prompt"], sample["tokens"], request["params"]["temperature"])
            yield (ours - torch.tensor(sample["logprobs"])).abs()[torch.tensor(sample["versions"]) == labelled]

    for life, version in list(by_version):
        found = torch.cat(list(gaps(life, version, version)))
        counts.update({"tokens": len(found), "wrong tokens": int((~(found < TOLERANCE)).sum())})
        if (scratch / f"weights/{life}-{version - 1}").exists():
            found = torch.cat(list(gaps(life, version - 1, version)))
            counts.update({"control tokens": len(found), "control tokens wrong": int((found > TOLERANCE).sum())})
    return counts


def audit_prompts(out, steps, tasks):
    metrics, rollouts = (
        list(map(json.loads, (out / f"{name}.jsonl").read_text().splitlines())) for name in ("metrics", "rollouts")
    )
    expected = [step for step in range(1, steps + 1) for _ in range(metrics[0]["samples"])]
    in_order = [row["step"] for row in metrics] == sorted(set(expected)) and [r["step"] for r in rollouts] == expected
    prompts = [row["task_id"] for row in rollouts[::2]]
    epochs = [prompts[start : start + tasks] for start in range(0, len(prompts), tasks)]
    wrong = sum(len(epoch) - len(set(epoch)) for epoch in epochs)
    return Counter(
        {"steps": steps, "prompts": len(prompts), "prompts lost or doubled": wrong, "logs out of order": not in_order}
    )
