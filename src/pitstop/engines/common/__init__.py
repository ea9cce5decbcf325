"""Holds what the adapters of several engines share."""
