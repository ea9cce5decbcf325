"""Carries control messages between publishers, receivers and the controller. No weights travel here."""
