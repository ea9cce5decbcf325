"""Supplies all of an engine but its model: HTTP, continuous batching, sampling and refits.

The built-in and Megatron engines are built on it. SGLang and vLLM have servers of their own.
"""
