"""Lets PyPI's torchvision, which vLLM's multimodal models import, be imported beside a torch that has no CUDA.

Its operators do not load there, and it fails unless two of them are declared. The rig's .pth file imports this.
"""

import sys


class _DeclaresOperators:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "torchvision._meta_registrations":
            import torch

            for operator in ("nms", "qnms"):
                if not hasattr(torch.ops.torchvision, operator):
                    torch.library.define(f"torchvision::{operator}", "(Tensor a, Tensor b, float c) -> Tensor")


sys.meta_path.insert(0, _DeclaresOperators)
