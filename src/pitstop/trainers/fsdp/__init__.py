"""The FSDP2 trainer, for any transformers causal language model."""
