"""Opens asyncpg connections as libpq would, from the parameters that psql accepts."""
