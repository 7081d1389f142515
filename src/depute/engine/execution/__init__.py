"""One task in this process, from admission to its terminal state."""
