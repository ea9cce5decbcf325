"""Holds the mathematics of training, as pure functions."""
