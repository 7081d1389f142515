"""Resolves a text request to a skill and its arguments, by asking the caller or a language model."""
