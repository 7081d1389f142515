"""The servers under test. Each implements the same `add` skill."""
