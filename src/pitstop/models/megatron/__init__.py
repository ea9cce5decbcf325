"""Builds a Hugging Face model on Megatron-Core, for the trainer and the engine that run it there."""
