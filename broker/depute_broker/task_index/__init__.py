"""The broker's index of all agents' tasks. It is a cache of their change feeds, and can be deleted at any time."""
