"""Export, restore, key rotation and vacuuming."""
