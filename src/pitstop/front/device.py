"""Sets up the device of one of an engine's ranks."""

import torch

from pitstop.front.memory import limit_memory
from pitstop.protocols import EngineSpec


def use_device(spec: EngineSpec, rank: int) -> torch.device:
    if not spec.gpus:
        return torch.device("cpu")
    device = torch.device("cuda", spec.gpus[rank])
    torch.cuda.set_device(device)
    limit_memory(spec, device)
    # cuDNN's attention plans again for every new length, and decoding meets one at each step.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return device
