"""Durable storage for tasks, values and jobs: the interfaces, and a SQLite and a PostgreSQL backend."""
