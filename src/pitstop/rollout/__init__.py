"""Plays episodes and scores them."""
