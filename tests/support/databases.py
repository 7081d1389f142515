"""Selects the database of each test server."""

from pathlib import Path
from typing import ClassVar


class Databases:
    """While `server` is set, each data directory gets its own PostgreSQL database instead of SQLite."""

    server = None
    _urls: ClassVar = {}

    @classmethod
    def get_url(cls, data_directory):
        """Return the URL of the directory's database, creating it on first use, or None for SQLite."""
        if cls.server is None:
            return None
        if (key := Path(data_directory).resolve()) not in cls._urls:
            cls._urls[key] = cls.server.create_database()
        return cls._urls[key]
