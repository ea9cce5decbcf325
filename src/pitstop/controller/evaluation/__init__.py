"""Evaluates a model on validation tasks, and keeps a run's results and its best model."""
