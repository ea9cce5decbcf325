"""Takes the place of sglang-kernel for imports. Calling any of its kernels but one is an error that names it."""

import sys
from importlib.machinery import ModuleSpec


def moe_sum_reduce(outputs, total, scale):
    """Adds up each token's experts. It is all that Triton's experts need of sglang-kernel."""
    total.copy_(outputs.float().sum(1) * scale)


def _absent(module):
    def attribute(name):
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "is_arch_support_pdl":
            return lambda: False

        def kernel(*_, **__):
            raise NotImplementedError(f"this rig has no {module}.{name}")

        return kernel

    return attribute


class _AnySubmodule:
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        # SGLang has a substitute for scalar_type, which it takes when the import fails.
        ours = name.startswith(f"{__name__}.") and not name.endswith(".scalar_type")
        return ModuleSpec(name, cls, is_package=True) if ours else None

    @staticmethod
    def create_module(spec):
        return None

    @staticmethod
    def exec_module(module):
        module.__getattr__ = _absent(module.__name__)


__getattr__ = _absent(__name__)
sys.meta_path.append(_AnySubmodule)
