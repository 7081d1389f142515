"""Helpers, fakes and agents that the tests share."""
