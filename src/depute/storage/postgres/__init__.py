"""The PostgreSQL backend: one schema, shared by any number of replicas."""
