"""Lets programs that were written for the APIs of OpenAI or Anthropic call the model."""
