"""Pitstop trains language models with reinforcement learning."""
