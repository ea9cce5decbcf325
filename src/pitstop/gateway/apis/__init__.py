"""Translates each API's requests into calls, and results into its replies. Nothing here does any I/O."""
