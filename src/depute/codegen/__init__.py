"""Typed clients. Generated modules import only `base`, which does not need the `codegen` extra."""
