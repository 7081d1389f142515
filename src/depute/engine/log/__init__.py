"""The append-only log of a task: its events, their stored form, and the state and A2A views derived from them."""
