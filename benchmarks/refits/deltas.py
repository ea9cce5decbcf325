"""Times deltas and relay, over NIXL between network namespaces."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.refits.models import config_of, shapes_of
from benchmarks.refits.network import hosts
from benchmarks.refits.one_host import pitstop
from benchmarks.refits.results import repeated, row
from pitstop.refit import load_published

SLOW_MBIT = 200
SHARE = 0.01


def _layers(count, tiny):
    """Returns the shapes of a model with `count` layers of 30 MB each."""
    return shapes_of(config_of("Qwen2.5-0.5B", tiny, num_hidden_layers=count, vocab_size=1024))


def _on_the_wire(pair, host, share):
    before = host.sent()
    return pair.refit(share) | {"sent": host.sent() - before}


def slow_link(options):
    shapes = shapes_of(config_of("Qwen2.5-0.5B", options.tiny))
    for delta in ("off", "on"):
        with hosts(2) as network, pitstop(shapes, network, delta=delta) as pair:
            trials = repeated(lambda: pair.refit(SHARE), options.repeats)
            yield row(f"no limit, delta {delta}", trials, memory=pair.memory())
            network[0].limit(SLOW_MBIT)
            trials = [pair.refit(SHARE) for _ in range(options.repeats if delta == "on" else min(3, options.repeats))]
            yield row(f"{SLOW_MBIT} Mbit/s, delta {delta}", trials, memory=pair.memory())


def auto(options):
    shapes = _layers(4, options.tiny)
    for mbit in (None, 1000):
        with hosts(2, mbit) as network:
            for delta in ("off", "on", "auto"):
                with pitstop(shapes, network, delta=delta) as pair:
                    for share in (SHARE, 0.2, 1):
                        trials = repeated(lambda share=share: pair.refit(share), options.repeats)
                        link = f"{mbit} Mbit/s" if mbit else "no limit"
                        yield row(f"{link}, {share:.0%} changed, delta {delta}", trials)


def relay(options):
    """Refits eight receivers with and without relay. `sent` is what the trainer's link carried."""
    shapes = _layers(2, options.tiny)
    for relays in (False, True):
        with hosts(9, SLOW_MBIT) as network, pitstop(shapes, network, delta="off", relay=relays) as pair:
            pair.refit()
            trials = [_on_the_wire(pair, network[0], 1) for _ in range(min(3, options.repeats))]
            yield row(f"8 receivers, relay {'on' if relays else 'off'}", trials)


def grpo(options):
    """Runs the quickstart in bfloat16 at a rate of 1e-6, and keeps every version to count what changed."""
    steps = 2 if options.tiny else 12
    settings = (
        f"steps={steps} dtype=bfloat16 trainer.lr=1e-6 refit.transport=disk refit.delta=on refit.keep={steps + 1}"
    )
    config = Path(__file__).parents[2] / "examples/quickstart.toml"
    with tempfile.TemporaryDirectory() as out:
        subprocess.run([sys.executable, "-m", "pitstop", "train", config, *settings.split(), f"out={out}"], check=True)

        def words(version):
            tensors = load_published(f"{out}/published/version-{version:06}")
            return torch.cat(
                [tensor.view(-1).view(torch.int16) for tensor in {id(t): t for t in tensors.values()}.values()]
            )

        before = words(0)
        yield row("dense", [{"sent": before.nbytes}])
        for metrics in map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines()):
            after = words(metrics["step"])
            changed = (after != before).count_nonzero().item() / len(after)
            yield row(f"step {metrics['step']}", [{"sent": metrics["refit/bytes"], "changed": changed}])
            before = after
