"""Fuzzers for Depute's parsers and HTTP API. `make fuzz` runs all of them."""
