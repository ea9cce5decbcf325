"""Loads reward functions and calls them: the built-in ones, the user's own, TRL's and verl's."""
