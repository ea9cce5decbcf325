"""The FSDP2 trainer trains any transformers causal language model, with data parallelism."""
