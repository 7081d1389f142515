"""Functions as skills: schemas, validation, cards and tool exports."""
