"""The data models of A2A 1.0 and of Depute's extensions. This package performs no I/O."""
