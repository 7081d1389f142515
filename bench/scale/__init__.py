"""Measures how the memory use and read latency of an agent grow with its task count."""
