"""The mathematics of training, as pure functions."""
