"""Reads and writes Hugging Face model folders, and builds their models on Megatron."""
