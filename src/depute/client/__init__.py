"""The public client: `Network`, `Handle` and `SyncNetwork`. It never imports the engine."""
