"""Holds the trainers. One worker serves them all; a backend supplies the model, the optimizer and the sharding."""
