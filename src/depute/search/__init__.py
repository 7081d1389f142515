"""The rules of task search that the broker's index, an agent's own scan and the client share. It does no I/O."""
