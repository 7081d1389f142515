"""What makes a replay equal to the first run: call identity, result order, and the encoding of results."""
