"""Megatron names CUDA wherever it needs a device. This points those uses at the CPU, and changes no arithmetic."""

import contextlib
import functools

import torch
import torch._dynamo  # takes stock of torch's functions, so it must see the real ones
import torch.utils._device


class _Immediate:
    """A stream or an event. Work on a CPU is done when its call returns, so there is never anything to wait for."""

    def __init__(self, *_, **__):
        pass

    def __getattr__(self, name):
        return _Immediate


def _on_cpu(factory):
    @functools.wraps(factory)
    def make(*arguments, **options):
        if str(options.get("device")).startswith("cuda"):
            options["device"] = "cpu"
        return factory(*arguments, **options)

    return make


def redirect_to_cpu():
    cuda = torch.cuda
    cuda.current_device = lambda: "cpu"
    cuda.synchronize = cuda._lazy_call = lambda *_, **__: None
    cuda.Stream = cuda.Event = cuda.current_stream = _Immediate
    cuda.stream = contextlib.nullcontext
    cuda.get_rng_state = cuda.random.get_rng_state = lambda *_, **__: torch.get_rng_state()
    cuda.manual_seed = torch.default_generator.manual_seed
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    torch.utils._device._device_constructors()  # caches the real factories, or `with torch.device` would miss them
    for name in ("empty", "ones", "tensor", "zeros"):
        setattr(torch, name, _on_cpu(getattr(torch, name)))

    real_type = torch.Tensor.type

    def type_as_on_gpu(tensor, *arguments, **options):
        """The optimizer tells dtypes apart by names such as torch.cuda.FloatTensor."""
        result = real_type(tensor, *arguments, **options)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    torch.Tensor.type = type_as_on_gpu
