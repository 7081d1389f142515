"""Compatibility with A2A 0.3 and with peers that do not conform to the specification."""
