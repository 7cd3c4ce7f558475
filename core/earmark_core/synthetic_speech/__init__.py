"""Detection of cloned and synthetic speech in telephone audio."""
