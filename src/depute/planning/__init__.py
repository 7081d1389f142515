"""Turns a natural-language request into skill calls, with a language model or with rules."""
