"""Watchlist checks and replay detection."""
