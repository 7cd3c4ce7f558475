"""Model snapshots, their cache, and the recognizers and results built from them."""
