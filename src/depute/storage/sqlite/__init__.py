"""The SQLite backend: one file, owned by one process."""
