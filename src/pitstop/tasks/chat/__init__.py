"""Turns messages into tokens by the model's chat template, and sampled tokens back into replies."""
