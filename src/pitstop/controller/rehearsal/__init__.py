"""Rehearses a run on a tiny random model, to prove its config, its layout and its cluster."""
