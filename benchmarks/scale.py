"""Scale on paper: the real planner on DeepSeek-V3's shapes, and a model of the transfer that it plans.

    python -m benchmarks.scale [--only deepseek growth] [--link-gbit 400]

Planning is measured, on one engine rank and on one trainer rank, each in a process of its own. No weights move: the
transfer's time is a model, the bytes on the busiest link over the link's speed, with a full-duplex link for each rank.
With relay a trainer rank sends each bucket once, and an engine rank passes on 1.25 times the buckets that it shares
with others. Without, a trainer rank sends each bucket to every rank in its audience.
"""

import argparse
import multiprocessing
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from msgspec import msgpack

from benchmarks import deepseek
from benchmarks.refits.results import resident
from pitstop.refit.layout.boxes import Box, Held, Part
from pitstop.refit.layout.buckets import Subscriptions
from pitstop.refit.layout.plan import choose_senders, plan, take
from pitstop.refit.model.load_plan import Catalog
from pitstop.refit.net import messages

BUCKET_BYTES = 40 << 20  # as a publisher chooses for a shard of this size
PASSED_ON = 1.25
TRAINERS = {
    "FSDP2": partial(deepseek.fsdp, 256),
    "PP 8, EP 32": partial(deepseek.megatron, 8, 32),
    "PP 16, EP 8, 2 copies": partial(deepseek.megatron, 16, 8, 2),
}
ENGINES = {
    "TP 32": partial(deepseek.tensor_parallel, 32),
    "8 x TP 32": partial(deepseek.tensor_parallel, 32, 8),
    "EP 32": partial(deepseek.expert_parallel, 32),
    "EP 256": partial(deepseek.expert_parallel, 256),
}


@dataclass
class Cost:
    """Holds the time and memory that one rank's planning took."""

    wall_s: float = 0.0
    cpu_s: float = 0.0
    peak: int = 0  # of the whole process, torch included
    added: int = 0  # the part of the peak that came with the work

    def __str__(self):
        return f"{self.wall_s:.2f} s ({self.cpu_s:.2f} CPU), {self.peak / 1e6:.0f} MB (+{self.added / 1e6:.0f})"


@dataclass
class Traffic:
    """Counts the bytes on each rank's network link."""

    relayed: Counter = field(default_factory=Counter)
    direct: Counter = field(default_factory=Counter)
    received: Counter = field(default_factory=Counter)
    passed_on: Counter = field(default_factory=Counter)


@contextmanager
def measured():
    cost, before, wall, cpu = Cost(), resident("VmRSS"), time.perf_counter(), time.process_time()
    yield cost
    cost.wall_s, cost.cpu_s = time.perf_counter() - wall, time.process_time() - cpu
    cost.peak = resident("VmHWM")
    cost.added = cost.peak - before


def alone(work, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def engine_rank(offers, needs):
    """Returns what attaching costs, and the bytes that the rank then receives."""
    with measured() as cost:
        offers = [msgpack.decode(offer, type=messages.Offer) for offer in offers]
        catalog = Catalog.of(offers)
        wanted = plan([offer.held for offer in offers], msgpack.decode(needs, type=list[Part]))
    return cost, sum(part.box.numel * catalog.dtypes[part.name].itemsize for parts in wanted for part in parts)


def trainer_rank(offer, requests):
    """Returns what its subscribers cost, and the bytes that the rank then sends with relay and without."""
    with measured() as cost:
        subscriptions = Subscriptions(msgpack.decode(offer, type=messages.Offer).held, BUCKET_BYTES)
        for receiver, request in enumerate(requests):
            subscriptions.add(receiver, msgpack.decode(request, type=messages.Subscribe).parts)
        buckets = subscriptions.layout().buckets
        taken = [index for receiver in range(len(requests)) for index in subscriptions.buckets_of(receiver)]
    return cost, *(sum(buckets[index].nbytes for index in indices) for indices in (set(taken), taken))


def offers_of(held):
    settings = {"transport": "nixl", "may_stream": False, "delta": "off", "relay": True, "bucket_bytes": BUCKET_BYTES}
    offers = [messages.Offer(rank, len(held), held=own, aliases={}, **settings) for rank, own in enumerate(held)]
    return [msgpack.encode(offer) for offer in offers]


def run(held, audiences):
    """Plans for all engine ranks, each audience's parts once, and checks that against the two measured ranks."""
    senders, traffic, needs, requests = choose_senders(held), Traffic(), [], defaultdict(list)
    boxes = Counter(sender for shares in senders.values() for sender, _ in shares)
    [(watched, _)] = boxes.most_common(1)
    for receivers, needed in audiences:
        wanted = take(senders, needed, len(held))
        sizes = [sum(part.box.numel for part in parts) * deepseek.ITEMSIZE for parts in wanted]
        traffic.relayed.update(dict(enumerate(sizes)))
        traffic.direct.update({sender: size * len(receivers) for sender, size in enumerate(sizes)})
        traffic.received.update(dict.fromkeys(receivers, sum(sizes)))
        passed_on = PASSED_ON * sum(sizes) if len(receivers) > 1 else 0
        traffic.passed_on.update(dict.fromkeys(receivers, passed_on))
        for receiver in receivers:
            requests[receiver] += wanted[watched]
        if 0 in receivers:
            needs += needed

    offers = offers_of(held)
    engine, received = alone(engine_rank, offers, msgpack.encode(needs))
    subscribes = [msgpack.encode(messages.Subscribe(parts)) for parts in requests.values()]
    trainer, relayed, direct = alone(trainer_rank, offers[watched], subscribes)
    assert received == traffic.received[0]
    for laid_out, planned in (relayed, traffic.relayed[watched]), (direct, traffic.direct[watched]):
        assert planned <= laid_out <= 1.0001 * planned  # buckets add only their alignment
    return engine, trainer, traffic


def modelled(sent, engine_links, link_gbit):
    busiest = max(sent.values())
    seconds = max(busiest, *engine_links.values()) * 8 / (link_gbit * 1e9)
    return f"{busiest / 1e9:.1f} GB, {busiest * len(sent) / sent.total():.2f} x mean, {seconds:.2f} s"


def show(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def head(title, *cells):
    print(f"\n{title}\n")
    show(*cells)
    show(*["---"] * len(cells))


def deepseek_table(link_gbit):
    parameters = sum(tensor.whole.numel for tensor in deepseek.TENSORS)
    head(
        f"{len(deepseek.TENSORS)} tensors, {parameters / 1e9:.0f}B parameters; links of {link_gbit:g} Gbit/s",
        *("Trainer", "Engine", "Engine rank", "Trainer rank"),
        *("Busiest receiver", "Busiest sender and modelled time, with relay", "Without relay"),
    )
    for trainer, holdings in TRAINERS.items():
        held = holdings()
        for engine, audiences in ENGINES.items():
            *costs, traffic = run(held, audiences())
            ways = (traffic.relayed, traffic.received | traffic.passed_on), (traffic.direct, traffic.received)
            times = [modelled(*way, link_gbit) for way in ways]
            show(trainer, engine, *costs, f"{max(traffic.received.values()) / 1e9:.1f} GB", *times)


def growth_table():
    head("Small tensors, one sender, one receiver", "Tensors", "Engine rank", "Trainer rank")
    for count in (20_000, 60_000, 200_000):
        held = [Held(f"layers.{index}.weight", Box.whole([8, 8]), (8, 8), "bfloat16", 2) for index in range(count)]
        [offer], needs = offers_of([held]), [Part(entry.name, entry.box) for entry in held]
        engine, _ = alone(engine_rank, [offer], msgpack.encode(needs))
        trainer, *_ = alone(trainer_rank, offer, [msgpack.encode(messages.Subscribe(plan([held], needs)[0]))])
        show(count, engine, trainer)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["deepseek", "growth"], default=["deepseek", "growth"])
    parser.add_argument("--link-gbit", type=float, default=400)
    options = parser.parse_args()
    if "deepseek" in options.only:
        deepseek_table(options.link_gbit)
    if "growth" in options.only:
        growth_table()


if __name__ == "__main__":
    main()
