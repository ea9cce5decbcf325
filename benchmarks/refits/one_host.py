"""Times NIXL between two processes on a CPU, beside verl's NIXL checkpoint engine."""

import math
import time
from contextlib import ExitStack, contextmanager

from benchmarks.refits.models import config_of, shapes_of
from benchmarks.refits.results import floor, repeated, row
from benchmarks.refits.sides import Buffer, Engine, Trainer, Verl, remote


def size(shapes):
    return 2 * sum(map(math.prod, shapes.values()))


def small(count):
    return {f"tensor.{index}": (2048,) for index in range(count)}


class Pitstop:
    """Drives a trainer's process and its engines' processes through refits."""

    def __init__(self, trainer, engines, attach_s):
        self.trainer, self.engines, self.attach_s = trainer, engines, attach_s

    def refit(self, share=1):
        """Changes that share of the weights, and times a refit."""
        self.trainer("change", share)
        waiting = [engine.start("refit") for engine in self.engines]
        began, published = self.trainer("refit")
        ends = [result() for result in waiting]
        assert {engine("checksum") for engine in self.engines} == {self.trainer("checksum")}
        return {
            "stall": max(resumed - paused for paused, resumed, _ in ends),
            "blocked": published - began,
            "whole": max(resumed for _, resumed, _ in ends) - began,
            "sent": sum(sent for *_, sent in ends),
        }

    def memory(self):
        return sum(side("memory") for side in (self.trainer, *self.engines))


@contextmanager
def pitstop(shapes, hosts=(None, None), **options):
    """The trainer is on the first host, and an engine on each of the others."""
    with ExitStack() as stack:
        trainer = stack.enter_context(remote(Trainer, shapes, hosts[0]))
        engines = [stack.enter_context(remote(Engine, shapes, host)) for host in hosts[1:]]
        for side in (trainer, *engines):
            side("memory")  # answers when it has made its weights
        began = time.perf_counter()
        address = trainer("open", "nixl", options | ({"host": hosts[0].address} if hosts[0] else {}))
        for engine in engines:
            engine("open", address)
        yield Pitstop(trainer, engines, time.perf_counter() - began)


def pitstop_row(label, shapes, repeats):
    with pitstop(shapes) as pair:
        return row(label, repeated(pair.refit, repeats), memory=pair.memory(), attach=pair.attach_s)


def bare_read(nbytes, repeats):
    """Times NIXL alone, reading one buffer of another process."""
    with remote(Buffer, nbytes) as owner, remote(Buffer, nbytes) as reader:
        handle = owner("handle")
        return row("one bare NIXL read", repeated(lambda: {"stall": reader("read", handle)}, repeats))


def verl_row(shapes, bucket_mb, calm, repeats):
    with remote(Verl, shapes) as sender, remote(Verl, shapes) as receiver:
        cards = sender("open", "Sender", bucket_mb, calm), receiver("open", "Receiver", bucket_mb, calm)
        for connected in [sender.start("connect", cards[1]), receiver.start("connect", cards[0])]:
            connected()

        def refit():
            sender("change", 1)
            waiting = receiver.start("refit")
            (began, sent), (_, written) = sender("refit"), waiting()
            assert receiver("checksum") == sender("checksum")
            # It writes the engine's weights as they arrive, so the engine is paused throughout.
            return {"stall": written - began, "blocked": sent - began, "whole": written - began, "sent": size(shapes)}

        label = f"verl, {'calmed' if calm else 'as shipped'}, buckets of {bucket_mb} MiB"
        return row(label, repeated(refit, repeats), memory=sender("memory") + receiver("memory"))


def beside_verl(shapes, bucket_sizes, repeats):
    yield floor(size(shapes), "cpu", repeats)
    yield bare_read(size(shapes), repeats)
    yield pitstop_row("Pitstop", shapes, repeats)
    for calm in (False, True):
        for bucket_mb in bucket_sizes:
            yield verl_row(shapes, bucket_mb, calm, repeats)


def large_tensors(options):
    """verl is faster when a bucket holds the embedding, which 260 MiB just does."""
    return beside_verl(shapes_of(config_of("Qwen2.5-0.5B", options.tiny)), [64, 260, 512], options.repeats)


def small_tensors(options):
    return beside_verl(small(500 if options.tiny else 20_000), [4, 16, 80], options.repeats)


def growth(options):
    for count in (500, 5000) if options.tiny else (20_000, 200_000):
        yield pitstop_row(f"Pitstop, {count:,} tensors", small(count), options.repeats)
