"""Online backups of a data directory, and restores that repeat no effect."""
