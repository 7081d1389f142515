"""Task watchers: send a message and track its task across lost connections."""
