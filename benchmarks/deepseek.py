"""Lists DeepSeek-V3's checkpoint tensors, and the boxes that trainers hold and engines need. No weights exist."""

from typing import NamedTuple

from pitstop.refit.layout.boxes import Box, Held, Part

# The defaults of transformers' DeepseekV3Config.
LAYERS, DENSE_LAYERS, EXPERTS, HEADS = 61, 3, 256, 128
VOCABULARY, HIDDEN, DENSE_WIDTH, EXPERT_WIDTH = 129280, 7168, 18432, 2048
Q_RANK, KV_RANK, NOPE, ROPE, VALUE = 1536, 512, 128, 64, 128
DTYPE, ITEMSIZE = "bfloat16", 2
ROWS, COLUMNS = 0, 1


class Tensor(NamedTuple):
    """Describes one checkpoint tensor, and how parallel layouts cut it."""

    name: str
    shape: tuple[int, ...]
    layer: int  # the embedding goes with the first, and the head with the last
    cut: int | None = None  # the dimension that tensor parallelism cuts
    expert: int | None = None
    buffer: bool = False

    @property
    def whole(self):
        return Box.whole(self.shape)

    def chunk(self, dim, rank, ranks):
        """Returns a rank's box as `torch.chunk` cuts it, which may leave nothing for the last ranks."""
        size = self.shape[dim]
        step = -(-size // ranks)
        return self.whole.along(dim, min(rank * step, size), min((rank + 1) * step, size))

    def held(self, box):
        return Held(self.name, box, self.shape, DTYPE, ITEMSIZE)

    def belongs_to(self, rank, ranks):
        """Says whether an expert-parallel rank has this tensor. Every rank has all that is not a routed expert."""
        return self.expert is None or self.expert * ranks // EXPERTS == rank


def _mlp(prefix, width, layer, expert=None):
    yield Tensor(f"{prefix}.gate_proj.weight", (width, HIDDEN), layer, ROWS, expert)
    yield Tensor(f"{prefix}.up_proj.weight", (width, HIDDEN), layer, ROWS, expert)
    yield Tensor(f"{prefix}.down_proj.weight", (HIDDEN, width), layer, COLUMNS, expert)


def _layer(layer):
    prefix = f"model.layers.{layer}"
    for name, shape, cut in [
        ("input_layernorm", (HIDDEN,), None),
        ("self_attn.q_a_proj", (Q_RANK, HIDDEN), None),
        ("self_attn.q_a_layernorm", (Q_RANK,), None),
        ("self_attn.q_b_proj", (HEADS * (NOPE + ROPE), Q_RANK), ROWS),
        ("self_attn.kv_a_proj_with_mqa", (KV_RANK + ROPE, HIDDEN), None),
        ("self_attn.kv_a_layernorm", (KV_RANK,), None),
        ("self_attn.kv_b_proj", (HEADS * (NOPE + VALUE), KV_RANK), ROWS),
        ("self_attn.o_proj", (HIDDEN, HEADS * VALUE), COLUMNS),
        ("post_attention_layernorm", (HIDDEN,), None),
    ]:
        yield Tensor(f"{prefix}.{name}.weight", shape, layer, cut)
    if layer < DENSE_LAYERS:
        yield from _mlp(f"{prefix}.mlp", DENSE_WIDTH, layer)
        return
    yield Tensor(f"{prefix}.mlp.gate.weight", (EXPERTS, HIDDEN), layer)
    yield Tensor(f"{prefix}.mlp.gate.e_score_correction_bias", (EXPERTS,), layer, buffer=True)
    yield from _mlp(f"{prefix}.mlp.shared_experts", EXPERT_WIDTH, layer)
    for expert in range(EXPERTS):
        yield from _mlp(f"{prefix}.mlp.experts.{expert}", EXPERT_WIDTH, layer, expert)


TENSORS = [
    Tensor("model.embed_tokens.weight", (VOCABULARY, HIDDEN), 0, ROWS),
    *(tensor for layer in range(LAYERS) for tensor in _layer(layer)),
    Tensor("model.norm.weight", (HIDDEN,), LAYERS - 1),
    Tensor("lm_head.weight", (VOCABULARY, HIDDEN), LAYERS - 1, ROWS),
]


def fsdp(ranks):
    """Each parameter is cut along its first dimension, which for stacked experts counts experts. Buffers are not."""

    def box(tensor, rank):
        return tensor.whole if tensor.buffer or tensor.expert is not None else tensor.chunk(ROWS, rank, ranks)

    held = [[t.held(box(t, rank)) for t in TENSORS if t.belongs_to(rank, ranks)] for rank in range(ranks)]
    return [[entry for entry in entries if entry.box.numel] for entries in held]


def megatron(pp, ep, copies=1):
    """A stage has `ep * copies` ranks. All hold its dense weights, and `copies` of them hold each expert."""
    stages = [[t for t in TENSORS if t.layer * pp // LAYERS == stage] for stage in range(pp)]
    return [
        [t.held(t.whole) for t in stage if t.belongs_to(rank % ep, ep)]
        for stage in stages
        for rank in range(ep * copies)
    ]


def tensor_parallel(tp, replicas=1):
    """Yields each set of engine ranks that need the same parts, with those parts. Every expert is sliced."""
    yield range(tp * replicas), [Part(t.name, t.whole) for t in TENSORS if t.cut is None]
    for rank in range(tp):
        slices = [Part(t.name, t.chunk(t.cut, rank, tp)) for t in TENSORS if t.cut is not None]
        yield range(rank, tp * replicas, tp), slices


def expert_parallel(ep):
    """Yields each set of engine ranks that need the same parts, with those parts. Only routed experts are split."""
    yield range(ep), [Part(t.name, t.whole) for t in TENSORS if t.expert is None]
    for rank in range(ep):
        yield [rank], [Part(t.name, t.whole) for t in TENSORS if t.expert is not None and t.belongs_to(rank, ep)]
