"""A traced refit must equal the loader run on real tensors, bit for bit."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from pitstop.refit import Publisher, Receiver, RefitError, TornError
from tests.support.tensors import assert_same_bits, copy_of, scramble

CHECKPOINT = {"q": (8, 6), "k": (4, 6), "o": (6, 8), "embedding": (5, 6), "scale": ()}


class Engine(nn.Module):
    """Rank `rank` of two: q and k fused and split by rows, o split by columns, the vocabulary padded."""

    def __init__(self, rank=0, **handlers):
        super().__init__()
        self.qk, self.o, self.embedding, self.scale = (
            nn.Parameter(torch.randn(shape)) for shape in [(6, 6), (6, 4), (4, 6), ()]
        )
        self.rank, self.handlers, self.loaded = rank, handlers, []

    def load_weights(self, tensors):
        for name, tensor in tensors:
            if not tensor.is_meta:
                self.loaded.append(name)
            self.handlers.get(name, getattr(Engine, f"load_{name}"))(self, tensor)

    def load_q(self, tensor):
        self.qk.data[:4].copy_(tensor.chunk(2)[self.rank])

    def load_k(self, tensor):
        self.qk.data[4:] = tensor.narrow(0, 2 * self.rank, 2)

    def load_o(self, tensor):
        self.o.data.copy_(tensor[:, 4 * self.rank :][:, :4])

    def load_embedding(self, tensor):
        rows = tensor[4 * self.rank :][:4]
        self.embedding[: len(rows)].data.copy_(rows)
        self.embedding[len(rows) :].data.fill_(0)

    def load_scale(self, tensor):
        self.scale.data.copy_(tensor)


def checkpoint(device="cpu"):
    return {name: torch.randn(shape, device=device) for name, shape in CHECKPOINT.items()}


def assert_refits_like_the_loader(engine, transport="shm", device="cpu", **options):
    source, reference = checkpoint(device), Engine(engine.rank, **engine.handlers).to(device)
    for name, buffer in engine.named_buffers():
        reference.register_buffer(name, buffer.clone())
    before = copy_of(engine.to(device).state_dict())
    with (
        Publisher(source, transport, **options) as publisher,
        Receiver(engine, publisher.address, loader=engine.load_weights) as receiver,
    ):
        assert_same_bits(engine.state_dict(), before)
        for _ in range(3):
            engine.loaded.clear()
            scramble(source)
            scramble(engine.state_dict())
            publisher.publish()
            receiver.stage()
            report = receiver.commit()
            receiver.verify()
            with torch.no_grad():
                reference.load_weights(copy_of(source).items())
            assert_same_bits(engine.state_dict(), reference.state_dict())
    return report


@pytest.mark.parametrize("bucket_mb", [1e-5, 1e-4, 1])
@pytest.mark.parametrize("rank", [0, 1])
def test_fused_sliced_and_padded_layers_replay_without_the_loader(via, rank, bucket_mb):
    engine = Engine(rank)
    assert_refits_like_the_loader(engine, *via, bucket_mb=bucket_mb)
    assert engine.loaded == []


def test_padding_and_the_other_ranks_slices_do_not_travel():
    floats = 4 * 6 + 2 * 6 + 6 * 4 + 8 + 4  # the embedding's one row and the scale are rounded up to 16 bytes
    assert assert_refits_like_the_loader(Engine(1)).bytes == 4 * floats


@pytest.mark.parametrize("prepare", [lambda view: view, torch.Tensor.contiguous])
def test_a_transposed_copy_replays(prepare):
    engine = Engine(o=lambda self, tensor: self.o.data.T.copy_(prepare(tensor.T[4:])))
    assert_refits_like_the_loader(engine)
    assert engine.loaded == []


@pytest.mark.parametrize("change", [lambda clone: clone.mul_(2), lambda clone: clone.view(4, 6).T])
def test_a_clone_that_is_changed_or_rearranged_goes_through_the_loader(change):
    engine = Engine(o=lambda self, tensor: self.o.data.copy_(change(tensor[:, :4].contiguous())))
    assert_refits_like_the_loader(engine)
    assert engine.loaded == ["o"]


def test_tracing_works_on_an_engine_thread_in_inference_mode():
    with torch.inference_mode():
        engine = Engine(1)
        assert_refits_like_the_loader(engine)
    assert engine.loaded == []


def scaled_in_place(self, tensor):
    self.o.data.copy_(tensor.mul_(2)[:, :4])


def repacked_after_loading(self, tensor):
    self.load_k(tensor)
    self.qk.data.copy_(self.qk.data.flip(0))


def cleared_first(self, tensor):
    self.o.data.zero_()
    self.o.data[:3].copy_(tensor[:3, :4])


def through_scratch(self, tensor):
    scratch = torch.zeros(6, 4, device=self.o.device)
    scratch[:5] = tensor[:5, :4]
    self.o.data.copy_(scratch)


def branching_on_values(self, tensor):
    self.o.data.copy_(tensor[:, :4] if tensor.sum() > 0 else tensor[:, 4:])


def stashed(self, tensor):
    self.stash = tensor


def joined_with_the_stash(self, tensor):
    self.qk.data.copy_(torch.cat([vars(self).pop("stash")[:4], tensor[:2]]))


def copied_with_the_stash(self, tensor):
    self.load_q(vars(self).pop("stash"))
    self.load_k(tensor * 2)


MORE_THAN_COPIES = {
    "held back": ({"q": stashed, "k": copied_with_the_stash}, ["q", "k"]),
    "joined": ({"q": stashed, "k": joined_with_the_stash}, ["q", "k"]),
    "quantised": ({"o": lambda self, t: self.o.data.copy_((t[:, :4] / t.abs().max()).round())}, ["o"]),
    "rounded": ({"o": lambda self, t: self.o.data.copy_(t[:, :4].bfloat16())}, ["o"]),
    "reshaped": ({"o": lambda self, t: self.o.data.copy_(t.view(12, 4)[:6])}, ["o"]),
    "broadcast": ({"o": lambda self, t: self.o.data.copy_(t[0, :4])}, ["o"]),
    "scalar": ({"scale": lambda self, t: self.scale.data.fill_(t.item())}, ["scale"]),
    "scaled in place": ({"o": scaled_in_place}, ["o"]),
    "repacked": ({"k": repacked_after_loading}, ["q", "k"]),
    "cleared first": ({"o": cleared_first}, ["o"]),
    "scratch": ({"o": through_scratch}, ["o"]),
    "branching": ({"o": branching_on_values}, ["o"]),
}


@pytest.mark.parametrize(("handlers", "native"), MORE_THAN_COPIES.values(), ids=MORE_THAN_COPIES)
def test_loading_that_is_more_than_copies_goes_through_the_loader(handlers, native, via):
    engine = Engine(**handlers)
    assert_refits_like_the_loader(engine, *via)
    assert engine.loaded == native


@pytest.mark.parametrize(
    ("handlers", "message"),
    [
        ({"k": lambda self, tensor: None}, "do not fill the engine's qk$"),
        ({"o": lambda self, tensor: self.o.data[:, :3].copy_(tensor[:, :3])}, "do not fill the engine's o$"),
        ({"o": lambda self, tensor: self.o.data.zero_()}, "do not fill the engine's o$"),
        ({"k": lambda self, tensor: self.qk.data[2:].copy_(tensor)}, r"more than once to qk \(from q, k\)"),
        ({"o": lambda self, tensor: self.o.data.copy_(tensor)}, r"loader failed at o \[6, 8\]"),
    ],
)
def test_a_parameter_not_covered_exactly_once_is_named_at_attach(handlers, message):
    engine = Engine(**handlers)
    with Publisher(checkpoint()) as publisher, pytest.raises(RefitError, match=message):
        Receiver(engine, publisher.address, loader=engine.load_weights)


def test_a_tensor_that_the_loader_assigns_is_assigned_at_each_commit_and_not_before():
    def assign(self, tensor):
        self.load_o(tensor)
        self.copy = tensor.to(self.o.device)

    engine = Engine(o=assign)
    engine.register_buffer("copy", torch.zeros(6, 8))
    assert_refits_like_the_loader(engine)
    assert engine.loaded == ["o"]


def test_a_loader_may_leave_its_tensors_to_a_thread():
    """SGLang's loader for DeepSeek does so on a CPU. This thread starts once the loader has taken them all."""

    def doubled(self, tensor):
        self.o.data.copy_(tensor[:, :4] * 2)

    class Threaded(Engine):
        def load_weights(self, tensors):
            given = []
            for pair in tensors:
                if pair[1].is_meta:
                    super().load_weights([pair])
                else:
                    given.append(pair)
            assert all(tensor.untyped_storage().nbytes() for _, tensor in given)  # reading a freed one would crash
            with ThreadPoolExecutor(1) as pool:
                pool.submit(super().load_weights, given).result()

    assert_refits_like_the_loader(Threaded(o=doubled))


def test_a_tensor_that_the_loader_skips_without_a_word_is_named():
    engine = Engine()
    with Publisher(checkpoint() | {"extra": torch.ones(2)}) as publisher, pytest.raises(RefitError, match="extra"):
        Receiver(
            engine, publisher.address, loader=lambda pairs: engine.load_weights(p for p in pairs if p[0] != "extra")
        )


def test_a_loader_that_fails_in_a_commit_leaves_the_receiver_without_a_version():
    def fails_on_data(self, tensor):
        self.o.data.copy_(tensor[:, :4] * 2)
        if not tensor.is_meta:
            raise MemoryError("no room")

    engine = Engine(o=fails_on_data)
    with (
        Publisher(checkpoint()) as publisher,
        Receiver(engine, publisher.address, loader=engine.load_weights) as receiver,
    ):
        publisher.publish()
        receiver.stage()
        with pytest.raises(TornError, match="no room"):
            receiver.commit()
        assert receiver.version is None
