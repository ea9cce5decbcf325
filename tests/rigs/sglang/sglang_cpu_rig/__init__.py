"""Once this is installed, its interpreter runs SGLang on the CPU with no further flags or variables."""

import contextlib
import os


def activate():
    """SGLang's platform entry point."""
    prepare()
    return "sglang_cpu_rig.platform:TorchOnly"


def prepare():
    """Runs early in each of SGLang's processes."""
    import torch

    # SGLang compiles a few small functions, which on a CPU takes half a minute and a C++ compiler.
    torch.compiler.set_stance("force_eager")
    # Without a binding SGLang allows one rank for each NUMA node. On this platform nothing is really bound.
    os.environ.setdefault("SGLANG_CPU_OMP_THREADS_BIND", "|".join("0" * 8))
    # Imports the few families under test first. SGLang falls back to importing all its models.
    os.environ.setdefault("SGLANG_EXTERNAL_MODEL_PACKAGE", "sglang_cpu_rig.models")
    if torch.version.cuda is None:
        # PyPI's torchvision cannot load its operators beside a CPU-only torch, and then fails to import without them.
        for name in ("nms", "qnms"):
            with contextlib.suppress(RuntimeError):  # defined already
                torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float threshold) -> Tensor")
