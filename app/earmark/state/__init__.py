"""Per-process application state."""
