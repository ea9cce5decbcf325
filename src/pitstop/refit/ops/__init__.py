"""Copies, digests and compresses tensors, on a CPU or a GPU."""
