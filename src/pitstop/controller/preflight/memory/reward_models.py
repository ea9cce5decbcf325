"""Works out how much GPU memory a run's reward models take, and of which GPUs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from pitstop.engines.common.memory import working_bytes
from pitstop.models.huggingface import first_count
from pitstop.protocols import Node
from pitstop.tasks.rewards.model import RewardModelInfo

_OTHER_TOKENIZER = 1.5  # a reward model may need so many more tokens for a text than the policy


@dataclass(frozen=True)
class RewardMemory:
    """Holds the bytes that the reward models take of one GPU of the controller's machine, throughout the run."""

    gpu: int = 0
    nbytes: int = 0

    @classmethod
    def of(cls, models: Sequence[RewardModelInfo], longest: int) -> Self:
        """Sizes them for episodes of up to `longest` of the policy's tokens. All are on the same device."""
        if not models or (gpu := models[0].gpu) is None:
            return cls()
        return cls(gpu, sum(_bytes_of(model, int(_OTHER_TOKENIZER * longest)) for model in models))

    def by_gpu(self, home: Node) -> dict[tuple[Node, int], int]:
        """A cluster chooses which of a node's GPUs each worker gets, so there the bytes count on all of them."""
        return {(home, gpu): self.nbytes for gpu in ([self.gpu] if home.shared else range(home.gpus)) if self.nbytes}


def _bytes_of(info: RewardModelInfo, longest: int) -> int:
    import transformers

    with torch.device("meta"):
        model = transformers.AutoModelForSequenceClassification.from_config(info.config)
    text, itemsize, longest = info.config.get_text_config(), info.dtype.itemsize, min(longest, info.limit)
    tokens = max(info.settings.batch_tokens, longest)
    # A fused kernel needs only the mask for each pair of tokens. Any other has each head's scores and their softmax.
    is_fused = model.config._attn_implementation == "sdpa" and itemsize == 2
    per_pair = 4 if is_fused else 12 * first_count(text, ("num_attention_heads",))
    working = working_bytes(text, tp=1, itemsize=itemsize, rows=0, batch_tokens=tokens) + tokens * longest * per_pair
    return model.num_parameters() * itemsize + working
