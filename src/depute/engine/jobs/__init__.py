"""Background work that survives a restart, on the durable job queue."""
