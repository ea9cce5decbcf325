import torch


def bits(tensor):
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(bits(actual[name]), bits(tensor)), name


def scramble(tensors):
    """New random values, in place."""
    with torch.no_grad():
        for tensor in tensors.values():
            noise = torch.randn(tensor.shape)
            tensor.copy_(noise > 0 if tensor.dtype is torch.bool else noise * 30)
    return tensors


def copy_of(tensors):
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def nudge(tensors, share):
    """Moves that share of the 16-bit words one unit up or down, in place."""
    for tensor in tensors.values():
        words = tensor.detach().view(-1).view(torch.int16)
        places = torch.randint(len(words), (round(share * len(words) * (1 + share / 2)),), device=words.device).unique()
        words[places] += 2 * torch.randint_like(places, 2, dtype=torch.int16) - 1
    return tensors
