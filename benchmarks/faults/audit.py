"""Judges a run from its files: by recomputing logprobs with plain transformers, and by counting its prompts."""

import copy
import functools
import json
from collections import Counter

import numpy as np
import torch
from safetensors.torch import load_file

from pitstop.trajectory import Sample
from tests.support.fp8 import quantised
from tests.support.in_flight import kept_logprobs
from tests.support.models import load

TOLERANCE = 1e-3
FP8_TOLERANCE = 0.015  # such an engine computes in float16


def audit_tokens(scratch, keeps, fp8):
    """Each token is recomputed under the version that labels it and, as a control, under the one before."""

    @functools.lru_cache(16)
    def model_of(life, version):
        if not (file := scratch / f"weights/{life}-{version}/model.safetensors").exists():
            return None
        model, weights = copy.deepcopy(skeleton), load_file(file)
        loaded = model.load_state_dict(_rounded_to_fp8(weights) if fp8 else weights, strict=False)
        assert loaded.missing_keys == ["lm_head.weight"]  # which is tied
        return model

    skeleton, counts = load(scratch / "model"), Counter()
    for line in (scratch / "replies.jsonl").read_bytes().splitlines():
        try:
            life, request, samples = json.loads(line)
        except ValueError:  # a kill has cut it short
            continue
        for sample in samples:
            models, tolerance = functools.partial(model_of, life), FP8_TOLERANCE if fp8 else TOLERANCE
            counts.update(_audit_sample(models, request, Sample.of(**sample), keeps, tolerance))
    return counts


def _audit_sample(model_of, request, sample, keeps, tolerance):
    """Where the run `keeps` the cache, tokens after a refit may come from it, or from one that was computed anew."""

    def wrong(span, cache_from, back=0):
        so_far = Sample.of(*(each[: span.stop] for each in (sample.tokens, sample.logprobs, sample.versions)))
        models = {each.version: model_of(each.version - (back if each == span else 0)) for each in so_far.spans}
        ours = kept_logprobs(
            models, request["prompt"], so_far, cache_from, temperature=request["params"]["temperature"]
        )
        return int((~(np.abs(ours[span.start - cache_from :] - so_far.logprobs[span.start :]) < tolerance)).sum())

    counts, cache_from = Counter({"tokens": len(sample.tokens), "samples across a refit": len(sample.spans) > 1}), 0
    for span in sample.spans:
        anew = wrong(span, span.start)
        if keeps and span.start and not wrong(span, cache_from):
            counts["caches shown to be kept"] += anew > 0
        else:
            counts["wrong tokens"] += anew
            cache_from = span.start
        if model_of(span.version - 1):
            counts["control tokens"] += span.stop - span.start
            counts["control tokens wrong"] += wrong(span, cache_from, back=1)
    return counts


def _rounded_to_fp8(weights):
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        codes, scales = quantised(weights[name])
        weights[name] = codes.float() * torch.kron(scales, torch.ones(128, 128))
    return weights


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
